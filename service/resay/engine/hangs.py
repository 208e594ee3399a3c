"""Tells a provider that hangs from one that is slow, and leaves the first for somewhere else.

A try is overdue once it has been silent for longer than its request should need, and for twice as
long as its model lately was before an answer. One try that is left stays open, to learn that time.
"""

import asyncio
import math
import re
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from resay.backends.providers.failures import FailedTry
from resay.core import jsontext
from resay.core.errors import Code
from resay.core.tasks import Tasks, cancel_all
from resay.engine.limits.admission import Throttle
from resay.engine.limits.learning import TryReport
from resay.engine.limits.tickets import Ticket
from resay.engine.pending import LiveStream
from resay.engine.plan import Plan
from resay.protocol.apis.base import StreamPart

_T = TypeVar("_T")

_USUAL_S, _THINKING_S = 60, 300
_SLOW_TOKENS_PER_S = 40
_REMEMBERED_S = 3600
_MOST_MODELS = 256
_LOOK_AGAIN_S = 1
_THINKS = re.compile(
    r"\bo\d|gpt-([5-9]|oss)|\bpro\b|\br1\b|think|reason|research|qwq", re.IGNORECASE
)
_ASKS_TO_THINK = re.compile(rb'"(reasoning|reasoning_effort|thinking|thinking_?[cC]onfig)":')


class _Late(Exception):
    """The answer of a try that was left has begun."""


class Watch:
    """The Listener of one try. It notes the silences before the answer."""

    def __init__(self, stream: LiveStream, on_heard: Callable[[], None]) -> None:
        self.rest_s = stream.rest_s
        self.began = self.heard_at = asyncio.get_running_loop().time()
        self.longest_silence_s = 0.0
        self.answers = self.left = False
        self.timer: asyncio.TimerHandle | None = None
        self._stream = stream
        self._on_heard = on_heard

    def opened(self, request_id: str | None) -> None:
        self._heard()
        if not self.left:
            self._stream.opened(request_id)

    def answering(self) -> None:
        self._heard()
        self.answers = True
        if self.left:
            raise _Late

    async def relay(self, parts: list[StreamPart]) -> None:
        self.answering() if parts else self._heard()
        if not self.left:
            await self._stream.relay(parts)

    def _heard(self) -> None:
        self._on_heard()
        if not self.answers:
            now = asyncio.get_running_loop().time()
            self.longest_silence_s = max(self.longest_silence_s, now - self.heard_at)
            self.heard_at = now


@dataclass
class _Habit:
    """How long one model at one endpoint has been silent before its answers."""

    silence_s: float = 0  # the longest before an answer
    silent_at: float = -math.inf
    answered_at: float = -math.inf
    has_open_try: bool = False


class Hangs:
    """Watches one provider's tries for silence."""

    def __init__(self, throttle: Throttle) -> None:
        self.left_open = Tasks()
        self._throttle = throttle
        self._habits: dict[tuple[str, str], _Habit] = {}  # with the latest last

    async def oversee(
        self,
        work: Coroutine[Any, Any, _T],
        watch: Watch,
        plan: Plan,
        ticket: Ticket,
        left_s: float,
        has_elsewhere: Callable[[], bool] | None,
    ) -> _T | None:
        """None if the try was left. With nowhere else to go, it never is."""
        if has_elsewhere is None:
            return await self._stay(work, watch, plan, ticket, left_s)
        task = asyncio.create_task(work)
        wait_s: float | None = min(_USUAL_S, left_s / 2)
        try:
            while not (await asyncio.wait([task], timeout=wait_s))[0]:
                wait_s = self._overdue_in_s(watch, plan, ticket, left_s)
                if watch.answers:
                    wait_s = None
                elif wait_s <= 0 and has_elsewhere():
                    watch.left = True
                    self.left_open.start(self._learn_from(task, watch, ticket))
                    return None
                elif wait_s <= 0:
                    self._throttle.note_overdue(ticket)
                    wait_s = _LOOK_AGAIN_S
            self._note(watch, ticket)
            return task.result()
        finally:
            if not (watch.left or task.done()):
                await cancel_all([task])

    async def _stay(
        self, work: Awaitable[_T], watch: Watch, plan: Plan, ticket: Ticket, left_s: float
    ) -> _T:
        """Most tries can never be left, and so need no task of their own."""
        loop, wait_s = asyncio.get_running_loop(), min(_USUAL_S, left_s / 2)
        watch.timer = loop.call_later(wait_s, self._look, watch, plan, ticket, left_s)
        try:
            return await work
        finally:
            watch.timer.cancel()
            watch.timer = None  # a cycle would keep a large request until the next collection
            self._note(watch, ticket)

    def _look(self, watch: Watch, plan: Plan, ticket: Ticket, left_s: float) -> None:
        if watch.answers:
            return
        if (wait_s := self._overdue_in_s(watch, plan, ticket, left_s)) > 0:
            loop = asyncio.get_running_loop()
            watch.timer = loop.call_later(wait_s, self._look, watch, plan, ticket, left_s)
        else:
            self._throttle.note_overdue(ticket)

    def _overdue_in_s(self, watch: Watch, plan: Plan, ticket: Ticket, left_s: float) -> float:
        """A try gets at most half of the time that was left, unless its model has needed more."""
        habit = self._habit(ticket)
        thinks = _THINKS.search(plan.model) or _ASKS_TO_THINK.search(
            jsontext.encode(plan.parameters)
        )
        # While the model answers others, this is more likely to be a long answer.
        usual_s = _THINKING_S if thinks or habit.answered_at > watch.began else _USUAL_S
        writing_s = (
            0 if plan.streams else plan.api.output_limit(plan.parameters) / _SLOW_TOKENS_PER_S
        )
        known_s = habit.silence_s if watch.began - habit.silent_at < _REMEMBERED_S else 0
        patience_s = max(min(max(usual_s, writing_s), left_s / 2), 2 * known_s)
        return watch.heard_at + patience_s - asyncio.get_running_loop().time()

    async def _learn_from(self, task: asyncio.Task[Any], watch: Watch, ticket: Ticket) -> None:
        if (habit := self._habit(ticket)).has_open_try:
            await cancel_all([task])
            return
        habit.has_open_try = True
        try:
            with suppress(_Late):
                await task
        finally:
            habit.has_open_try = False
        self._note(watch, ticket)
        if watch.answers:  # so it was only slow
            self._throttle.report(ticket, TryReport("rejected", None, {}))

    def _note(self, watch: Watch, ticket: Ticket) -> None:
        if watch.answers:
            habit = self._habit(ticket)
            habit.answered_at = now = watch.heard_at
            if watch.longest_silence_s >= habit.silence_s or now - habit.silent_at > _REMEMBERED_S:
                habit.silence_s, habit.silent_at = watch.longest_silence_s, now

    def _habit(self, ticket: Ticket) -> _Habit:
        name = (ticket.target.name, ticket.model)
        self._habits[name] = habit = self._habits.pop(name, None) or _Habit()
        if len(self._habits) > _MOST_MODELS:
            del self._habits[next(iter(self._habits))]
        return habit


def left_hanging(provider: str, silent_s: float) -> FailedTry:
    why = f"The provider {provider} sent nothing for {silent_s:.0f} s"
    return FailedTry(Code.PROVIDER_TIMEOUT, why, "billed", stalled=True, left_after_s=silent_s)
