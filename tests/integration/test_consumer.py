"""The consumer that workers and clients share."""

import asyncio

from resay.broker.consumer import Consumer
from resay.broker.link import Link
from resay.broker.queues import Queues
from resay.tasks import cancel_all


async def test_an_ack_that_comes_while_its_channel_closes_does_not_end_the_connection(lab):
    await lab.declare("requests")
    await asyncio.gather(*(lab.publish(b"") for _ in range(100)))
    link, held = Link(lab.env["RESAY_AMQP_URL"], "test"), asyncio.Queue()
    lab.stack.push_async_callback(link.close)
    connection, queue = await link.connect(), Queues(lab.prefix).requests
    consumer = Consumer(link, queue, 100, held.put_nowait)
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
