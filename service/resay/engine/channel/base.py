"""What both channels offer: a caller sends a request, and gets the replies that belong to it."""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from functools import cached_property
from typing import NamedTuple, get_args

from msgspec.structs import replace

from resay.backends.broker.base import BrokerProblem
from resay.backends.providers.auth import Caller
from resay.core import jsontext
from resay.core.errors import BrokerDown, ClientClosed
from resay.engine.channel.replies import Replies
from resay.engine.plan import Plan
from resay.protocol.messages import JobTerms, Result

INTERACTIVE, BULK = 5, 1  # RabbitMQ 4.2 has two levels of priority: up to 4, and from 5
CLOSED = "The client is closed. Use it inside its `async with resay.connect()` block"
BROKER_PROBLEMS = get_args(BrokerProblem)
_WITHDRAW_S = 5


class GatewayMiss(NamedTuple):
    """What a gateway knows of a request that it has looked up, so that it need not be redone."""

    plan: Plan
    keyed: bytes  # the JSON whose hash is its key, or nothing if that was too large to keep
    arrived_at: float


class Submission(NamedTuple):
    """A request message, and how it is sent."""

    message: bytes
    priority: int
    timeout_s: float
    live: bool = False  # a live stream gets keep-alives, and times out only if nothing comes
    no_wait: bool = False  # whether to be told of a refused account, and not wait for a new key
    sample: int | None = None  # if its sender has numbered it
    job: JobTerms | None = None
    miss: GatewayMiss | None = None
    caller: Caller | None = None


class Channel(ABC):
    """How a caller reaches the engine. The defaults are those of one that is always there."""

    @cached_property
    def listeners(self) -> dict[str, Callable[[str, Result], None]]:
        """Who takes the results of posted requests, by the first word of their tags."""
        return {}

    def _give_posted(self, tag: str, result: Result) -> None:
        whose, _, rest = tag.partition(" ")
        if listener := self.listeners.get(whose):
            listener(rest, result)

    @abstractmethod
    def send(self, submission: Submission) -> AbstractAsyncContextManager[Replies]:
        """Replies that come after the block has ended are dropped."""

    @abstractmethod
    async def submit(self, submission: Submission) -> None:
        """Send a request that nobody waits for."""

    @abstractmethod
    async def post(self, submission: Submission, tag: str) -> None:
        """Send a request that may take hours, and keep nothing of it in memory.

        One of the `listeners` gets its result, perhaps before this returns, or twice.
        """

    @abstractmethod
    async def control(self, message: bytes, timeout_s: float) -> Result:
        """Send a control message, and wait for its result."""

    async def post_control(self, message: bytes, timeout_s: float) -> None:
        """Send a cancel, without waiting for a worker."""
        await self.control(message, timeout_s)

    async def has_control(self) -> bool:
        """False if no worker is known to take cancels and fetches."""
        return True

    async def why_no_worker(self) -> str | None:
        """Why nothing would take a request now, if that is so."""
        return None

    @property
    def connected(self) -> bool:
        return True

    async def wait_connected(self, seconds: float) -> None:
        """Raises BrokerDown, or ConfigError if the broker refuses this user."""
        return

    def problems(self) -> Mapping[BrokerProblem, str]:
        return {}

    async def watch(self) -> None:
        """Keep `problems` current, until this is cancelled. Raises ConfigError."""
        await asyncio.Future()


class Withdrawable:
    """The requests of one job, which can be taken back so that none of them begins any more."""

    def __init__(
        self,
        channel: Channel,
        id: str | None = None,
        max_cost: float | None = None,
        spent: float = 0,
    ) -> None:
        self._channel = channel
        self._terms = JobTerms(secrets.token_hex(12), id, max_cost, spent)
        self._used: set[tuple[str, str]] = set()  # runs, each with a namespace

    @property
    def namespaces(self) -> list[str]:
        return sorted({namespace for _, namespace in self._used})

    def terms_in(self, namespace: str) -> JobTerms:
        """For a request that is about to be sent."""
        self._used.add((self._terms.run, namespace))
        return self._terms

    async def withdraw(self) -> bool:
        """False if the broker could not be told. Requests that are sent later are served."""
        self._terms = replace(self._terms, run=secrets.token_hex(12))
        with suppress(BrokerDown, ClientClosed):
            for run, namespace in list(self._used):
                cancel = jsontext.encode({"type": "cancel", "run": run, "namespace": namespace})
                await self._channel.post_control(cancel, _WITHDRAW_S)
                self._used.discard((run, namespace))
            return True
        return False
