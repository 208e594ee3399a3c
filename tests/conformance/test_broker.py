"""What a Broker must do."""

import asyncio
import random

import pytest

from resay.backends.broker.base import NotTaken, Outgoing, QueueState, as_it_came
from resay.backends.broker.queues import Queues
from resay.core.memory import BytePool, unlimited
from resay.core.tasks import cancel_all
from tests.support.lab import eventually

PLAIN = Outgoing(b"{}")


@pytest.fixture
def broker(lab):
    return lab.broker()


@pytest.fixture
def queues(lab):
    return Queues(lab.prefix)


@pytest.fixture
def queue(queues):
    return queues.requests


@pytest.fixture
def consume(lab, broker, queue):
    """Starts a consumer, whose `next` gives its next delivery and whose `stop` ends it."""

    async def start(prefetch=10, budget=None, source=queue, **options):
        inbox = asyncio.Queue()
        consumer = broker.consume(
            source, inbox.put_nowait, prefetch, budget or unlimited(), **options
        )
        running = asyncio.create_task(consumer.run())
        consumer.next, consumer.stop = inbox.get, lambda: cancel_all([running])
        lab.stack.push_async_callback(consumer.stop)
        await consumer.attached.wait()
        return consumer

    return start


async def until_state(broker, queue, messages, consumers):
    async def reached():
        return await broker.depth(queue) == QueueState(messages, consumers)

    await eventually(reached)


async def until_waiting(broker, queue, messages):
    async def reached():
        return (await broker.depth(queue)).messages == messages

    await eventually(reached)


async def put_numbers(broker, queue, count):
    for number in range(count):
        await broker.put(queue, Outgoing(b"%d" % number))


async def test_a_new_broker_takes_messages_and_has_no_problem(broker):
    await broker.try_publishing()
    assert broker.problems() == {}
    assert broker.alarm is None
    assert broker.outage is None


async def test_a_queue_exists_from_its_first_message_until_it_is_deleted(broker, queue):
    assert await broker.depth(queue) is None
    await broker.put(queue, PLAIN)
    await until_state(broker, queue, 1, 0)
    assert await broker.may_have_queue(queue.name)
    await broker.delete(queue)
    assert await broker.depth(queue) is None
    assert not await broker.may_have_queue(queue.name)


@pytest.mark.parametrize("size", [0, 10, 2 << 20])
async def test_a_message_arrives_as_it_was_put(broker, queue, consume, size):
    message = Outgoing(b"x" * size, "é", "replies", 5)
    await broker.put(queue, message._replace(headers={"text": "é", "number": 7}))
    delivery = await (await consume()).next()
    assert as_it_came(delivery) == message
    assert {"text": "é", "number": 7}.items() <= delivery.headers.items()
    assert delivery.redeliveries == 0


@pytest.mark.parametrize("signed", [True, False])
async def test_a_submitted_message_names_its_user_if_it_is_signed(broker, queues, consume, signed):
    await broker.bind(queues.inbox, queues.requests)
    await broker.submit(queues.inbox, queues.requests, PLAIN._replace(signed=signed))
    assert (await (await consume()).next()).user_id == (broker.user if signed else None)


async def test_messages_of_one_priority_come_in_order(broker, queue, consume):
    await put_numbers(broker, queue, 10)
    consumer = await consume()
    assert [int((await consumer.next()).body) for _ in range(10)] == list(range(10))


async def test_an_interactive_message_passes_a_backlog(broker, queue, consume):
    for priority in (*[1] * 10, 5):
        await broker.put(queue, Outgoing(b"", priority=priority))
    consumer = await consume(3)
    assert 5 in [(await consumer.next()).priority for _ in range(3)]


async def test_a_consumer_holds_its_prefetch_and_gets_another_for_each_ack(broker, queue, consume):
    await put_numbers(broker, queue, 5)
    consumer = await consume(2)
    await until_state(broker, queue, 3, 1)
    first = await consumer.next()
    first.ack()
    first.requeue()  # only the first settling counts
    await until_state(broker, queue, 2, 1)
    assert [(await consumer.next()).body for _ in range(2)] == [b"1", b"2"]


async def test_a_requeued_message_comes_again_and_is_counted(broker, queue, consume):
    await broker.put(queue, PLAIN)
    consumer, counts = await consume(), []
    for _ in range(3):
        counts.append((delivery := await consumer.next()).redeliveries)
        delivery.requeue()
    assert counts == [0, 1, 2]


