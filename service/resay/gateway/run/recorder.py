"""Gathers what a program asked and got, for its recording."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from resay.core import jsontext
from resay.core.errors import Code
from resay.core.files import replacing, write_errors
from resay.core.jsontext import Json
from resay.core.settings import OTHERS
from resay.engine.channel import http_reply
from resay.engine.channel.http_reply import HttpReply
from resay.engine.engine import Engine
from resay.engine.events import Settled
from resay.engine.plan import Plan, make_plan
from resay.gateway.handler import HttpContext
from resay.gateway.run import calls
from resay.gateway.run.forwarding import ObservedReply, Outgoing
from resay.gateway.run.matching import KeyedRequest, RunMessage
from resay.gateway.run.recording import (
    HeldRequest,
    RecordedCall,
    RecordedStep,
    Recording,
    Step,
    require_replaceable,
)
from resay.gateway.run.replay import Replay
from resay.protocol import redaction
from resay.protocol.redaction import KnownSecrets

_ABOUT_THE_KEY = (401, 403)  # a replay has no key, and so must not be told of one
_REPLY_HEADERS = re.compile("content-(type|disposition|encoding|range)|location|x-goog-upload-.*")
_BOUNDARY = re.compile(r'boundary="?([^";]+)')


@dataclass
class _Slot:
    """A request's place among its repeats, which it takes as it arrives."""

    recorded: RecordedStep
    request: HeldRequest
    placeholders: dict[bytes, bytes]  # for the credentials that its answer may quote
    must_repeat: bool  # whether a replay needs an answer of its own for each repeat
    answered: bool = False
    abandoned: bool = False


