"""The name and arguments of every queue and exchange."""

import secrets
from typing import Any, NamedTuple

from aiormq import Channel
from aiormq.exceptions import ChannelAccessRefused, ChannelPreconditionFailed

from resay.errors import ConfigError

# The default limit of 20 counts prefetching and peeking, and so destroys good messages.
# Nothing here may be a setting: a queue cannot be declared again with other arguments.
_QUORUM = {"x-queue-type": "quorum", "x-delivery-limit": -1}
_REPLY_QUEUE_IDLE_MS = 30 * 60 * 1000

# The header of a request whose caller is to be told of a fault in the set-up, at once.
FAIL_FAST = "resay-fail-fast"


class Queue(NamedTuple):
    name: str
    arguments: dict[str, Any]

    async def declare(self, channel: Channel) -> None:
        try:
            await channel.queue_declare(self.name, durable=True, arguments=self.arguments)
        except ChannelPreconditionFailed:
            raise ConfigError(
                f"The queue {self.name} exists with other arguments than {self.arguments}. "
                "Empty and delete it, or set another RESAY_PREFIX"
            ) from None
        except ChannelAccessRefused:
            raise ConfigError(
                f"The user in RESAY_AMQP_URL may not declare the queue {self.name}. "
                "Give it configure, write and read permission"
            ) from None


class Queues:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.requests = Queue(f"{prefix}.requests", _QUORUM)
        self.results = Queue(f"{prefix}.results", _QUORUM)
        self.dead = Queue(f"{prefix}.dead", _QUORUM)
        self.tool_calls_exchange = f"{prefix}.tool_calls"

    def dispatch(self, provider: str) -> Queue:
        return Queue(f"{self._prefix}.dispatch.{provider}", _QUORUM)

    def new_replies(self) -> Queue:
        """A queue for one client. It outlives a restart of the broker, or the loss of a node."""
        name = f"{self._prefix}.replies.{secrets.token_hex(8)}"
        return Queue(name, {**_QUORUM, "x-expires": _REPLY_QUEUE_IDLE_MS})
