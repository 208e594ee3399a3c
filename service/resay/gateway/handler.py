"""Takes one request message to its HTTP reply: from the store, or else through the workers."""

import asyncio
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

from resay.backends.providers.auth import Caller
from resay.backends.store.jobs import CancelFlag, cancel_of_request
from resay.core.errors import CacheDown
from resay.core.memory import ByteReservation
from resay.engine.channel import http_reply
from resay.engine.channel.base import Channel, GatewayMiss, Submission, Withdrawable
from resay.engine.channel.http_reply import HttpReply, Sent
from resay.engine.engine import Engine
from resay.engine.events import Settled
from resay.engine.lookup import Missed
from resay.engine.plan import Plan, make_keyed_plan
from resay.engine.results import Answered, save_result
from resay.protocol import http

_LARGEST_KEPT = 1 << 20  # of a request's keyed JSON, which no budget counts


class HttpContext:
    """What one HTTP request holds until its reply has been written."""

    def __init__(self, for_answer: ByteReservation, cleanup: AsyncExitStack) -> None:
        self.for_answer = for_answer
        self.cleanup = cleanup
        self.answered = False  # whether its reply has begun, and is no error


class Incoming(NamedTuple):
    """An HTTP request as a request message."""

    message: bytes
    new_id: bool  # whether its id has just been made, so that no other request has it
    priority: int
    caller: Caller | None = None


class GatewayHandler:
    """Answers a hit itself, and sends a miss through the channel."""

    def __init__(self, engine: Engine, channel: Channel, job: Withdrawable | None = None) -> None:
        self._engine = engine
        self._settings = engine.settings
        self._channel = channel
        self._job = job

    async def begin(self, incoming: Incoming, context: HttpContext) -> HttpReply | Sent:
        """Answer a request, or publish it. Raises Refused or NoRoom."""
        engine, arrived_at = self._engine, self._engine.clock.now()
        await asyncio.sleep(0)  # requests that came together then go through each step together
        plan, keyed = make_keyed_plan(incoming.message, self._settings)
        if len(keyed) > _LARGEST_KEPT:
            keyed = b""  # it is keyed again if it misses
        if plan.needs_sample:
            self._free_sample_unless_answered(plan.without_text(), incoming.new_id, context)
        found = await engine.lookup(
            plan, arrived_at, context.for_answer, None, new_id=incoming.new_id
        )
        if isinstance(found, Answered):
            if plan.keep_result_s:
                await save_result(found, engine.kept_results)
            return reply_with(found, engine)
        assert isinstance(found, Missed)
        miss = GatewayMiss(found.plan, keyed if found.plan.key == plan.key else b"", arrived_at)
        is_sure = found.looked and not engine.store.health.problems
        submission = Submission(
            incoming.message,
            incoming.priority,
            self._settings.gateway_timeout_s,
            sample=found.plan.sample,
            job=self._job.terms_in(plan.namespace) if self._job else None,
            miss=miss if is_sure else None,
            caller=incoming.caller,
        )
        return await self._send(plan, submission, incoming.new_id, context)

    async def _send(
        self, plan: Plan, submission: Submission, new_id: bool, context: HttpContext
    ) -> HttpReply | Sent:
        sent: HttpReply | Sent | None = None
        address, life_s = cancel_of_request(plan.namespace, plan.id), submission.timeout_s

        async def cancel_if_unanswered(flag: CancelFlag) -> None:
            if sent is None or (isinstance(sent, Sent) and not sent.replies.answered):
                with suppress(CacheDown):  # after `life_s`, the request's deadline has passed
                    await self._engine.cancels.put(address, flag, life_s)

        # A request with an idempotency key is never cancelled, because its caller may retry.
        if new_id and (plan.bypass or self._settings.cancel_on_hang_up):
            flag: CancelFlag = b"calling" if plan.bypass else b"waiting"
            context.cleanup.push_async_callback(cancel_if_unanswered, flag)
        small = http.small_fields(plan.raw) if plan.streams else {}
        sent = await http_reply.send(
            self._channel, plan.callers_api, small, submission, context.cleanup
        )
        return sent

    def _free_sample_unless_answered(
        self, unnumbered: Plan, new_id: bool, context: HttpContext
    ) -> None:
        """A caller who gets no answer leaves its sample to its retry.

        An SDK's count of retries could not say which of several identical requests it repeats.
        """

        async def free(error: type[BaseException] | None, *_more: object) -> None:
            # A caller who gave an id and hung up may have sent a copy of an answered request.
            if not context.answered and (new_id or error is None):
                await self._engine.free_sample(unnumbered)

        context.cleanup.push_async_exit(free)


def reply_with(answered: Answered, engine: Engine) -> HttpReply:
    """The reply to a request that needed no call."""
    plan, event = answered.plan, Settled.of(answered, engine.clock.now())
    assert plan is not None
    events = answered.events() if plan.streams and not answered.result.error else None
    reply = http_reply.result_reply(plan.callers_api, answered.result, answered.verbatim, events)
    engine.emit(event)
    return reply
