"""The records that a store keeps about requests: counts for `stats`, and digests for `explain`."""

from collections import Counter
from typing import Any, NamedTuple, TypeAlias, TypeVar

from msgspec import Struct, field
from msgspec.structs import astuple

from resay.protocol.messages import Usage

MAX_ROWS = 1000
STATS_IDLE_S = 90 * 86400
DAYS_KEPT = 400
DIGESTS_KEPT = 1000  # for each namespace

Row: TypeAlias = tuple[str, str]  # namespace and model
OTHER: Row = ("", "")  # all that is past MAX_ROWS. No namespace is empty.


class Counts(Struct):
    """Requests, hits, tokens and dollars. Every total that resay reports is one of these."""

    requests: int = 0
    hits: int = 0  # with those that shared a twin's call
    errors: int = 0
    unpriced: int = 0  # answers that are in no sum of dollars
    tokens_spent: int = 0
    tokens_saved: int = 0
    dollars_spent: float = 0
    dollars_saved: float = 0
    dollars_saved_by_waiting: float = 0
    dollars_saved_by_prompt_cache: float = 0
    bucket_hits: int = 0
    not_stored: dict[str, int] = field(default_factory=dict)  # paid answers, by the reason

    def add(
        self, usage: Usage | None, *, paid: bool, failed: bool, also_saved: Usage | None = None
    ) -> None:
        self.requests += 1
        self.errors += failed
        self.hits += not (paid or failed)
        if usage is None:
            return
        self.unpriced += usage.cost_usd is None
        if paid:
            self.tokens_spent += usage.input_tokens + usage.output_tokens
            self.dollars_spent += usage.cost_usd or 0
            self.dollars_saved_by_waiting += usage.saved_by_waiting_usd
            self.dollars_saved_by_prompt_cache += usage.saved_by_prompt_cache_usd
        if saved := also_saved if paid else usage:
            self.tokens_saved += saved.input_tokens + saved.output_tokens
            self.dollars_saved += saved.cost_usd or 0


class ToolCounts(Struct):
    """How often one cached tool was a hit."""

    hits: int = 0
    misses: int = 0
    saved_s: float = 0
    cache_s: float = 0  # its latest lifetime. The next two start again when that changes
    expiries: int = 0  # misses for arguments whose output had expired
    unchanged: int = 0  # those of them that gave the same output again


_C = TypeVar("_C", Counts, ToolCounts)


def plus(one: _C, other: _C) -> _C:
    sums: list[Any] = [
        dict(Counter(a) + Counter(b)) if isinstance(a, dict) else a + b
        for a, b in zip(astuple(one), astuple(other), strict=True)
    ]
    return type(one)(*sums)


class Totals(NamedTuple):
    """The stored counts, by namespace and model."""

    since: float | None
    rows: dict[Row, Counts]


class Digest(Struct):
    """A checksum of each part of a request. It holds names of fields and tools, and no text."""

    key: str
    stored_at: float
    parts: dict[str, int]
