"""The channel for a cache file, which calls the engine in the same process.

Its waiting requests end with that process, so closing it finishes the work first.
"""

import asyncio
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Self, cast

from resay.core import jsontext
from resay.core.errors import CacheDown, ClientClosed, Code, Refused, ResultTimeout
from resay.core.memory import ByteReservation
from resay.core.tasks import Interrupted, Interruptible, Stopping, Tasks, cancel_all, until_first
from resay.core.telemetry.logs import Logger
from resay.core.text import counted
from resay.engine import results
from resay.engine.call import ProviderCaller
from resay.engine.channel.base import CLOSED, Channel, GatewayMiss, Submission
from resay.engine.channel.replies import Replies
from resay.engine.engine import Engine
from resay.engine.events import Settled
from resay.engine.limits.admission import MoveToLane, Requeue
from resay.engine.lookup import Missed
from resay.engine.pending import Requester
from resay.engine.plan import Plan, make_keyed_plan, with_checksums
from resay.engine.results import Answered
from resay.protocol.messages import Chunk, Result, decode_control, decode_reply

log = Logger(__name__)

_PATIENCE_S = 90  # longer than a rate limit holds calls back
_QUIET_S = 1  # a shorter wait needs no explanation
_POLL_S = 0.02


class _Line:
    """Lets a provider's misses into the engine in order of priority, as its queue would."""

    def __init__(self, provider: ProviderCaller) -> None:
        self._provider = provider
        self._inside = 0
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []  # a heap
        self._numbers = itertools.count()

    async def enter(self, priority: int, until_drain: Interruptible) -> None:
        """Raises Interrupted."""
        if not self._waiting and self._inside < sum(self._provider.places()):
            self._inside += 1
            return
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (-priority, next(self._numbers), turn))
        async with until_drain.wait():
            await turn

    def leave(self) -> None:
        self._inside -= 1
        self.let_in()

    def let_in(self) -> None:
        while self._waiting and self._inside < sum(self._provider.places()):
            if not (turn := heapq.heappop(self._waiting)[2]).done():
                self._inside += 1
                turn.set_result(None)


