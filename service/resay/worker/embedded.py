"""A worker inside its client's process. Its queue ends with it, so closing finishes the work."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from resay.core.errors import ResultTimeout
from resay.core.tasks import Stopping, cancel_all, until_first
from resay.core.text import counted
from resay.worker.wiring import Stages

_PATIENCE_S = 90  # longer than a rate limit holds calls back
_QUIET_S = 1  # a shorter wait needs no explanation
_POLL_S = 0.02


class EmbeddedWorker:
    def __init__(self, stages: Stages, drain_s: float, stopping: Stopping) -> None:
        self.submitted: Callable[[], int] = lambda: 0  # jobs, for which no caller waits
        self._stages = stages
        self._drain_s = drain_s
        self._patience_s = min(drain_s, _PATIENCE_S)
        self._stopping = stopping

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Raises ResultTimeout at its end if jobs cannot be finished."""
        working = asyncio.create_task(self._stages.run())
        try:
            await self._stages.intake.consumer.attached.wait()
            async with self._finishing_calls(), self._finishing_jobs():
                yield
        finally:
            await cancel_all([working])
            await self._stages.close()

    @property
    def _jobs_left(self) -> int:
        return self.submitted() - self._stages.jobs_done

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
        while (left := self._jobs_left) > 0:
            if left != before or self._stages.calls_in_flight:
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
            wait_s = self._drain_s if stopping.asked.is_set() else self._patience_s
            try:
                await until_first(self._stages.drain(0), stopping.now.wait(), self._wait(wait_s))
            finally:
                self._report()

    async def _wait(self, seconds: float) -> None:
        await asyncio.sleep(min(seconds, _QUIET_S))
        if calls := self._stages.calls_in_flight:
            waiting = f"Waiting for {counted(calls, 'paid call')} in flight"
            self._stopping.say(f"{waiting}, to store the answers. Ctrl-C drops them.")
        await asyncio.sleep(seconds - _QUIET_S)

    def _report(self) -> None:
        if calls := self._stages.calls_in_flight:
            dropped = f"Dropped {counted(calls, 'call')} in flight"
            self._stopping.say(f"{dropped}. The provider may bill for them, and no total has them.")
        if (jobs := self._jobs_left) > 0:
            self._stopping.say(f"Left {counted(jobs, 'submitted job')} undone.")
