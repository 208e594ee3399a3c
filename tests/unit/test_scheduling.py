"""Interruptible waits, the isolation gate, batched round trips and batched acks."""

import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pamqp import commands, frame

from resay.backends.broker.rabbitmq.delivery import AckBatcher
from resay.core.tasks import Batcher, Interrupted, Interruptible, Tasks
from resay.worker.poison import IsolationGate


async def started(work):
    """A task that has run up to its first wait."""
    task = asyncio.create_task(work)
    await asyncio.sleep(0)
    return task


async def wait_for_ever(waits, seconds=600):
    async with waits.wait(seconds):
        await asyncio.Future()


async def test_closing_ends_present_and_later_waits():
    waits = Interruptible()
    present = await started(wait_for_ever(waits))
    waits.close()
    with pytest.raises(Interrupted):
        await present
    with pytest.raises(Interrupted):
        await wait_for_ever(waits)


@pytest.mark.parametrize("seconds", [-1, 0, 0.001])
async def test_a_wait_whose_time_is_up_is_interrupted(seconds):
    with pytest.raises(Interrupted):
        await wait_for_ever(Interruptible(), seconds)


async def test_a_gate_shuts_at_once_and_is_clear_when_the_last_has_left():
    gate = IsolationGate()
    gate.enter()
    gate.enter()
    shutting = await started(gate.shut())
    assert not gate.open.is_set()
    gate.leave()
    await asyncio.sleep(0)
    assert not shutting.done()
    gate.leave()
    await shutting


async def test_questions_that_come_together_share_a_round_trip_without_the_withdrawn():
    trips = []

    async def send(questions):
        trips.append(questions)
        return [question * 10 for question in questions]

    batcher = Batcher(send, Tasks())
    first, withdrawn, last = map(batcher.ask, (1, 2, 3))
    withdrawn.cancel()
    assert [await first, await last, await batcher.ask(4)] == [10, 30, 40]
    assert trips == [[1, 3], [4]]


async def test_a_round_trip_that_fails_gives_everyone_its_own_error():
    async def send(_questions):
        raise KeyError("a bug")

    batcher = Batcher(send, Tasks())
    errors = await asyncio.gather(batcher.ask(1), batcher.ask(2), return_exceptions=True)
    assert [type(error) for error in errors] == [KeyError, KeyError]


def open_channel(sent):
    queue = SimpleNamespace(open_channels={1}, put_nowait=lambda item: sent.append(item.payload))
    channel = SimpleNamespace(number=1, is_closed=False, write_queue=queue)
    channel.connection = SimpleNamespace(channels={1: channel})
    return channel


def as_a_broker_reads(payload, unsettled):
    """What becomes of each message. Settling a tag that is not outstanding raises."""
    fates = {}
    while payload:
        size, _, method = frame.unmarshal(payload)
        payload, last = payload[size:], method.delivery_tag
        assert last in unsettled
        for tag in [tag for tag in unsettled if tag == last or (method.multiple and tag < last)]:
            unsettled.remove(tag)
            fates[tag] = isinstance(method, commands.Basic.Nack)
    return fates


@given(st.permutations(range(1, 9)), st.lists(st.tuples(st.booleans(), st.booleans()), max_size=8))
async def test_batched_acks_settle_exactly_the_messages_that_were_settled(order, steps):
    acks, wanted = AckBatcher(open_channel(sent := [])), {}
    for tag in range(1, 9):
        acks.received(tag)
    for tag, (requeue, flush) in zip(order, steps, strict=False):
        acks.settle(tag, requeue=requeue)
        wanted[tag] = requeue
        if flush:
            acks.flush()
    await asyncio.sleep(0)
    assert as_a_broker_reads(b"".join(sent), set(range(1, 9))) == wanted
