"""The Store protocol. A backend holds bytes and does what must be atomic, and decides nothing.

Every method raises CacheDown when the store cannot be used. tests/conformance/test_store.py
states what a backend must do.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from enum import Enum
from typing import Literal, NamedTuple, Protocol

from resay.backends.store.address import Address as Address
from resay.backends.store.bucket import Bucket
from resay.backends.store.records import Counts, Digest, Row, ToolCounts, Totals
from resay.core.memory import ByteReservation
from resay.core.telemetry.findings import Finding
from resay.protocol.messages import RunRef

StoreProblem = Literal["down", "full", "permission"]

HANDOFF_S = 60  # for which a finished lease's outcome waits for the twins
AWAITED_S = 1800  # for which a lease's holder, and that twins wait for it, are remembered
# The kinds that can be made again. A store that is full may remove these, and no others.
EVICTABLE = ("answer", "unfit", "vector", "listed", "recent", "tool", "ran")


class ValueReader(Protocol):
    """Whatever packed values can be read from."""

    async def get_many(
        self, addresses: Sequence[Address], memory: ByteReservation | None = None
    ) -> list[bytes | None]:
        """The values, in order. A large one is read only once `memory` covers it."""


class ValueStore(ValueReader, Protocol):
    """Packed values with a lifetime: entries, receipts, and the outputs and outcomes of tools."""

    async def put_many(
        self, values: Mapping[Address, bytes], life_s: float, *, replace: bool = True
    ) -> None: ...

    async def discard(self, etag: bytes, addresses: Sequence[Address]) -> int:
        """Remove those of one cache key's values that still have this etag, and count them."""


class Write(NamedTuple):
    """A compare-and-set: it applies only while the address holds what the writer saw there."""

    address: Address
    life_s: float  # 0 only compares
    seen: bytes = b""  # the etag of that value, or nothing for an empty address


class Leases(Protocol):
    """Single-flight: of the twins that missed, the one that holds the lease calls the provider."""

    async def take(
        self, lease: Address, token: str, life_s: float, vacant: Sequence[Address] = ()
    ) -> str:
        """Take the lease unless it is held, and give the token of its holder.

        If one of its key's addresses that should be `vacant` is not, it gives "" and does nothing.

        A lease that ran out may belong to a live holder that could not reach the store. The
        first twin to find it so revives it for half of `life_s`, and only once.
        """

    async def renew(self, lease: Address, token: str, life_s: float) -> None:
        """Extend the lease, or take it again if it ran out and nobody else has it."""

    async def poll(
        self, lease: Address, holder: str, memory: ByteReservation
    ) -> tuple[bool, bytes | None]:
        """Whether that holder still has the lease, and the outcome that it shared, if any."""

    async def finish(
        self, lease: Address, token: str, packed: bytes, writes: Sequence[Write], *, share: bool
    ) -> bool:
        """Write an outcome, `share` it with the twins that wait, and let go, in one atomic step.

        It does none of that, and gives False, if an address holds a value that was not seen.
        """

    async def withdraw(self, lease: Address, token: str) -> None:
        """Stop sharing the outcome that this holder finished with."""


class Claims(Protocol):
    """Small records on which all workers must agree."""

    async def claim_attempt(
        self, namespace: str, run: RunRef, claimant: bytes, life_s: int
    ) -> bytes:
        """Record a claimant for a run's attempt unless it has one, and give the first."""

    async def take_sample(self, repeats: Address, request_id: str, life_s: float) -> int:
        """The sample that this request has, or else the lowest that no request of its run has."""

    async def free_sample(self, repeats: Address, request_id: str) -> None:
        """Let the next request have this one's sample, if it has one."""

    async def count_start(self, fingerprint: str, life_s: int) -> int:
        """Count one more start of a suspected poison message, and give the count."""

    async def forget_starts(self, fingerprint: str) -> None: ...


class Snapshot(NamedTuple):
    """A shared state as the store had it, with the store's time."""

    state: bytes  # empty if there is none
    version: bytes  # it is never empty, and differs whenever the state does
    now: float  # by the store's clock, so that all workers go by one


class Limits(Protocol):
    """A small state for each provider or quota, which workers change by compare-and-swap."""

    async def read(self, name: str) -> Snapshot: ...

    async def swap(
        self, name: str, version: bytes, state: bytes, life_s: float
    ) -> tuple[bool, Snapshot]:
        """Replace the state if it has this version. Gives that fact, and the state after."""


class Turn(Enum):
    """A runner's right to run a tool call."""

    FIRST = 1
    AFTER_A_DEATH = 2  # another runner began the call, and never recorded an outcome


class ToolCalls(Protocol):
    """An idempotency record for each tool call. `values.get_many` reads its outcome."""

    async def take(
        self, call: Address, token: str, lease_s: float, keep_s: float
    ) -> bytes | Turn | None:
        """The outcome, or else the turn to make it, or None while another runner has the turn."""

    async def renew(self, call: Address, token: str, lease_s: float, keep_s: float) -> None: ...

    async def record(self, call: Address, outcome: bytes, keep_s: float) -> bytes:
        """Store an outcome unless there is one, end the turn, and give the first outcome."""


