"""Finds a request's answer in a recording. No I/O."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar
from urllib.parse import urlsplit

from msgspec import Raw, to_builtins
from msgspec.structs import replace

from resay.core import jsontext
from resay.core.errors import InputError, Refused
from resay.core.settings import BUILT_IN, OTHERS, Provider, Settings
from resay.engine.plan import Plan, make_plan
from resay.gateway.handler import Incoming
from resay.gateway.run.hosts import is_public
from resay.gateway.run.recording import RecordedCall, Recording, Step
from resay.protocol import redaction
from resay.protocol.ignore_rules import without_ignored, without_ignored_headers
from resay.protocol.messages import check_size, decode_request
from resay.protocol.redaction import KnownSecrets

SALT = "resay-test"  # a header that keeps marked tests apart in the cache, and is not recorded
_ANYWHERE = "openai"

_T = TypeVar("_T")


class RunMessage(NamedTuple):
    """A program's call as a request message, with what a recording needs to know of it."""

    incoming: Incoming
    provider: str  # the provider at the address that was called
    named_provider: str | None  # the provider that the program named in a header
    addresses: list[str]  # the names that a recording may have for its address, the best first


class KeyedRequest(NamedTuple):
    """A request keyed as in a recording: without credentials, and regardless of its provider."""

    plan: Plan
    secrets: list[bytes]  # the credentials that were redacted

    @property
    def identity(self) -> Hashable:
        return self.plan.key, self.plan.end_user, self.plan.asked_provider


@dataclass
class Answers(Generic[_T]):
    """What identical requests got at one address, in order. Each has its number in the file."""

    given: list[tuple[int, _T]] = field(default_factory=list)
    asked: int = 0  # how often, in this run

    def take(self, *, again: bool) -> tuple[int, _T] | None:
        """Take the next answer. When none is left, repeat the last if `again`, or give None."""
        self.asked += 1
        if self.asked > len(self.given) and not again:
            return None
        return self.given[min(self.asked, len(self.given)) - 1]


