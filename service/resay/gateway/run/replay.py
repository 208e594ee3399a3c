"""Answers from a recording, and says why it has no answer. It cannot call a provider."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from resay.backends.store.entries import Entry, FailedCall
from resay.backends.store.journal import Pieces, parts_of
from resay.core import jsontext
from resay.core.errors import Code
from resay.core.text import counted
from resay.engine import results
from resay.engine.channel.http_reply import HttpReply
from resay.engine.engine import Engine
from resay.engine.explain import wording
from resay.engine.explain.causes import MissCause, Question, Rules, cause_of
from resay.engine.explain.nearest import Neighbours
from resay.engine.explain.steps import start_of
from resay.engine.journal import scope_of
from resay.engine.plan import Plan
from resay.gateway.handler import reply_with
from resay.gateway.run.base import Ending
from resay.gateway.run.matching import Answers, KeyedRequest, Matcher, RunMessage
from resay.gateway.run.recording import RecordedCall, RecordedStep, Recording, Step
from resay.protocol import apis
from resay.protocol.messages import Error, Outcome
from resay.protocol.redaction import placeholders, replace_each

_MOST_NAMED = 5
_NOT_RECORDED = "This request is not in the recording."


class Unrecorded(NamedTuple):
    """A request that the recording has no answer for."""

    why: str
    cause: MissCause | None = None

    def lines(self, spell: Callable[[Rules], str] = wording.flags) -> Iterator[str]:
        yield self.why
        if self.cause:
            yield from wording.cause_lines(self.cause, spell)


class Replay:
    """Gives each request the next answer that the recording has for it.

    Making it raises InputError. `Matcher` explains `may_move`.
    """

    def __init__(self, recording: Recording, engine: Engine, *, may_move: bool) -> None:
        self.unrecorded: list[Unrecorded] = []
        self.matcher = Matcher(recording, engine.settings, engine.secrets, may_move=may_move)
        self._used: set[int] = set()  # the numbers of steps, and after those of other calls
        self._recording, self._engine = recording, engine

    async def answer(self, message: RunMessage) -> HttpReply:
        """The recorded answer, or an error that says what has changed. Raises Refused."""
        asked = self.matcher.asked(message)
        if asked.plan.refusal:
            raise asked.plan.refusal
        if answers := self.matcher.steps_for(asked, message.addresses):
            # An error at the end stands for all the tries that a program makes.
            ends_in_error = answers.given[-1][1].recorded.status != 200
            if taken := answers.take(again=ends_in_error or not asked.plan.needs_sample):
                return await self.give(*taken, asked, message, answers.asked - 1)
        missed = Unrecorded(_too_many(answers)) if answers else self._why_not(asked, message)
        self.unrecorded.append(missed)
        why = "\n".join([_NOT_RECORDED, *missed.lines()])
        failure = FailedCall(Error.of(Code.NOT_CACHED, why), self._engine.clock.now())
        return await self._reply(replace(asked.plan, provider=message.provider), failure)

    async def give(
        self, number: int, step: Step, asked: KeyedRequest, message: RunMessage, repeat: int
    ) -> HttpReply:
        self._used.add(number)
        sample = repeat if asked.plan.needs_sample else None
        plan = replace(asked.plan, provider=message.provider, sample=sample, needs_sample=False)
        given = _given(step.recorded, plan, self._engine.clock.now())
        if b"[key " in given.body:
            own = placeholders(jsontext.decode(message.incoming.message)["body"], asked.secrets)
            given = replace(given, body=replace_each(given.body, own))
        return await self._reply(plan, given)

    def answer_call(self, asked: RecordedCall) -> HttpReply | None:
        answers = self.matcher.calls_for(asked)
        taken = answers.take(again=asked.method == "GET") if answers else None
        return self.give_call(*taken) if taken else None

    def give_call(self, number: int, call: RecordedCall) -> HttpReply:
        self._used.add(number)
        return HttpReply(call.status, call.reply_headers, call.binary or call.text.encode())

    def refuse_call(self, asked: RecordedCall) -> str:
        answers = self.matcher.calls_for(asked)
        why = _too_many(answers) if answers else f"It is {asked.method} {asked.url}."
        self.unrecorded.append(Unrecorded(why))
        return f"{_NOT_RECORDED} {why}"

    def ending(self) -> Ending:
        """Judge the replay. A missing answer fails it, even if the program hid the error."""
        if self.unrecorded:
            lacks = f"The recording lacks {counted(len(self.unrecorded), 'request')}. The first:"
            return Ending([lacks, *self.unrecorded[0].lines()], failed=True)
        unused = self.unused("The replay did not use {}:")
        if not self._used:
            return Ending(["No model call was answered from the recording.", *unused], failed=True)
        return Ending(unused)

    def unused(self, title: str) -> list[str]:
        """Lines that list the first few unused steps. `title` has a `{}` for their count."""
        steps, calls = self._recording.steps, self._recording.other_calls
        numbers = [each for each in range(1, len(steps) + len(calls) + 1) if each not in self._used]
        lines = [f"  step {each}: {self._title(each)}" for each in numbers[:_MOST_NAMED]]
        if more := len(numbers) - len(lines):
            lines.append(f"  and {counted(more, 'more step')}")
        return [title.format(counted(len(numbers), "step")), *lines] if numbers else []

    def _title(self, number: int) -> str:
        steps = self._recording.steps
        if number > len(steps):
            call = self._recording.other_calls[number - len(steps) - 1]
            return f"{call.method} {call.url}"
        body = (step := steps[number - 1]).body()
        history = body.get(apis.find(step.recorded.api)[0].history_field)
        said = start_of(history[-1:] if type(history) is list else history)
        return f"{body.get('model')}, {said[:60]!r}"

    async def _reply(self, plan: Plan, given: Entry | FailedCall) -> HttpReply:
        outcome: Outcome = "hit" if isinstance(given, Entry) else "miss"
        answered = await self._engine.maker.give(plan, given, outcome, self._engine.clock.now())
        return reply_with(answered, self._engine)

    def _why_not(self, asked: KeyedRequest, message: RunMessage) -> Unrecorded:
        if elsewhere := self.matcher.addresses_of(asked):
            there = " and ".join(each or "the API's usual address" for each in elsewhere)
            return Unrecorded(f"It goes to {message.addresses[-1]}, and was recorded for {there}.")
        if not (nearest := self._neighbours.nearest(self._parts(asked.plan))):
            return Unrecorded("The recording has no request to compare it with.")
        step = self._recording.steps[nearest[0]]
        cause = cause_of(self._question(self.matcher.plan_of(step)), self._question(asked.plan))
        differs = f"It differs from step {nearest[0] + 1} of the recording in"
        return Unrecorded(
            f"{differs}:" if cause.changes else f"{differs} its provider or end user.", cause
        )

    @functools.cached_property
    def _neighbours(self) -> Neighbours:
        neighbours = Neighbours()
        for step in self._recording.steps:
            neighbours.add(self._parts(self.matcher.plan_of(step)))
        return neighbours

    def _parts(self, plan: Plan) -> dict[str, str]:
        (scope, sample, body), pieces = self._question(plan), Pieces()
        outline = pieces.outline(scope, body, plan.api.history_field)
        blocks = [jsontext.decode(pieces.by_name[name]) for name in outline.blocks]
        return parts_of(outline, blocks, sample)

    def _question(self, plan: Plan) -> Question:
        scope = scope_of(plan, self.matcher.settings)
        return Question(scope, plan.keyed_sample, plan.upstream_body())


def _too_many(answers: Answers[Step] | Answers[RecordedCall]) -> str:
    had = counted(len(answers.given), "answer")
    same = (
        f"It is the same as step {answers.given[0][0]}, and has been asked {answers.asked} times."
    )
    return f"{same} The recording has {had} for it."


def _given(step: RecordedStep, plan: Plan, now: float) -> Entry | FailedCall:
    body = jsontext.encode(step.answer)
    if step.status != 200 or step.answer is None:
        why = f"This request got the status {step.status} when it was recorded"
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