async def test_what_a_stopped_consumer_has_not_acked_goes_back(broker, queue, consume):
    await put_numbers(broker, queue, 2)
    consumer = await consume()
    acked, kept = await consumer.next(), await consumer.next()
    assert consumer.connected
    assert kept.held
    acked.ack()
    consumer.flush()
    await consumer.stop()
    assert not consumer.connected
    assert not kept.held
    await until_state(broker, queue, 1, 0)
    assert (await (await consume()).next()).body == kept.body


async def test_a_consumer_takes_as_many_as_it_wants_and_keeps_what_it_has(broker, queue, consume):
    await put_numbers(broker, queue, 1)
    consumer = await consume(1)
    first = await consumer.next()
    consumer.want([])
    await consumer.idle()
    await put_numbers(broker, queue, 5)
    await until_waiting(broker, queue, 5)
    assert first.held
    first.ack()
    consumer.want([1, 2])
    for _ in range(3):
        await consumer.next()
    await until_waiting(broker, queue, 2)


async def test_what_a_consumer_has_no_room_for_goes_to_another(broker, queue, consume):
    budget = BytePool(1000)
    for _ in range(5):
        await broker.put(queue, Outgoing(bytes(2000)))
    held = await (await consume(budget=budget)).next()
    other = await consume()
    for _ in range(3):
        await other.next()
    assert budget.used == 2000
    held.ack()
    assert budget.used == 0


async def test_the_only_consumer_gets_small_messages_with_no_room(broker, queue, consume):
    large, consumer = (
        Outgoing(bytes(1 << 20)),
        await consume(10, BytePool(1000), only_consumer=True),
    )
    for message in (large, large, PLAIN):
        await broker.put(queue, message)
    first = await consumer.next()
    assert (await consumer.next()).body == PLAIN.body
    first.ack()
    assert (await consumer.next()).body == large.body


@pytest.mark.parametrize("wait", [True, False])
async def test_a_reply_goes_only_to_a_queue_that_exists(broker, queues, consume, wait):
    replies = queues.new_replies()
    with pytest.raises(NotTaken):
        await broker.send(replies.name, PLAIN, wait=wait)
    consumer = await consume(source=replies)
    await broker.send(replies.name, PLAIN, wait=wait)
    assert (await consumer.next()).body == PLAIN.body


async def test_an_announcement_that_nobody_subscribes_to_is_not_taken(broker, queues):
    await broker.declare(queues.tool_calls)
    with pytest.raises(NotTaken):
        await broker.announce(queues.tool_calls, "get_tide", PLAIN)


async def test_browsing_removes_only_what_is_acked(broker, queue):
    await put_numbers(broker, queue, 3)
    await until_state(broker, queue, 3, 0)
    async with broker.browse(queue) as deliveries:
        [_, second, _] = [delivery async for delivery in deliveries]
        second.ack()
    await until_state(broker, queue, 2, 0)
    async with broker.browse(queue) as deliveries:
        assert {delivery.body async for delivery in deliveries} == {b"0", b"2"}


async def test_browsing_a_queue_that_does_not_exist_finds_nothing(broker, queue):
    async with broker.browse(queue) as deliveries:
        assert [delivery async for delivery in deliveries] == []


async def test_the_checks_pass_once_the_queues_are_consumed(broker, queues, consume):
    for source in queues.consumed(["openai"]):
        await consume(source=source)
    assert {finding.level for finding in await broker.examine(queues, ["openai"])} == {"ok"}


@pytest.mark.parametrize("seed", range(3))
async def test_bursts_of_large_messages_leave_none_behind(lab, broker, queue, seed):
    rng, taken, loop = random.Random(seed), set(), asyncio.get_running_loop()

    def receive(delivery):
        taken.add(delivery.correlation_id)
        loop.call_later(0, delivery.ack)

    sizes = [size for _ in range(4) for size in [3000] * rng.randint(3, 9) + [1] * 300]
    messages = [Outgoing(b"x" * size, str(number)) for number, size in enumerate(sizes)]
    await asyncio.gather(*(broker.put(queue, each) for each in messages))
    for _ in range(2):
        consumer = lab.broker().consume(queue, receive, 256, BytePool(6000))
        lab.stack.push_async_callback(cancel_all, [asyncio.create_task(consumer.run())])
    await eventually(lambda: len(taken) == len(sizes))
