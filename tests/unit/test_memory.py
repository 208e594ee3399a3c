import asyncio

import pytest

from resay.core.memory import SMALL, BytePool, ByteReservation, NoRoom

UNIT = SMALL + 1


async def started(work):
    task = asyncio.create_task(work)
    await asyncio.sleep(0)
    return task


async def test_one_hold_may_pass_the_limit_and_the_next_waits_for_it():
    budget = BytePool(2 * UNIT)
    first, second = ByteReservation(budget), ByteReservation(budget)
    await first.cover(5 * UNIT)
    waiting = await started(second.cover(5 * UNIT))
    assert not waiting.done()
    await ByteReservation(budget).cover(2 * UNIT)  # what fits goes on meanwhile
    first.release()
    await waiting
    assert budget.held() == 7 * UNIT


async def test_holds_that_grow_side_by_side_all_finish_within_the_limit_and_one_more():
    budget, peaks = BytePool(4 * UNIT), []

    async def grow():
        with ByteReservation(budget) as hold:
            for size in range(1, 11):
                await hold.cover(size * UNIT)
                peaks.append(budget.held())
                await asyncio.sleep(0)

    await asyncio.gather(*(grow() for _ in range(20)))
    assert max(peaks) <= (4 + 10) * UNIT
    assert budget.held() == 0


async def test_a_hold_that_gives_up_does_not_block_those_behind_it():
    budget = BytePool(UNIT)
    with ByteReservation(budget) as first:
        await first.cover(2 * UNIT)
        with pytest.raises(NoRoom):
            await ByteReservation(budget, patience_s=0).cover(2 * UNIT)
        waiting = await started(ByteReservation(budget).cover(3 * UNIT))
    await waiting
    assert budget.held() == 3 * UNIT
