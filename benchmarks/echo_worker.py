"""The least that an aio-pika worker can do: consume, publish with a confirm, and ack."""

import asyncio
import sys

import aio_pika
import uvloop


async def main(url: str, queue_name: str) -> None:
    publishing = await (await aio_pika.connect(url)).channel()
    consuming = await (await aio_pika.connect(url)).channel()
    await consuming.set_qos(prefetch_count=256)

    async def echo(message: aio_pika.abc.AbstractIncomingMessage) -> None:
        reply = aio_pika.Message(
            message.body, correlation_id=message.correlation_id, delivery_mode=2
        )
        await publishing.default_exchange.publish(reply, message.reply_to)
        await message.ack()

    await (await consuming.get_queue(queue_name)).consume(echo)
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
