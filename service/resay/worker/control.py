"""Consumes the control queue: cancels, and fetches of kept results. It also keeps the inbox."""

import asyncio
from contextlib import suppress

from resay.backends.broker.base import (
    Broker,
    Delivery,
    NotAllowed,
    NotTaken,
    Outgoing,
    TooLarge,
    pause_before_retry,
)
from resay.backends.broker.queues import Queues
from resay.core import jsontext
from resay.core.errors import BrokerDown, CacheDown, Code, Refused
from resay.core.memory import ByteReservation
from resay.core.tasks import Tasks, until_first
from resay.core.telemetry.logs import Logger, Throttled
from resay.engine.engine import Engine
from resay.protocol.messages import Error, Result, decode_control, salvage_id
from resay.worker.consume import RequestHandler
from resay.worker.outbox import Outbox

log = Logger(__name__)

_PREFETCH = 1024
_BIND_EVERY_S = 60  # a queue that is deleted and made again has lost its binding
_CATCH_UP_S = 10
_OTHERS_S = 0.3  # for the cancels that other workers have taken


class Control:
    """Serves cancels and fetches, and keeps the inbox bound."""

    def __init__(
        self,
        engine: Engine,
        broker: Broker,
        queues: Queues,
        handler: RequestHandler,
        outbox: Outbox,
    ) -> None:
        self.tasks = Tasks()
        self.consumer = broker.consume(
            queues.control, self._receive, _PREFETCH, engine.pools.arriving
        )
        self._engine = engine
        self._broker = broker
        self._queues = queues
        self._handler = handler
        self._outbox = outbox
        self._bound = asyncio.Event()
        self._log = Throttled(log)

    async def run(self) -> None:
        """Raises ConfigError."""
        await until_first(self.consumer.run(), self._keep_bound())

    async def caught_up(self) -> None:
        """Wait until the cancels that were sent while no worker ran have been recorded."""
        await self._bound.wait()
        with suppress(TimeoutError, BrokerDown):
            async with asyncio.timeout(_CATCH_UP_S):
                await self.consumer.attached.wait()
                while self.tasks or await self._has_waiting():
                    await asyncio.sleep(_OTHERS_S)

    async def _has_waiting(self) -> bool:
        state = await self._broker.depth(self._queues.control)
        return bool(self.tasks or (state and state.messages))

    async def _keep_bound(self) -> None:
        queues = self._queues
        while True:
            try:
                await self._broker.bind(queues.inbox, queues.requests, queues.control)
            except NotAllowed as refusal:  # publishers can still use the default exchange
                self._log.warning("no inbox", cause=str(refusal))
            except BrokerDown:
                await pause_before_retry()
                continue
            self._bound.set()
            await asyncio.sleep(_BIND_EVERY_S)

    def _receive(self, delivery: Delivery) -> None:
        self.tasks.start(self._take(delivery))

    async def _take(self, delivery: Delivery) -> None:
        try:
            with ByteReservation(self._engine.pools.answers) as memory:
                await self._reply(delivery, await self._answer(delivery, memory))
            delivery.ack()
        except Exception as error:  # a task's edge. A cancel waits for a store that is away
            if not isinstance(error, CacheDown):
                log.exception("cannot settle a control message")
            await asyncio.sleep(1)
            delivery.requeue()

    async def _answer(self, delivery: Delivery, memory: ByteReservation) -> bytes:
        try:
            message = decode_control(delivery.body)
            if forbidden := self._handler.forbidden(delivery, message.namespace):
                raise forbidden
            return await self._engine.control(message, memory)
        except Refused as refusal:
            if Code.of(refusal.code).dead_letter:
                await self._outbox.bury(delivery, "control", refusal.code, str(refusal))
            return _error(delivery, refusal.code, str(refusal))

    async def _reply(self, delivery: Delivery, body: bytes) -> None:
        if not delivery.reply_to:
            return
        message = Outgoing(body, delivery.correlation_id or salvage_id(delivery.body))
        with suppress(NotTaken):
            try:
                await self._broker.send(delivery.reply_to, message)
            except TooLarge as cause:
                error = _error(delivery, Code.RESULT_TOO_LARGE, f"Fetch it over HTTP: {cause}")
                await self._broker.send(delivery.reply_to, message._replace(body=error))


def _error(delivery: Delivery, code: str, message: str) -> bytes:
    result = Result(salvage_id(delivery.body) or "", "error", error=Error.of(code, message))
    return jsontext.encode(result)
