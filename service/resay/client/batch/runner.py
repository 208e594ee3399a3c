"""Keeps a bounded number of a job's requests in flight, and writes each result as it comes.

A request with a `within_s` no longer counts as in flight once it is sent. The job's record
remembers it until its result comes.
"""

import asyncio
import shlex
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from resay.client.batch.formats import output_line
from resay.client.batch.items import Item, RunOptions
from resay.client.batch.job import Job
from resay.client.batch.tally import Tally
from resay.core import jsontext
from resay.core.errors import Code, Refused, ResayError, ResultTimeout
from resay.core.jsontext import Json, as_object
from resay.core.settings import Settings
from resay.core.tasks import Stopping, cancel_all
from resay.core.text import counted
from resay.engine.channel.base import BULK, Channel, Submission, Withdrawable
from resay.engine.plan import senders_plan
from resay.protocol.messages import Error, JobTerms, ListBatches, Result

_SAVE_EVERY_S = 0.25
_MOST_BYTES = 32 << 20  # of requests in flight, and also of results that are not yet saved
_GRACE_S = 5  # the wait after a signal for calls that the workers would finish and store anyway
_ASK_EVERY_S = 2  # how often the workers are asked about the job's provider batches

Stop = Literal["interrupted", "cancelled", "max_cost", "unknown_price", "timeout"]