class Stats(Protocol):
    """Counts that all processes add to."""

    async def add(self, writer: str, number: int, rows: Mapping[Row, Counts]) -> bool:
        """Add counts, unless this writer's last write had this number. False asks for a repeat."""

    async def totals(self) -> Totals: ...

    async def of_day(self, day: date) -> dict[Row, Counts]:
        """What was added on one of the last DAYS_KEPT days, in UTC. No row has a model."""

    async def count_tool(self, namespace: str, tool: str, more: ToolCounts) -> None:
        """Add counts. A new `cache_s` replaces the last, and its expiries start from nothing."""

    async def tool_namespaces(self) -> set[str]:
        """The namespaces that have counts of tools. This may walk through the whole store."""

    async def tool_totals(self, namespace: str) -> dict[str, ToolCounts]: ...

    async def reset(self) -> None: ...


class Digests(Protocol):
    """The digests of each namespace's latest entries, for `resay explain`."""

    async def remember(self, namespace: str, digests: Sequence[Digest], life_s: float) -> bool:
        """Add up to DIGESTS_KEPT, and drop the oldest beyond that. False if none was taken."""

    async def recall(self, namespace: str) -> list[Digest]:
        """Newest first."""


class Purges(Protocol):
    """A log of recent purges, timed by the store's clock."""

    async def record(self, selection: bytes, kept: int, life_s: int) -> None: ...

    async def within(self, seconds: float) -> list[bytes]:
        """The selections that were recorded in the last so many seconds."""


class Boards(Protocol):
    """Named notes that processes leave for each other, each with its own lifetime."""

    async def post(self, board: str, notes: Mapping[str, bytes], life_s: float) -> bool:
        """False if they were not taken. A lifetime of 0 removes them."""

    async def read(self, board: str) -> dict[str, bytes]: ...


class RunSize(NamedTuple):
    """A run in the journal, with its size."""

    run: Address
    last_at: float  # when it was last added to, by the store's clock
    size: int  # in bytes


class Journal(Protocol):
    """Named records for each run. No name is empty, and a name's record never changes."""

    async def add(self, run: Address, records: Mapping[str, bytes], life_s: float) -> int:
        """Gives the run's size. All of a run ends `life_s` after its first records."""

    async def lacks(self, run: Address, names: Sequence[str]) -> list[str]: ...

    async def get(self, run: Address, names: Sequence[str]) -> list[bytes | None]: ...

    async def starting_with(self, run: Address, start: str) -> list[bytes]:
        """The records whose names start with these letters, in any order."""

    async def runs(self) -> list[RunSize]:
        """The runs of all namespaces, in any order."""

    async def drop(self, run: Address) -> None: ...


class Threads(Protocol):
    """Named values for each thread. Every use gives all of a thread `life_s` from then.

    That lifetime may be infinite.
    """

    async def write(
        self,
        thread: Address,
        values: Mapping[str, bytes | None],
        life_s: float,
        *,
        replace: bool = True,
    ) -> None:
        """Write all the values in one atomic step. None removes a value."""

    async def read(
        self, thread: Address, names: Sequence[str], life_s: float
    ) -> list[bytes | None]: ...

    async def names(self, thread: Address, start: str, life_s: float, most: int = -1) -> list[str]:
        """Up to `most` names with this start, from the last to the first. -1 gives all."""

    async def drop(self, thread: Address) -> None: ...


class Contents(Protocol):
    """Walks through the store in small steps, so that it goes on serving."""

    def name_of(self, address: Address) -> str:
        """The backend's own name for an address."""

    def scan(self, namespace: str | None) -> AsyncIterator[dict[str, Address]]:
        """Batches of addresses by name. One may come twice, or be of another namespace."""

    async def remove(self, names: Sequence[str]) -> int: ...


class Health(Protocol):
    """Whether the store is usable, and if not, why."""

    problems: dict[StoreProblem, str]  # each with its words for an operator
    usable: asyncio.Event  # set while there is no problem
    on_command_error: Callable[[], None]


@dataclass
class Memory:
    """How full a store was when this process last wrote to it, and what it has evicted."""

    limit: float = math.inf  # in bytes, of one node
    shares: dict[str, float] = field(default_factory=dict)  # of that limit, by node
    evicted: int = 0
    on_evicted: Callable[[int], None] = lambda _count: None


class Store(Protocol):
    """All that resay keeps, in Redis or in the cache file."""

    address: str  # for messages, so it holds no credentials
    health: Health
    memory: Memory
    values: ValueStore
    leases: Leases
    claims: Claims
    limits: Limits
    tool_calls: ToolCalls
    stats: Stats
    digests: Digests
    purges: Purges
    boards: Boards
    journal: Journal
    threads: Threads
    contents: Contents
    bucket: Bucket | None = None  # the second tier of its answers

    async def check(self, *, rights: bool = False) -> None:
        """Bring `health` up to date. Raises ConfigError if the store refuses these settings."""

    async def examine(self) -> list[Finding]:
        """What `resay doctor` says of the store."""

    async def close(self) -> None: ...
