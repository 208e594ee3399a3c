"""The consumer that workers and clients share."""

import asyncio

from resay.backends.broker.queues import Queues
from resay.backends.broker.rabbitmq.connection import AmqpConnection
from resay.backends.broker.rabbitmq.consumer import RabbitConsumer, browse
from resay.backends.broker.rabbitmq.window import Window
from resay.core.memory import unlimited
from resay.core.tasks import cancel_all


async def test_an_ack_that_comes_while_its_channel_closes_does_not_end_the_connection(lab):
    await lab.declare("requests")
    await asyncio.gather(*(lab.publish(b"") for _ in range(100)))
    amqp, held = AmqpConnection(lab.env["RESAY_AMQP_URL"], "test"), asyncio.Queue()
    lab.stack.push_async_callback(amqp.close)
    connection, queue = await amqp.connect(), Queues(lab.prefix).requests
    consumer = RabbitConsumer(amqp, queue, Window(100, unlimited()), held.put_nowait)
    consuming = asyncio.create_task(consumer.run())
    deliveries = [await held.get() for _ in range(100)]
    await consumer.attached.wait()

    stopping = asyncio.create_task(cancel_all([consuming]))
    for delivery in deliveries:
        delivery.ack()
        await asyncio.sleep(0)
    await stopping
    assert await amqp.queue_state(queue.name)
    assert await amqp.connect() is connection


async def test_an_ack_after_aiormq_has_closed_its_channel_does_not_end_the_connection(lab):
    """aiormq closes a channel by itself when a command is cancelled."""
    await lab.declare("requests")
    await asyncio.gather(*(lab.publish(b"") for _ in range(50)))
    amqp = AmqpConnection(lab.env["RESAY_AMQP_URL"], "test")
    lab.stack.push_async_callback(amqp.close)
    connection = await amqp.connect()
    async with browse(amqp, Queues(lab.prefix).requests) as there:
        deliveries = [delivery async for delivery in there]
        [channel] = connection.channels.values()
        command = asyncio.create_task(channel.basic_qos(prefetch_count=1))
        for turn, delivery in enumerate(deliveries):
            if turn == 3:
                command.cancel()
            delivery.ack()
            await asyncio.sleep(0)
    assert await amqp.queue_state(lab.name("requests"))
    assert await amqp.connect() is connection
