"""From a delivery to its plan: unzip it, and refuse it if its sender may not use its namespace."""

from resay.backends.broker.base import Broker, Delivery
from resay.backends.broker.headers import GATEWAY, KEYED, PLAN, sample_of, sender_of
from resay.core.errors import Code, Refused
from resay.core.memory import Hold
from resay.core.settings import Settings
from resay.engine import results
from resay.engine.plan import Plan, plan_with_parts, with_checksums
from resay.engine.results import Answered
from resay.protocol import messages
from resay.protocol.keys import read_handover
from resay.protocol.messages import salvage_envelope, salvage_id


class Reader:
    def __init__(self, settings: Settings, broker: Broker) -> None:
        self._settings = settings
        self._broker = broker

    async def unzipped(self, delivery: Delivery, hold: Hold) -> bytes:
        """Raises Refused or NoRoom."""
        size = messages.inflated_size(delivery.body, self._settings.max_request_bytes)
        await hold.cover(size)
        return messages.inflate_to(delivery.body, size)

    def plan(self, delivery: Delivery, raw: bytes, provider: str | None = None) -> Plan:
        """Raises Refused. Dispatch asks too, since some publishers can reach its queues."""
        made: object = delivery.headers.get(PLAN)
        if isinstance(made, Plan):
            return made
        trusted = sender_of(delivery, self._broker.user) == GATEWAY
        handed = read_handover(delivery.headers.get(KEYED)) if trusted else None
        plan, keyed = plan_with_parts(raw, self._settings, provider, sample_of(delivery), handed)
        if refusal := self.forbidden(delivery, plan.namespace):
            raise refusal
        return with_checksums(plan, keyed) if provider else plan

    def forbidden(self, delivery: Delivery, namespace: str) -> Refused | None:
        listed = self._settings.namespace(namespace).amqp_users
        if listed is None or not self._broker.durable:
            return None
        if (sender := sender_of(delivery, self._broker.user)) in (*filter(None, listed), GATEWAY):
            return None
        if not sender:
            why = "Set the AMQP property user_id to one of its `amqp_users`"
            return Refused(Code.FORBIDDEN, f"The namespace {namespace!r} is not open to all. {why}")
        why = f"The user {sender!r} is not among the `amqp_users` of the namespace {namespace!r}"
        return Refused(Code.FORBIDDEN, why)

    def rejection(self, delivery: Delivery, raw: bytes, refusal: Refused, now: float) -> Answered:
        """A sender who may not use the namespace is told only that, and leaves nothing in it."""
        request_id = salvage_id(raw) or delivery.correlation_id or ""
        envelope, metadata = salvage_envelope(raw) or (None, None)
        forbidden = envelope and self.forbidden(delivery, envelope.namespace)
        printable = request_id.encode(errors="replace").decode()
        answered = results.unplannable(printable, forbidden or refusal, now)
        answered.result.metadata = metadata
        if envelope and envelope.keep_result_s and request_id and not forbidden:
            answered.result.namespace = envelope.namespace
            answered.salvaged_keep_s = envelope.keep_result_s
        return answered