class Matcher:
    """Looks requests up in a recording, under the ignore rules of `settings`.

    With `may_move`, a server of the user's own may have another address than when it was recorded,
    as one on a free port has. Each recorded server then stands for one present server.

    Making it raises InputError.
    """

    def __init__(
        self, recording: Recording, settings: Settings, known: KnownSecrets, *, may_move: bool
    ) -> None:
        anywhere = {_ANYWHERE: Provider(BUILT_IN[_ANYWHERE]["base_url"])}
        self.settings = replace(settings, providers=anywhere)
        self._known, self._may_move = known, may_move
        self._has_addresses = recording.version > 1
        self._recorded_origins = set(map(_origin, recording.urls()))
        self._moved: dict[str, str] = {}  # the present origin of each recorded one that was used
        self._steps: dict[Hashable, dict[str, Answers[Step]]] = defaultdict(dict)
        self._calls: dict[Hashable, dict[str, Answers[RecordedCall]]] = defaultdict(dict)
        in_order = sorted(enumerate(recording.steps, 1), key=lambda each: each[1][0].repeat or 0)
        for number, step in in_order:
            try:
                identity = KeyedRequest(self.plan_of(step), []).identity
            except Refused as refusal:
                raise InputError(f"Step {number} cannot be replayed: {refusal}") from None
            answers = self._steps[identity].setdefault(step.recorded.base_url, Answers())
            answers.given.append((number, step))
        for number, call in enumerate(recording.other_calls, len(recording.steps) + 1):
            by_origin = self._calls[self.identity_of(call)]
            by_origin.setdefault(_origin(call.url), Answers()).given.append((number, call))

    # Requests in the APIs that resay speaks

    def plan_of(self, step: Step) -> Plan:
        said = step.recorded
        scope = {name: getattr(said, name) for name in ("api", "namespace", "headers")}
        asked = {"id": "-", "cache": {"sample": said.sample}, "body": step.body()}
        return self._redacted(jsontext.encode(scope | asked), said.provider, self._known.tokens)

    def asked(self, message: RunMessage) -> KeyedRequest:
        """Key a program's request. Raises Refused.

        Where the recorded program quoted its API key, this one may quote a short stand-in. So a
        request that is not found is tried again with the stand-ins redacted too.
        """

        def without(secrets: list[bytes]) -> KeyedRequest:
            plan = self._redacted(message.incoming.message, message.named_provider, secrets)
            return KeyedRequest(plan, secrets)

        asked = without(self._known.tokens)
        if self._steps and not self.addresses_of(asked):
            with suppress(Refused):
                if self.addresses_of(other := without(self._known.with_stand_ins())):
                    return other
        return asked

    def addresses_of(self, asked: KeyedRequest) -> dict[str, Answers[Step]]:
        """The recorded answers to this request, by the address that gave them."""
        if self._has_addresses:
            return self._steps.get(asked.identity, {})
        plan, as_then = asked.plan, asked
        if plan.asked_provider or plan.headers != plan.sent_headers:
            message = jsontext.decode(plan.raw) | {"provider": None, "headers": plan.sent_headers}
            as_then = asked._replace(plan=self.plan(jsontext.encode(message)))
        return self._steps.get(as_then.identity, {})

    def steps_for(self, asked: KeyedRequest, addresses: list[str]) -> Answers[Step] | None:
        return self._at(self.addresses_of(asked), addresses if self._has_addresses else [""])

    def plan(self, message: bytes) -> Plan:
        return make_plan(message, self.settings, _ANYWHERE)

    def _redacted(self, message: bytes, provider: str | None, secrets: list[bytes]) -> Plan:
        check_size(len(message), self.settings.max_request_bytes)
        request = decode_request(message)
        request.headers.pop(SALT, None)
        secrets = [*secrets, *redaction.in_fields(request.body)]
        body = redaction.without_secret_fields(request.body)
        envelope = to_builtins(replace(request, body={}, provider=provider))
        redacted = Raw(redaction.redact(jsontext.encode(body), secrets))
        return self.plan(jsontext.encode(envelope | {"body": redacted}))

    # Other routes

    def identity_of(self, call: RecordedCall) -> Hashable:
        rules, request = self.settings.namespace(OTHERS), call.request
        if type(request) is dict:
            request = without_ignored(request, rules.ignore_fields, rules.ignore_text)[0]
        headers = without_ignored_headers(call.headers, rules.ignore_fields)
        asked = hashlib.sha256(jsontext.encode_sorted((headers, request))).digest()
        return call.method, urlsplit(call.url).path, asked

    def calls_for(self, call: RecordedCall) -> Answers[RecordedCall] | None:
        return self._at(self._calls.get(self.identity_of(call), {}), [_origin(call.url)])

    # Addresses

    def _at(self, recorded: dict[str, Answers[_T]], names: Sequence[str]) -> Answers[_T] | None:
        present = _origin(names[-1])
        found = [each for each in names if each in recorded][:1]
        if not found and self._may_move and present not in self._recorded_origins:
            found = [each for each in recorded if _may_have_moved(each, names)]
        found = [
            each for each in found if not each or self._moved.get(_origin(each), present) == present
        ]
        if len(found) != 1:
            return None
        self._moved[_origin(found[0])] = present
        return recorded[found[0]]


def _may_have_moved(recorded: str, names: Sequence[str]) -> bool:
    """Whether a recorded server may be the one that a request now goes to.

    It may move to another host with the same path, or to the usual address, as when CI has no
    `.env`.
    """
    if not recorded or is_public(recorded):
        return False
    return names[0] == "" or urlsplit(recorded).path == urlsplit(names[-1]).path


def _origin(url: str) -> str:
    return re.sub("(?<=[^:/])/.*", "", url)
