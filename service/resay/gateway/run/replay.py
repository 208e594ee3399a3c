"""Answers from a recording alone. There is no worker behind it, so it cannot call a provider."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from msgspec import Raw, to_builtins
from msgspec.structs import replace

from resay.backends.store.entries import Entry, FailedCall
from resay.backends.store.journal import Pieces, parts_of
from resay.core import jsontext
from resay.core.errors import Code, InputError, Refused
from resay.engine import results
from resay.engine.channel.http_reply import HttpReply
from resay.engine.engine import Engine
from resay.engine.explain import wording
from resay.engine.explain.causes import MissCause, Question, Rules, cause_of
from resay.engine.explain.nearest import Neighbours
from resay.engine.journal import scope_of
from resay.engine.plan import Plan, make_plan
from resay.engine.repeats import Repeats
from resay.gateway.handler import HttpContext, Incoming, reply_with
from resay.gateway.run.recording import RecordedStep, Recording
from resay.protocol.messages import Error, Outcome, check_size, decode_request
from resay.protocol.redaction import (
    in_fields,
    placeholders,
    redact,
    replace_each,
    without_secret_fields,
)


class Unrecorded(NamedTuple):
    """A request that the recording has no answer for."""

    step: int | None  # the nearest in the recording
    cause: MissCause | None

    def lines(self, spell: Callable[[Rules], str] = wording.flags) -> Iterator[str]:
        if self.cause is None:
            yield "The recording is empty."
        else:
            yield f"It differs from step {self.step} of the recording in:"
            yield from wording.cause_lines(self.cause, spell)


class Replay:
    """Answers requests from a recording. Making it raises InputError."""

    def __init__(self, recording: Recording, engine: Engine) -> None:
        self.unrecorded: list[Unrecorded] = []
        self._settings = engine.settings
        self._engine = engine
        self._now = engine.clock.now
        self._outcomes: dict[tuple[str, str], deque[Entry | FailedCall]] = defaultdict(deque)
        self._recorded = Neighbours()
        self._plans: list[Plan] = []
        self._recorded_keys: set[str] = set()  # of sample 0
        self._repeats = Repeats(self._settings)  # by the key of sample 0
        for number, step in enumerate(recording.steps, 1):
            try:
                self._load(number, step)
            except Refused as refusal:
                raise InputError(f"Step {number} cannot be replayed: {refusal}") from None
        self._repeats = Repeats(self._settings)

    async def begin(self, incoming: Incoming, context: HttpContext) -> HttpReply:
        arrived_at, (first, secrets) = self._now(), self._as_recorded(incoming.message)
        if first.refusal:
            raise first.refusal
        plan = self._numbered(first)
        if outcomes := self._outcomes.get((plan.key, plan.end_user)):
            given = outcomes.popleft() if len(outcomes) > 1 else outcomes[0]
        else:
            given = self._refusal(plan)
        self._free_if_failed(first, plan, given)
        if b"[key " in given.body:
            own = placeholders(jsontext.decode(incoming.message)["body"], secrets)
            given = replace(given, body=replace_each(given.body, own))
        outcome: Outcome = "hit" if isinstance(given, Entry) else "miss"
        answered = await self._engine.maker.give(plan, given, outcome, arrived_at)
        return reply_with(answered, self._engine)

    def _load(self, number: int, step: RecordedStep) -> None:
        """Steps are numbered anew, since a new ignore rule may have made repeats of them."""
        first = self._redacted(_message(step), self._engine.secrets.tokens)
        self._recorded_keys.add(first.key)
        plan, given = self._numbered(first), _given(step, first, self._now())
        self._free_if_failed(first, plan, given)
        self._outcomes[plan.key, plan.end_user].append(given)
        self._recorded.add(self._parts(plan))
        self._plans.append(plan)

    def _as_recorded(self, message: bytes) -> tuple[Plan, list[bytes]]:
        """Its plan without its credentials, and those that were looked for.

        Where the recorded program quoted its key, this one may quote a short stand-in.
        """
        known = self._engine.secrets
        if (plan := self._redacted(message, known.tokens)).key not in self._recorded_keys:
            with suppress(Refused):
                other = self._redacted(message, short := known.with_stand_ins())
                if other.key in self._recorded_keys:
                    return other, short
        return plan, known.tokens

    def _redacted(self, message: bytes, secrets: list[bytes]) -> Plan:
        """Raises Refused."""
        check_size(len(message), self._settings.max_request_bytes)
        request = decode_request(message)
        body = redact(jsontext.encode(request.body), (*secrets, *in_fields(request.body)))
        envelope = to_builtins(replace(request, body={}))
        return make_plan(jsontext.encode(envelope | {"body": Raw(body)}), self._settings)

    def _numbered(self, plan: Plan) -> Plan:
        if not plan.needs_sample:
            return plan
        return make_plan(plan.raw, self._settings, plan.provider, self._repeats.take(plan.key))

    def _free_if_failed(self, first: Plan, numbered: Plan, given: Entry | FailedCall) -> None:
        if first.needs_sample and isinstance(given, FailedCall):
            self._repeats.free(first.key, numbered.sample or 0)

    def _parts(self, plan: Plan) -> dict[str, str]:
        (scope, sample, body), pieces = self._question(plan), Pieces()
        outline = pieces.outline(scope, body, plan.api.history_field)
        blocks = [jsontext.decode(pieces.by_name[name]) for name in outline.blocks]
        return parts_of(outline, blocks, sample)

    def _refusal(self, plan: Plan) -> FailedCall:
        missed = Unrecorded(None, None)
        if nearest := self._recorded.nearest(self._parts(plan)):
            number, near = nearest[0] + 1, self._plans[nearest[0]]
            missed = Unrecorded(number, cause_of(self._question(near), self._question(plan)))
        self.unrecorded.append(missed)
        why = "\n".join(["This request is not in the recording.", *missed.lines()])
        return FailedCall(Error.of(Code.NOT_CACHED, why), self._now())

    def _question(self, plan: Plan) -> Question:
        return Question(
            scope_of(plan, self._settings),
            plan.keyed_sample,
            without_secret_fields(plan.upstream_body()),
        )


def _message(step: RecordedStep) -> bytes:
    scope = {"api": step.api, "namespace": step.namespace, "headers": step.headers}
    cache = {"sample": "auto" if step.repeat is not None else step.sample}
    asked = {"id": "-", "run": {"id": "-"}, "cache": cache, "body": step.request}
    return jsontext.encode(scope | asked)


def _given(step: RecordedStep, plan: Plan, now: float) -> Entry | FailedCall:
    body = jsontext.encode(step.answer)
    if step.status != 200 or step.answer is None:
        why = "The provider rejected this request when it was recorded"
        return FailedCall(Error.of(Code.PROVIDER_REJECTED, why, step.status), now, body)
    return Entry(
        step.answer_id,
        step.api,
        plan.model,
        body,
        now,
        now,
        step.usage,
        has_calls=bool(plan.api.calls(step.answer)),
        echo=results.echo_of(plan),
        habit=step.habit,
    )
