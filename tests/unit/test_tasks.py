"""A process must be able to stop."""

import asyncio
from contextlib import suppress

from resay.core.tasks import until_first


async def test_a_task_that_loses_its_cancellation_is_cancelled_again():
    tasks = []

    async def deaf_once():
        tasks.append(asyncio.current_task())
        with suppress(asyncio.CancelledError):
            await asyncio.Future()
        await asyncio.Future()

    tasks.append(asyncio.create_task(until_first(until_first(deaf_once()), asyncio.sleep(0.01))))
    await asyncio.wait(tasks, timeout=30)
    assert [task.done() for task in tasks] == [True, True]