class Recorder:
    """Answers what the `earlier` recording can, and records the rest as the engine answers it."""

    def __init__(self, earlier: Recording, engine: Engine) -> None:
        self._recording, self._engine = earlier, engine
        self._earlier = Replay(earlier, engine, may_move=False)
        self._matcher = self._earlier.matcher
        self._slots: dict[Hashable, list[_Slot]] = defaultdict(list)
        self._waiting: dict[str, list[_Slot]] = defaultdict(list)  # by the id of the request
        self._calls: dict[Hashable, list[RecordedCall]] = defaultdict(list)
        engine.listeners.append(self._note)

    @property
    def is_empty(self) -> bool:
        return not (any(self._steps()) or self._calls)

    async def answer_or_expect(self, message: RunMessage, context: HttpContext) -> HttpReply | None:
        """Answer from the earlier recording, or return None and record what the engine answers."""
        asked = self._matcher.asked(message)
        plan, slots = asked.plan, self._slots[asked.identity, message.addresses[0]]
        scope: Json = _scope_of(plan) | {"base_url": message.addresses[0]}
        if taken := self._earlier_answer(asked, message):
            number, step = taken
            recorded = replace(step.recorded, **scope)
            slots.append(_Slot(recorded, step.request, {}, plan.needs_sample, answered=True))
            repeat = len(slots) - 1
            if plan.needs_sample:  # or the cache might give a later repeat the same answer
                unnumbered = make_plan(
                    message.incoming.message, self._engine.settings, message.provider
                )
                await self._engine.numbered(unnumbered, None)
            return await self._earlier.give(number, step, asked, message, repeat)

        recorded = RecordedStep(api=plan.api.name, answer=None, **scope)
        request = self._recording.hold(plan.api.name, self._request(plan))
        body = jsontext.decode(message.incoming.message)["body"]
        named = redaction.placeholders(body, self._engine.secrets.tokens)
        slots.append(slot := _Slot(recorded, request, named, plan.needs_sample))
        self._waiting[plan.id].append(slot)

        def abandon_if_hung_up(error: type[BaseException] | None, *_more: object) -> None:
            slot.abandoned = error is not None and not context.answered

        context.cleanup.push(abandon_if_hung_up)
        return None

    def _earlier_answer(self, asked: KeyedRequest, message: RunMessage) -> tuple[int, Step] | None:
        """The earlier recording's next answer. A request that got an error is asked again."""
        plan, answers = asked.plan, self._matcher.steps_for(asked, message.addresses)
        if answers is None or plan.policy.mode in ("refresh", "off"):
            return None
        answers.given = [each for each in answers.given if each[1].recorded.status == 200]
        return answers.take(again=bool(answers.given) and not (plan.needs_sample or plan.bypass))

    def _note(self, event: Settled) -> None:
        for slot in self._waiting.pop(event.result.id, ()):
            step, entry, error = slot.recorded, event.entry, event.result.error
            if event.plan is None or (error and error.code == Code.CANCELLED):
                continue
            if entry:
                answer = redaction.unmask(entry.body, entry.masks, event.plan.raw)
                step.usage, step.habit = entry.usage, entry.habit
            else:
                step.status, answer = http_reply.error_of(event.plan.api, event.result)
            names = {secret: name for name, secret in slot.placeholders.items()}
            step.answer = jsontext.decode(redaction.replace_each(answer, names))
            slot.answered = step.status not in _ABOUT_THE_KEY

    def answer_call(self, asked: RecordedCall) -> HttpReply | None:
        answers = self._matcher.calls_for(asked)
        if not (answers and (taken := answers.take(again=False)) and taken[1].status < 400):
            return None
        self._keep_call(taken[1])
        return self._earlier.give_call(*taken)

    def _keep_call(self, call: RecordedCall) -> None:
        self._calls[self._matcher.identity_of(call), call.url].append(call)

    def note_call(self, call: RecordedCall, observed: ObservedReply) -> None:
        if not observed.status or observed.status in _ABOUT_THE_KEY:
            return
        sent = {name.lower(): value for name, value in observed.headers.items()}
        call.status = observed.status
        call.reply_headers = {
            name: sent[name] for name in sorted(filter(_REPLY_HEADERS.fullmatch, sent))
        }
        try:
            call.text = observed.body.decode()
        except UnicodeError:
            call.binary = bytes(observed.body)
        self._keep_call(call)

    def write(self, path: Path) -> list[str]:
        """Write the recording, and return lines that name the dropped steps. Raises InputError."""
        dropped = self._earlier.unused("Dropped {} that this run did not use:")
        made, rules = self._recording, self._matcher.settings.namespace(OTHERS)
        made.ignore_fields, made.ignore_text = rules.ignore_fields, rules.ignore_text
        made.steps = list(self._steps())
        groups = sorted(self._calls.values(), key=_order)
        made.other_calls = [call for group in groups for call in group]
        require_replaceable(path)
        with write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(redaction.replace_tokens(made.encode(), self._engine.secrets.tokens))
        return dropped

    def _steps(self) -> Iterator[Step]:
        for slots in self._slots.values():
            kept = [each for each in slots if each.answered and not each.abandoned]
            # A replay repeats the last answer by itself.
            while (
                kept[1:]
                and not kept[-1].must_repeat
                and kept[-1].recorded.answer == kept[-2].recorded.answer
            ):
                kept.pop()
            for repeat, slot in enumerate(kept):
                numbered = slot.must_repeat or len(kept) > 1
                yield Step(
                    replace(slot.recorded, repeat=repeat if numbered else None), slot.request
                )

    def _request(self, plan: Plan) -> Json:
        """The body to record.

        It has the provider's ids, which are the same in every run, unless that changes its key.
        """
        message, upstream = jsontext.decode(plan.raw), plan.upstream_body()
        again = self._matcher.plan(jsontext.encode(message | {"body": upstream}))
        return upstream if again.key == plan.key else dict(message["body"])


def as_recorded(call: Outgoing, url: str, known: KnownSecrets) -> RecordedCall:
    """A request on another route, whose body has been read, as a recording knows it."""
    body = call.body or b""
    if boundary := _BOUNDARY.search(call.headers.get("content-type", "")):
        body = body.replace(boundary[1].encode(errors="replace"), b"")  # it is random
    request: object = calls.digest(redaction.replace_tokens(body, known.tokens)) if body else None
    if (fields := jsontext.decode_reply(body)) is not None:
        plain = jsontext.encode(redaction.without_secret_fields(fields))
        request = jsontext.decode(redaction.redact(plain, known.tokens))
    headers = calls.digests_of(call.headers, call.url.raw_query_string)
    url = redaction.redact_text(url, known.tokens)
    return RecordedCall(method=call.request.method, url=url, headers=headers, request=request)


def _scope_of(plan: Plan) -> Json:
    named = {"provider": plan.asked_provider, "namespace": plan.namespace}
    return named | {"headers": plan.headers, "sample": plan.keyed_sample}


def _order(repeats: list[RecordedCall]) -> bytes:
    call = repeats[0]
    return jsontext.encode((call.url, call.method, call.request, call.headers))
