"""Takes one request message to its HTTP reply: from the store, or else through the workers."""

import asyncio
import json
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple, Protocol

from resay.backends.broker.headers import ARRIVED_AT, CREDENTIALS, KEYED, PLAN, stamp
from resay.backends.broker.queues import Queue
from resay.backends.store.jobs import CancelFlag, cancel_of_request
from resay.core import jsontext
from resay.core.clock import Clock
from resay.core.errors import CacheDown
from resay.core.memory import ByteReservation
from resay.core.settings import Settings
from resay.engine.channel import http_reply
from resay.engine.channel.amqp import RequestChannel
from resay.engine.channel.http_reply import HttpReply, Sent
from resay.engine.channel.withdrawing import Withdrawable
from resay.engine.engine import Runtime
from resay.engine.events import EventListener, Settled
from resay.engine.plan import Plan, make_keyed_plan, with_checksums
from resay.engine.results import Answered, save_result
from resay.gateway.shortcuts import Shortcuts
from resay.protocol import http

_LARGEST_KEPT = 1 << 20  # of a request's keyed JSON, which no budget counts


class HttpContext:
    """What one HTTP request holds until its reply has been written."""

    def __init__(self, for_answer: ByteReservation, cleanup: AsyncExitStack) -> None:
        self.for_answer = for_answer
        self.cleanup = cleanup
        self.answered = False  # whether its reply has begun, and is no error


class Incoming(NamedTuple):
    message: bytes
    new_id: bool  # whether its id has just been made, so that no other request has it
    priority: int
    credentials: dict[str, str]


class Source(Protocol):
    async def begin(self, incoming: Incoming, context: HttpContext) -> HttpReply | Sent:
        """Answer a request, or publish it. Raises Refused or NoRoom."""


class GatewayHandler:
    def __init__(
        self,
        settings: Settings,
        runtime: Runtime,
        channel: RequestChannel,
        clock: Clock,
        job: Withdrawable | None = None,
    ) -> None:
        self._job = job
        self._settings = settings
        self._answerer, self._samples = runtime.answerer, runtime.samples
        self._results, self._cancels = runtime.results, runtime.cancels
        self._emit = runtime.emit
        self._channel = channel
        self._shortcuts = Shortcuts(channel, clock.monotonic)
        self._problems = runtime.store.health.problems
        self._now = clock.now

    async def begin(self, incoming: Incoming, context: HttpContext) -> HttpReply | Sent:
        arrived_at, memory = self._now(), context.for_answer
        await asyncio.sleep(0)  # requests that came together then go through each step together
        plan, keyed = make_keyed_plan(incoming.message, self._settings)
        if plan.needs_sample or len(keyed) > _LARGEST_KEPT:
            keyed = b""  # a worker then keys it again
        try:
            if plan.needs_sample:
                plan = await self._numbered(plan, incoming, context)
            answered = await self._answerer.try_cache(
                plan, arrived_at, memory, new_id=incoming.new_id
            )
        except CacheDown:  # what happens without the store is for the workers to say
            memory.release()
            return await self._publish(plan, incoming, context, arrived_at, None)
        if answered:
            if plan.keep_result_s:
                await save_result(answered, self._results)
            return reply_with(answered, self._emit, self._now())
        queue = None if self._problems else await self._shortcuts.queue_for(plan)
        if keyed and (queue or self._channel.embedded):
            plan = with_checksums(plan, keyed)
        del keyed
        return await self._publish(plan, incoming, context, arrived_at, queue)

    async def _publish(
        self,
        plan: Plan,
        incoming: Incoming,
        context: HttpContext,
        arrived_at: float,
        queue: Queue | None,
    ) -> HttpReply | Sent:
        """With no `queue` it goes through intake."""
        sent: HttpReply | Sent | None = None
        timeout_s, flag = self._settings.gateway_timeout_s, self._flag_on_hang_up(plan, incoming)
        light = plan.without_text()

        async def after_visit() -> None:
            if isinstance(sent, Sent) and sent.replies.answered:
                self._shortcuts.note(light, sent.replies.answered_as)
            elif flag and not isinstance(sent, HttpReply):
                address = cancel_of_request(light.namespace, light.id)
                with suppress(CacheDown):
                    await self._cancels.put(address, flag, timeout_s)  # its deadline is then past

        headers = self._headers(plan, incoming) | ({ARRIVED_AT: stamp(arrived_at)} if queue else {})
        context.cleanup.push_async_callback(after_visit)
        small = http.small_fields(jsontext.encode(plan.parameters))
        terms = (timeout_s, context.cleanup, incoming.priority, plan.sample, headers, queue)
        sent = await http_reply.send(self._channel, plan.api, small, plan.raw, *terms)
        return sent

    def _headers(self, plan: Plan, incoming: Incoming) -> dict[str, object]:
        if not self._channel.embedded:
            keyed = handover.as_header() if (handover := plan.handover()) else None
            return {KEYED: keyed} if keyed else {}
        headers: dict[str, object] = {PLAN: plan} if plan.checksums else {}
        if self._job:
            headers |= self._job.headers(plan.namespace)
        if incoming.credentials:
            headers[CREDENTIALS] = json.dumps(incoming.credentials)
        return headers

    def _flag_on_hang_up(self, plan: Plan, incoming: Incoming) -> CancelFlag | None:
        """One who gave an id can come back for it. A twin that waits takes the call over."""
        if not incoming.new_id:
            return None
        return (
            b"calling" if plan.bypass else b"waiting" if self._settings.cancel_on_hang_up else None
        )

    async def _numbered(self, plan: Plan, incoming: Incoming, context: HttpContext) -> Plan:
        """A caller who gets no answer leaves its sample to its retry.

        An SDK's count of retries could not say which of several identical requests it repeats.
        """
        unnumbered, is_own = plan.without_text(), incoming.new_id

        async def free(error: type[BaseException] | None, *_more: object) -> None:
            # One who gave an id and hung up may be a second copy of a request that was answered.
            if not context.answered and (is_own or error is None):
                await self._samples.free(unnumbered)

        context.cleanup.push_async_exit(free)
        return await self._samples.take(plan)


def reply_with(answered: Answered, emit: EventListener, now: float) -> HttpReply:
    """The reply to a request that needed no worker."""
    plan, event = answered.plan, Settled.of(answered, now)
    assert plan is not None
    events = answered.events() if plan.streams and not answered.result.error else None
    reply = http_reply.result_reply(plan.api, answered.result, answered.verbatim, events)
    emit(event)
    return reply
