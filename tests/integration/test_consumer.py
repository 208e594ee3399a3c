"""The consumer that workers and clients share."""

import asyncio

from resay.broker.rabbitmq.connection import AmqpConnection
from resay.broker.rabbitmq.consumer import Consumer
from resay.broker.rabbitmq.dead import letters
from resay.broker.rabbitmq.queues import Queues
from resay.broker.rabbitmq.window import Window
from resay.memory import unlimited
from resay.tasks import cancel_all


async def test_an_ack_that_comes_while_its_channel_closes_does_not_end_the_connection(lab):
    await lab.declare("requests")
    await asyncio.gather(*(lab.publish(b"") for _ in range(100)))
    link, held = AmqpConnection(lab.env["RESAY_AMQP_URL"], "test"), asyncio.Queue()
    lab.stack.push_async_callback(link.close)
    connection, queue = await link.connect(), Queues(lab.prefix).requests
    consumer = Consumer(link, queue, Window(100, unlimited()), held.put_nowait)
    consuming = asyncio.create_task(consumer.run())
    deliveries = [await held.get() for _ in range(100)]
    await consumer.attached.wait()

    stopping = asyncio.create_task(cancel_all([consuming]))
    for delivery in deliveries:
        delivery.ack()
        await asyncio.sleep(0)
    await stopping
    assert await link.queue_state(queue.name)
    assert await link.connect() is connection


async def test_an_ack_after_aiormq_has_closed_its_channel_does_not_end_the_connection(lab):
    """aiormq closes a channel by itself when a command is cancelled."""
    await lab.declare("requests")
    await asyncio.gather(*(lab.publish(b"") for _ in range(50)))
    link = AmqpConnection(lab.env["RESAY_AMQP_URL"], "test")
    lab.stack.push_async_callback(link.close)
    connection = await link.connect()
    async with letters(link, Queues(lab.prefix).requests) as there:
        deliveries = [letter.delivery async for letter in there]
        [channel] = connection.channels.values()
        command = asyncio.create_task(channel.basic_qos(prefetch_count=1))
        for turn, delivery in enumerate(deliveries):
            if turn == 3:
                command.cancel()
            delivery.ack()
            await asyncio.sleep(0)
    assert await link.queue_state(lab.name("requests"))
    assert await link.connect() is connection
