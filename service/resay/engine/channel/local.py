"""The channel for a cache file, which calls the engine in the same process.

Unless they are deferred, its waiting requests end with that process, so closing it finishes the
work first.
"""

import asyncio
import heapq
import itertools
import math
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self, cast

from resay.backends.store import packing
from resay.core import jsontext
from resay.core.errors import CacheDown, ClientClosed, Code, Refused, ResultTimeout
from resay.core.memory import ByteReservation
from resay.core.tasks import Interrupted, Interruptible, Stopping, Tasks, cancel_all, until_first
from resay.core.telemetry.logs import Logger
from resay.core.text import counted
from resay.engine import results
from resay.engine.call import ProviderCaller
from resay.engine.channel.base import CLOSED, Channel, GatewayMiss, Submission
from resay.engine.channel.parking import FileParking, ParkedRequest, message_of
from resay.engine.channel.replies import Replies
from resay.engine.collected import Collected, Parked, Released
from resay.engine.engine import Engine
from resay.engine.events import Settled
from resay.engine.limits.admission import MoveToLane, Requeue
from resay.engine.lookup import Missed
from resay.engine.pending import Requester
from resay.engine.plan import Plan, make_keyed_plan, with_checksums
from resay.engine.results import Answered
from resay.protocol.messages import Chunk, Fetch, Result, decode_control, decode_reply

log = Logger(__name__)

_PATIENCE_S = 90  # longer than a rate limit holds calls back
_QUIET_S = 1  # a shorter wait needs no explanation
_POLL_S = 0.02
_SENT, _POSTED = "sent ", "posted "  # how a tag begins. A submitted job has none