class LocalChannel(Channel):
    """Runs one task for each request."""

    def __init__(self, engine: Engine, stopping: Stopping | None, *, over_http: bool) -> None:
        self._engine = engine
        self._now = engine.clock.now
        self._stopping = stopping or Stopping(log.warning)
        self._over_http = over_http
        self._patience_s = min(engine.settings.drain_s, _PATIENCE_S)
        self._tasks = Tasks()
        self._lines: dict[str, dict[str | int, _Line]] = defaultdict(dict)
        self._open_replies: set[Replies] = set()
        self._jobs_left = self._results_lost = 0
        self._closed = False
        engine.on_places = self._let_in

    @asynccontextmanager
    async def send(self, submission: Submission) -> AsyncIterator[Replies]:
        self._check_open()
        replies = Replies(
            submission.timeout_s, _advice, self._engine.pools.backlog, live=submission.live
        )
        self._open_replies.add(replies)
        if (miss := submission.miss) and miss.keyed:  # which is not to be held through the call
            miss = GatewayMiss(with_checksums(miss.plan, miss.keyed), b"", miss.arrived_at)
            submission = submission._replace(miss=miss)
        self._tasks.start(self._serve(submission, replies))
        del submission, miss
        try:
            yield replies
        finally:
            self._open_replies.remove(replies)
            replies.close()

    async def submit(self, submission: Submission) -> None:
        self._check_open()
        self._jobs_left += 1
        self._tasks.start(self._serve(submission, None))

    async def control(self, message: bytes, timeout_s: float) -> Result:
        self._check_open()
        try:
            with ByteReservation(self._engine.pools.answers) as memory:
                result = await self._engine.control(decode_control(message), memory)
        except CacheDown as down:
            return self._rejected(message, Refused(Code.CACHE_DOWN, str(down))).result
        except Refused as refusal:
            return self._rejected(message, refusal).result
        return cast(Result, decode_reply(result))

    def _rejected(self, message: bytes, refusal: Refused) -> Answered:
        return results.rejected(message, refusal, self._engine.settings, self._now())

    def _check_open(self) -> None:
        if self._closed:
            raise ClientClosed(CLOSED)

    # One request

    async def _serve(self, submission: Submission, replies: Replies | None) -> None:
        engine, sent_at = self._engine, self._now()
        with (
            engine.tracer.span("process request", "CONSUMER"),
            ByteReservation(engine.pools.answers) as memory,
        ):
            try:
                answered = await self._answer(submission, replies, memory)
            except Interrupted:  # it is closing
                return
            except Refused as refusal:
                answered = self._rejected(submission.message, refusal)
            except Exception as error:  # a task's edge
                answered = self._rejected(submission.message, results.internal_error(error))
            ready_at = self._now()
            await engine.before_reply(submission.message, answered)
            if answered.plan and answered.plan.publish_tool_calls:
                why = "No queue took the tool call {}: a cache file has no broker"
                answered.result.warnings += map(why.format, answered.result.tool_calls)
            kept = await results.save_result(answered, engine.kept_results)
            if replies is None:
                self._jobs_left -= 1
                self._results_lost += not kept
            elif chunk := answered.unsent_stream():
                await self._send_chunk(replies, chunk)
            self._deliver(replies, answered.encoded())
            engine.emit(Settled.of(answered, ready_at, sent_at))

    async def _answer(
        self, submission: Submission, replies: Replies | None, memory: ByteReservation
    ) -> Answered:
        """Raises Interrupted once the channel drains."""
        engine, miss = self._engine, submission.miss
        arrived_at = miss.arrived_at if miss else self._now()
        if miss and (miss.plan.checksums or miss.plan.bypass):
            plan = miss.plan
        else:
            plan, keyed = make_keyed_plan(
                submission.message, engine.settings, None, submission.sample
            )
            found = (
                Missed(plan) if miss else await engine.lookup(plan, arrived_at, memory, math.inf)
            )
            if isinstance(found, Answered):
                return found
            if isinstance(found, Requeue):
                raise Interrupted
            if found.plan.key != plan.key:  # it has been given a later sample
                keyed = make_keyed_plan(
                    plan.raw, engine.settings, plan.provider, found.plan.sample
                )[1]
            plan = with_checksums(found.plan, keyed)
            del keyed
        no_wait = submission.no_wait
        if failed := engine.fail_fast(plan, arrived_at, no_wait=no_wait, over_http=self._over_http):
            return failed
        requester = Requester(
            submission.priority,
            arrived_at,
            begin_by=math.inf,
            finish_by=math.inf,
            send_chunk=partial(self._send_chunk, replies),
            hears_chunks=replies is not None,
            wants_keep_alives=submission.live,
            no_wait=no_wait,
            blocks_queue=True,
            job=submission.job,
            caller=submission.caller,
        )
        return await self._resolve(plan, requester, memory)

    async def _resolve(self, plan: Plan, requester: Requester, memory: ByteReservation) -> Answered:
        engine, lines = self._engine, self._lines[plan.provider]
        name: str | int = plan.team
        while True:
            line = lines.get(name) or lines.setdefault(name, _Line(engine.providers[plan.provider]))
            with engine.workload.holding(plan, requester.arrived_at):
                await line.enter(requester.priority, engine.until_drain)
            try:
                with ByteReservation(engine.pools.misses) as for_request:
                    await for_request.cover(len(plan.raw))
                    outcome = await engine.resolve(plan, requester, memory)
            finally:
                line.leave()
            match outcome:
                case Answered():
                    return outcome
                case MoveToLane(lane):
                    name, requester.blocks_queue = lane, False
                case Requeue(to_back=True):
                    requester.arrived_at = self._now()
            memory.release()

    def _let_in(self, provider: str) -> None:
        for line in self._lines[provider].values():
            line.let_in()

    async def _send_chunk(self, replies: Replies | None, chunk: Chunk) -> bool:
        self._deliver(replies, jsontext.encode(chunk))
        return replies is not None

    def _deliver(self, replies: Replies | None, reply: bytes) -> None:
        """As JSON, so that the caller gets a copy of its own, as it would from a broker."""
        if replies in self._open_replies:
            replies.put(decode_reply(reply), len(reply))

    # Closing

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """Raises ResultTimeout at its end if submitted jobs cannot be finished."""
        loops = asyncio.create_task(self._engine.run())
        try:
            async with self._finishing_calls(), self._finishing_jobs():
                try:
                    yield self
                finally:
                    self._closed = True
                    for replies in self._open_replies:
                        replies.fail(ClientClosed(CLOSED))
        finally:
            await self._tasks.cancel()
            await cancel_all([loops])

    @asynccontextmanager
    async def _finishing_jobs(self) -> AsyncIterator[None]:
        try:
            yield
        except Exception:  # the program's own fault, and not Ctrl-C
            with suppress(ResultTimeout):
                await self._finish_jobs()
            raise
        await self._finish_jobs()

    async def _finish_jobs(self) -> None:
        clock, before, give_up_at = asyncio.get_running_loop().time, 0, 0.0
        while left := self._jobs_left:
            if left != before or self._engine.calls_in_flight:
                before, give_up_at = left, clock() + self._patience_s
            if clock() > give_up_at:
                raise ResultTimeout(
                    f"{counted(left, 'submitted job')} could not begin for {self._patience_s:g} s, "
                    "and a cache file keeps no queue. Run `resay doctor`, and submit them again"
                )
            await asyncio.sleep(_POLL_S)

    @asynccontextmanager
    async def _finishing_calls(self) -> AsyncIterator[None]:
        stopping = self._stopping
        try:
            yield
        except (asyncio.CancelledError, KeyboardInterrupt):
            stopping.asked.set()
            raise
        finally:
            wait_s = self._engine.settings.drain_s if stopping.asked.is_set() else self._patience_s
            self._engine.begin_drain()
            try:
                await until_first(self._drain(), stopping.now.wait(), self._wait(wait_s))
            finally:
                self._report()

    async def _drain(self) -> None:
        await self._tasks.wait()
        await self._engine.end_drain(0)

    async def _wait(self, seconds: float) -> None:
        await asyncio.sleep(min(seconds, _QUIET_S))
        if calls := self._engine.calls_in_flight:
            waiting = f"Waiting for {counted(calls, 'paid call')} in flight"
            self._stopping.say(f"{waiting}, to store the answers. Ctrl-C drops them.")
        await asyncio.sleep(seconds - _QUIET_S)

    def _report(self) -> None:
        if calls := self._engine.calls_in_flight:
            dropped = f"Dropped {counted(calls, 'call')} in flight"
            self._stopping.say(f"{dropped}. The provider may bill for them, and no total has them.")
        if self._jobs_left:
            self._stopping.say(f"Left {counted(self._jobs_left, 'submitted job')} undone.")
        if self._results_lost:
            lost = counted(self._results_lost, "submitted job")
            self._stopping.say(f"The cache file did not take the results of {lost}.")


async def _advice() -> str:
    return "The provider may be slow or paused. Run `resay doctor`, or allow more time"