class BatchRunner:
    """Sends a job's requests, and writes their results."""

    def __init__(
        self, channel: Channel, job: Job, tally: Tally, limits: RunOptions, settings: Settings
    ) -> None:
        self.stopped: Stop | None = None  # why it ended early
        self._channel = channel
        self._job = job
        self._tally = tally
        self._limits = limits
        self._spent_earlier = job.state.spent
        self._settings = settings
        self._sent = Withdrawable(channel, job.state.id, limits.max_cost, job.state.spent)
        self._left_behind = set(job.state.in_flight)  # sent by a run that got no result for them
        self._claimed_keys: set[str] = set()
        self._flying: dict[asyncio.Task[Result | None], Item] = {}
        self._flying_bytes = 0
        self._landed: list[asyncio.Task[Result | None]] = []
        self._waiting = 0  # requests that can wait, and have no result yet
        self._waits_until = 0.0
        self._waited_for: list[tuple[str, Result]] = []
        self._within_in: dict[str, float] = {}  # by namespace
        self._changed = asyncio.Event()
        self._saved_at = time.monotonic()

    @property
    def spent(self) -> float:
        """The dollars that all runs of the job have spent."""
        return self._spent_earlier + self._tally.counts.dollars_spent

    async def run(self, items: Iterator[Item | None], stopping: Stopping) -> None:
        """A None among the items is a line that needs no request."""
        interrupt, watching = stopping.asked, asyncio.create_task(self._watch_batches())
        self._channel.listeners[self._job.state.id] = self._take_result
        try:
            await self._send_all(items, interrupt)
            while (self._flying or self._expects_results()) and not interrupt.is_set():
                await self._step()
            if interrupt.is_set():
                await self._wind_down(stopping.now)
            self._save()
        finally:
            del self._channel.listeners[self._job.state.id]
            if self._flying or self._waiting or self.stopped == "timeout":
                await self._sent.withdraw()
            await cancel_all([*self._flying, watching])

    async def _send_all(self, items: Iterator[Item | None], interrupt: asyncio.Event) -> None:
        for passed, item in enumerate(items):
            if item:
                item = await self._with_default_within(item)
                await self._wait_for_room(interrupt)
            elif passed % 100 == 0:  # a long stretch must not starve the connection
                await asyncio.sleep(0)
                self._collect()
            if interrupt.is_set() or self.stopped:
                return
            if item:
                self._send(item)

    async def _wait_for_room(self, interrupt: asyncio.Event) -> None:
        while not (interrupt.is_set() or self.stopped):
            if len(self._flying) < self._limits.concurrency and self._flying_bytes < _MOST_BYTES:
                return
            await self._step()

    def _send(self, item: Item) -> None:
        if item.within_s:
            self._job.add_waiting(item)
            self._waiting += 1
            until = time.monotonic() + item.within_s + self._limits.timeout_s
            self._waits_until = max(self._waits_until, until)
        task = asyncio.create_task(self._ask(item, self._sent.terms_in(item.namespace)))
        task.add_done_callback(self._land)
        self._flying[task] = item
        self._flying_bytes += len(item.message)

    async def _ask(self, item: Item, job: JobTerms) -> Result | None:
        submission = Submission(item.message, BULK, self._limits.timeout_s, job=job)
        try:
            if item.within_s:
                await self._channel.post(submission, f"{job.id} {item.tag}")
                return None
            async with self._channel.send(submission) as replies:
                return await replies.result()
        except Refused as refusal:
            return Result(item.name, "error", error=Error.of(refusal.code, str(refusal)))

    def _land(self, task: asyncio.Task[Result | None]) -> None:
        self._landed.append(task)
        self._changed.set()

    async def _step(self) -> None:
        if not (self._landed or self._waited_for):
            self._changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_SAVE_EVERY_S):
                    await self._changed.wait()
        self._collect()

    def _collect(self) -> None:
        while self._landed:
            item = self._flying.pop(task := self._landed.pop(0))
            self._flying_bytes -= len(item.message)
            try:
                if (result := task.result()) and item.within_s:
                    self._take_result(item.tag, result)
                elif result:
                    self._write(item, result)
            except ResultTimeout as timeout:
                self._left_behind.add(item.name)
                if not self.stopped:
                    self._tally.say(f"line {item.line}: {timeout}")
                self.stopped = self.stopped or "timeout"
        self._collect_waited_for()
        due = time.monotonic() - self._saved_at >= _SAVE_EVERY_S
        if due or self._job.unsaved_bytes >= _MOST_BYTES:
            self._save()

    def _save(self) -> None:
        flying = (item.name for item in self._flying.values() if not item.within_s)
        self._job.save(self.spent, frozenset((*flying, *self._left_behind)))
        self._saved_at = time.monotonic()

    def _write(self, item: Item, result: Result) -> None:
        if stop := self._stop_for(result.error):  # its line is left for the next run
            self.stopped = self.stopped or stop
            return
        line = output_line(item.format, item.name, item.echo, result)
        if result.error:
            self._job.add_failure(line)
        else:
            self._job.add_answer(item.name, item.checksum, line, item.flaw_of(result))
        self._tally.add(item.line, result, paid=self._is_paid_by_job(item.name, result))
        self._left_behind.discard(item.name)

    def _stop_for(self, error: Error | None) -> Stop | None:
        if error and error.code == Code.CANCELLED and self.stopped == "interrupted":
            return "interrupted"
        if error and error.code == Code.CANCELLED and self._waits_until:
            return "cancelled"
        if error is None or self._limits.max_cost is None:
            return None
        if error.code == Code.OVER_BUDGET and error.retry_at is None:  # a team's budget sets it
            return "max_cost"
        return "unknown_price" if error.code == Code.UNKNOWN_PRICE else None

    def _is_paid_by_job(self, name: str, result: Result) -> bool:
        """A call that an earlier run left behind comes back as a hit, and still counts as spent."""
        cache = result.cache
        if cache is None or cache.outcome not in ("hit", "shared"):
            return True
        is_new = (cache.age_s or 0) <= time.time() - self._job.state.begun_at
        if name not in self._left_behind or not is_new or cache.key in self._claimed_keys:
            return False
        self._claimed_keys.add(cache.key)
        return True

    # Requests that can wait

    async def _with_default_within(self, item: Item) -> Item:
        """Give an item with no `within_s` that of its namespace, as the workers have it set."""
        if item.within_s is not None:
            return item
        if (namespace := item.namespace) not in self._within_in:
            own = self._settings.namespace(namespace).within_s
            self._within_in[namespace] = (await self._ask_about(namespace)).get("within_s", own)
        return item._replace(within_s=self._within_in[namespace])

    async def _ask_about(self, namespace: str) -> Json:
        message = jsontext.encode(ListBatches(self._job.state.id, namespace))
        with suppress(ResayError, TimeoutError):
            async with asyncio.timeout(_ASK_EVERY_S):
                if await self._channel.has_control():
                    return as_object((await self._channel.control(message, _ASK_EVERY_S)).body)
        return {}

    async def _watch_batches(self) -> None:
        while True:
            await asyncio.sleep(_ASK_EVERY_S)
            namespaces = self._sent.namespaces if self._waiting else []
            found = [(await self._ask_about(each)).get("batches", []) for each in namespaces]
            self._tally.batches = [batch for each in found for batch in each]

    def _take_result(self, tag: str, result: Result) -> None:
        self._waited_for.append((tag, result))
        self._changed.set()

    def _collect_waited_for(self) -> None:
        results, self._waited_for = self._waited_for, []
        for tag, result in results:
            if found := self._job.take_waiting(tag):
                self._waiting -= 1
                item, was_out = found
                if was_out:
                    self._left_behind.add(item.name)
                self._write(item, result)

    def _expects_results(self) -> bool:
        """Whether a request that can wait has no result yet. Once they are overdue, it stops."""
        if self._waiting and time.monotonic() > self._waits_until:
            self._tally.say(f"No result came for {counted(self._waiting, 'request')}.")
            self.stopped = self.stopped or "timeout"
            return False
        return bool(self._waiting)

    # Stopping

    async def _wind_down(self, now: asyncio.Event) -> None:
        self.stopped = "interrupted"
        if self._waiting:
            for namespace in self._sent.namespaces:
                cancel = f"resay cancel --run {self._job.state.id} -n {shlex.quote(namespace)}"
                self._tally.say(f"Batches that are out go on. To cancel them: {cancel}")
        if not self._flying:
            return
        if not await self._sent.withdraw():
            self._tally.say("The broker did not take the cancel, so waiting lines may still begin.")
        self._tally.say("Stopping. Waiting for the calls in flight, until another Ctrl-C.")
        needed = {task for task, item in self._flying.items() if self._would_be_lost(item)}
        give_up_at = time.monotonic() + _GRACE_S
        while self._flying and not now.is_set():
            if time.monotonic() > give_up_at and needed.isdisjoint(self._flying):
                break
            await self._step()
        if self._flying and not self._settings.cache_file:
            left = counted(len(self._flying), "request")
            self._tally.say(f"Left {left} to the workers, which finish those that have begun.")

    def _would_be_lost(self, item: Item) -> bool:
        """Whether the answer to a call that is left now might have to be paid for again."""
        if self._settings.cache_file:
            return True
        plan = senders_plan(item.message, self._settings)
        return plan is not None and plan.bypass not in (None, "mode_off")