class _Errand(NamedTuple):
    """A request in this process, and whom its result is for."""

    submission: Submission
    tag: str | None  # None if another process waits for it
    sent_at: float
    collected: Collected | None = None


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
        self._open_replies: dict[str, Replies] = {}  # by their tags
        self._parking = FileParking(engine.store.threads, self._serve_parked)
        self._batches = Tasks()  # their loops run only once this process has to do with any
        self._has_parked_jobs = False
        self._jobs_left = self._results_lost = 0
        self._closed = False
        engine.on_places = self._let_in

    @asynccontextmanager
    async def send(self, submission: Submission) -> AsyncIterator[Replies]:
        self._check_open()
        replies = Replies(
            submission.timeout_s, _advice, self._engine.pools.backlog, live=submission.live
        )
        self._open_replies[tag := _SENT + secrets.token_hex(8)] = replies
        if (miss := submission.miss) and miss.keyed:  # which is not to be held through the call
            miss = GatewayMiss(with_checksums(miss.plan, miss.keyed), b"", miss.arrived_at)
            submission = submission._replace(miss=miss)
        self._tasks.start(self._serve(_Errand(submission, tag, self._now())))
        del submission, miss
        try:
            yield replies
        finally:
            del self._open_replies[tag]
            replies.close()

    async def submit(self, submission: Submission) -> None:
        self._check_open()
        self._jobs_left += 1
        self._tasks.start(self._serve_job(_Errand(submission, "", self._now())))

    async def _serve_job(self, errand: _Errand) -> None:
        if await self._serve(errand):
            self._jobs_left -= 1

    async def post(self, submission: Submission, tag: str) -> None:
        """It returns once the request is answered or parked."""
        self._check_open()
        await self._tasks.run(self._serve(_Errand(submission, _POSTED + tag, self._now())))

    async def control(self, message: bytes, timeout_s: float) -> Result:
        self._check_open()
        try:
            with ByteReservation(self._engine.pools.answers) as memory:
                if isinstance(asked := decode_control(message), Fetch):
                    self._run_batches()
                result = await self._engine.control(asked, memory)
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

    async def _serve(self, errand: _Errand) -> bool:
        """False if it was cut short, because the channel is closing."""
        engine, message = self._engine, errand.submission.message
        with (
            engine.tracer.span("process request", "CONSUMER"),
            ByteReservation(engine.pools.answers) as memory,
        ):
            try:
                if (answered := await self._answer(errand, memory)) is None:
                    return True
            except Interrupted:
                return False
            except Refused as refusal:
                answered = self._rejected(message, refusal)
            except Exception as error:  # a task's edge
                answered = self._rejected(message, results.internal_error(error))
            ready_at = self._now()
            await engine.before_reply(message, answered)
            if answered.plan and answered.plan.publish_tool_calls:
                why = "No queue took the tool call {}: a cache file has no broker"
                answered.result.warnings += map(why.format, answered.result.tool_calls)
            kept = await results.save_result(answered, engine.kept_results)
            self._results_lost += errand.tag == "" and not kept
            if errand.tag and (chunk := answered.unsent_stream()):
                await self._send_chunk(errand.tag, chunk)
            self._deliver(errand.tag, answered.encoded())
            engine.emit(Settled.of(answered, ready_at, errand.sent_at))
            return True

    async def _answer(self, errand: _Errand, memory: ByteReservation) -> Answered | None:
        """None if it is parked, or is left to another process. Raises Interrupted."""
        engine, submission, miss = self._engine, errand.submission, errand.submission.miss
        arrived_at = miss.arrived_at if miss else errand.sent_at
        if miss and (miss.plan.checksums or miss.plan.bypass):
            plan = miss.plan
        else:
            plan, keyed = make_keyed_plan(
                submission.message, engine.settings, None, submission.sample
            )
            looks = not (miss or errand.collected)
            found = (
                await engine.lookup(plan, arrived_at, memory, math.inf) if looks else Missed(plan)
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
        if plan.within_s and not submission.caller:
            self._run_batches()
        requester = Requester(
            submission.priority,
            arrived_at,
            begin_by=math.inf,
            finish_by=math.inf,
            send_chunk=partial(self._send_chunk, errand.tag),
            hears_chunks=errand.tag in self._open_replies,
            wants_keep_alives=submission.live,
            no_wait=no_wait,
            blocks_queue=True,
            job=submission.job,
            sent_at=errand.sent_at,
            park=partial(self._park, errand, plan),
            caller=submission.caller,
        )
        if errand.collected:
            after = replace(
                requester, collected=errand.collected, cheapest="standard", blocks_queue=False
            )
            while isinstance(outcome := await engine.resolve(plan, after, memory), Requeue):
                if engine.until_drain.closed:
                    raise Interrupted
            if not isinstance(outcome, Released) or errand.tag is None:
                return outcome if isinstance(outcome, Answered) else None
            requester.cheapest, requester.left_batch = outcome.cheapest, outcome.batch
        return await self._resolve(plan, requester, memory)

    async def _resolve(
        self, plan: Plan, requester: Requester, memory: ByteReservation
    ) -> Answered | None:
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
                case Parked():
                    return None
                case MoveToLane(lane):
                    name, requester.blocks_queue = lane, False
                case Requeue(to_back=True):
                    requester.arrived_at = self._now()
                case Requeue() if engine.until_drain.closed:
                    raise Interrupted
            memory.release()

    # Deferred requests

    def _run_batches(self) -> None:
        if not self._batches:
            self._batches.start(self._engine.run_batches(self._parking))
            self._batches.start(self._take_returned())

    async def _take_returned(self) -> None:
        while True:
            await asyncio.sleep(1)
            with suppress(CacheDown):
                await self._parking.take_returned()

    async def _park(self, errand: _Errand, plan: Plan, slot: int) -> None:
        sent, tag = errand.submission, errand.tag or ""
        request = ParkedRequest(
            packing.pack(sent.message), sent.priority, errand.sent_at, plan.sample, sent.job
        )
        request.process, request.tag = tag and self._parking.process, tag
        self._has_parked_jobs |= not tag
        await self._parking.park(plan, slot, request, is_resumed=not tag.startswith(_SENT))

    async def _serve_parked(self, parked: ParkedRequest, collected: Collected | None) -> None:
        """If the channel closes meanwhile, it never returns, and so the request stays parked."""
        sent = Submission(
            message_of(parked), parked.priority, 0, sample=parked.sample, job=parked.job
        )
        tag = parked.tag if parked.process in ("", self._parking.process) else None
        errand = _Errand(sent, tag, parked.sent_at, collected)
        if self._engine.until_drain.closed or not await self._tasks.run(self._serve(errand)):
            await asyncio.Future()

    def _let_in(self, provider: str) -> None:
        for line in self._lines[provider].values():
            line.let_in()

    async def _send_chunk(self, tag: str | None, chunk: Chunk) -> bool:
        self._deliver(tag, jsontext.encode(chunk))
        return bool(tag)

    def _deliver(self, tag: str | None, reply: bytes) -> None:
        """As JSON, so that the caller gets a copy of its own, as it would from a broker."""
        if replies := self._open_replies.get(tag or ""):
            replies.put(decode_reply(reply), len(reply))
        elif tag and tag.startswith(_POSTED) and isinstance(result := decode_reply(reply), Result):
            self._give_posted(tag.removeprefix(_POSTED), result)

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
                    for replies in self._open_replies.values():
                        replies.fail(ClientClosed(CLOSED))
        finally:
            await self._batches.cancel()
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
        deferrers = [each.deferrer for each in self._engine.ways.values()]
        if self._has_parked_jobs:
            with suppress(TimeoutError):  # they stay in the file, for the next process
                async with asyncio.timeout(self._patience_s):
                    await asyncio.gather(*(each.submit_all() for each in deferrers))
        if self._batches and not self._stopping.asked.is_set():
            await asyncio.gather(*(each.tidy_up() for each in deferrers))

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
