"""A miss while the engine works on it: who waits for it, and its live stream."""

import asyncio
import math
import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from resay.backends.providers.auth import Caller
from resay.backends.store.base import Address
from resay.core.jsontext import Json
from resay.core.memory import ByteReservation
from resay.engine.by_input import Split
from resay.engine.cache import lease_of
from resay.engine.cancels import Cancellation
from resay.engine.collected import Collected, Prepaid
from resay.engine.plan import Plan
from resay.engine.prompt_cache import Sharing
from resay.engine.results import IdMaker
from resay.protocol import aliases
from resay.protocol.apis.base import StreamPart
from resay.protocol.apis.texts import Piece, pieces_in
from resay.protocol.messages import Chunk, FallbackInfo, JobTerms, Outcome, Tier

_KEEP_ALIVE_S = 1
# A chunk costs the broker far more than an event costs us, so a flowing stream sends one in each
# tick. All streams have the same ticks, and their chunks then share a write and a flush to disk.
_TICK_S = 0.04
_EARLY_S = 0.002  # by which a timer may seem to fire before its tick


@dataclass
class Requester:
    """What the engine knows of whoever waits for the result of a miss."""

    priority: int
    arrived_at: float  # when resay first saw the request
    begin_by: float  # if its call has not begun by then, the request is requeued
    finish_by: float  # after this, the requester can no longer be given a result
    # Gives False if the chunk was lost. It must not wait long, because a paid call is under way.
    send_chunk: Callable[[Chunk], Awaitable[bool]]
    hears_chunks: bool
    wants_keep_alives: bool
    no_wait: bool  # whether it would sooner be told of a refused account than wait
    blocks_queue: bool  # whether it holds a place that other models' requests need
    job: JobTerms | None
    sent_at: float  # from when its `within_s` counts
    park: Callable[[int], Awaitable[None]]  # puts its message into that slot of its provider
    cheapest: Tier = "batch"  # the cheapest way that it may still take
    left_batch: str | None = None  # the one that had no answer for it
    collected: Collected | None = None  # the answers of the batch that it has waited for
    caller: Caller | None = None
    is_waiting: Callable[[], bool] = lambda: True  # False once another worker may have the request


class Deadline:
    """The time for all the providers that a request goes to. It runs from the first try."""

    def __init__(self, seconds: float) -> None:
        self.ends_at = math.inf  # by the monotonic clock
        self._seconds = seconds

    def begin(self, now: float) -> None:
        self.ends_at = min(self.ends_at, now + self._seconds)


@dataclass(frozen=True)
class MissTerms:
    """The terms on which one provider is asked for the answer to a miss."""

    plan: Plan
    requester: Requester
    memory: ByteReservation  # for its answer
    cancellation: Cancellation
    deadline: Deadline
    has_fallback: bool = False  # if so, it does not wait for an outage to end
    fallback_is_up: Callable[[], bool] = lambda: False  # if so, it leaves a try that hangs
    stands_in: FallbackInfo | None = None  # if this provider is a fallback
    prepaid: Prepaid | None = None


class LiveStream:
    """Relays a provider's stream to the caller while it is under way."""

    def __init__(self, terms: MissTerms, ids: IdMaker) -> None:
        plan, requester = terms.plan, terms.requester
        self._fallback = terms.stands_in
        self.outcome: Outcome = "miss"  # as far as is known when the call begins
        self._plan = plan
        self._requester = requester
        self._ids = ids
        self._revealer = Revealer(plan.aliases) if plan.aliases else None
        self._relaying = plan.streams
        self._keeping_alive = plan.streams and requester.wants_keep_alives
        self._seq = 0
        self._request_id: str | None = None
        self._quiet_since = 0.0
        self._first_sign: asyncio.Task[None] | None = None
        self._next_tick = 0.0

    @property
    def told(self) -> bool:
        """Whether the caller may have some of this call's answer."""
        return self._seq > 0 and self._requester.hears_chunks

    @property
    def has_begun(self) -> bool:
        return self._seq > 0

    def opened(self, request_id: str | None) -> None:
        self._request_id = request_id
        if self._keeping_alive and not self._first_sign:
            self._quiet_since = asyncio.get_running_loop().time()
            self._first_sign = asyncio.create_task(self._sign_of_life_soon())

    async def relay(self, parts: list[StreamPart]) -> None:
        """Pass a provider's events on, with our ids in them."""
        for part in parts:
            await self._ids.assign(part.calls, whole=False)
        events = [event for part in parts for event in part.events]
        if events := self._revealer.take(events) if self._revealer else events:
            await self._send(events)
        elif asyncio.get_running_loop().time() - self._quiet_since >= _KEEP_ALIVE_S:
            await self._keep_alive()

    def rest_s(self) -> float:
        """Until the next tick, if events have gone out in this one."""
        return self._next_tick - asyncio.get_running_loop().time()

    async def end(self, *, whole: bool) -> bool:
        """Send what is left. Gives whether the caller has had all of a whole stream."""
        self.close()
        rest = self._revealer.rest() if self._revealer else []
        if (last := whole and bool(self._seq or rest)) or rest:
            await self._send(rest, last=last)
        return self._relaying and self._seq > 0

    def close(self) -> None:
        if self._first_sign:
            self._first_sign.cancel()

    async def _sign_of_life_soon(self) -> None:
        """Say that the stream is open, even if the provider sends nothing at all."""
        await asyncio.sleep(_KEEP_ALIVE_S)
        if self._seq == 0:
            await self._keep_alive()

    async def _keep_alive(self) -> None:
        """Send a chunk with no events, which uses up no number."""
        if self._keeping_alive and self._relaying:
            self._keeping_alive = await self._requester.send_chunk(self._chunk([], last=False))

    async def _send(self, events: list[Json], *, last: bool = False) -> None:
        if self._relaying:
            chunk, self._seq = self._chunk(events, last=last), self._seq + 1
            self._next_tick = ((self._quiet_since + _EARLY_S) // _TICK_S + 1) * _TICK_S
            self._relaying = await self._requester.send_chunk(chunk)

    def _chunk(self, events: list[Json], *, last: bool) -> Chunk:
        self._quiet_since = asyncio.get_running_loop().time()
        plan, answer_id = self._plan, self._ids.origin.answer_id
        chunk = Chunk(id=plan.id, answer=answer_id, seq=self._seq, events=events, last=last)
        if self._seq == 0:
            chunk.cache = plan.cache_info(self.outcome, 0, plan.bypass)
            chunk.provider_request_id, chunk.fallback = self._request_id, self._fallback
        return chunk


class Revealer:
    """Puts the caller's ids in place of aliases, also where one is cut between events.

    An event whose text may end in the middle of an alias waits, with those after it, for the next
    piece of that text. The cut part then moves there.
    """

    def __init__(self, ids: Mapping[str, str]) -> None:
        self._ids = ids
        self._held: list[Json] = []
        self._cut: dict[tuple[str, ...], Piece] = {}

    def take(self, events: list[Json]) -> list[Json]:
        """The events that can go out now."""
        ready = []
        for event in events:
            self._held.append(revealed := aliases.reveal(event, self._ids))
            for piece in pieces_in(revealed, skip=aliases.is_signed):
                self._join(piece)
            if not self._cut:
                ready += self.rest()
        return ready

    def rest(self) -> list[Json]:
        held, self._held, self._cut = self._held, [], {}
        return held

    def _join(self, piece: Piece) -> None:
        text = piece.holder[piece.field]
        if before := self._cut.pop(piece.channel, None):
            cut = aliases.cut_alias(before.holder[before.field])
            before.holder[before.field] = before.holder[before.field].removesuffix(cut)
            text = piece.holder[piece.field] = aliases.reveal_in(cut + text, self._ids)
        if aliases.cut_alias(text):
            self._cut[piece.channel] = piece


class PendingRequest:
    """A miss while one provider is asked for it."""

    def __init__(self, terms: MissTerms, id_maker: Callable[[Plan, str], IdMaker]) -> None:
        self.terms = terms
        self.plan, self.requester, self.memory = terms.plan, terms.requester, terms.memory
        # Chosen before the call, so that a stream has its tool call ids from the first chunk.
        self.answer_id = terms.prepaid.answer_id if terms.prepaid else secrets.token_hex(12)
        self.prepaid = terms.prepaid  # until it has been used
        self.sharing: Sharing | None = None  # once it has been looked at
        self.marks: tuple[int, ...] = ()  # the blocks of its prompt that are to be marked
        self.stops_waiting_at = math.inf  # for a twin's flex call
        self.ids = id_maker(self.plan, self.answer_id)
        self.is_personal = self.is_flex = False  # each narrows the twins that share its lease
        self.degraded = False  # whether it goes on without the store
        self.begun = 0.0  # when its first try began, by the monotonic clock
        self.split: Split | None = None  # once it has an answer, if it is cached by input
        self.stream = LiveStream(terms, self.ids)

    @property
    def lease(self) -> Address:
        return lease_of(self.plan, personal=self.is_personal, flex=self.is_flex)

    def patience_s(self, now: float) -> float:
        """How much longer it may wait to begin."""
        return min(self.requester.begin_by, self.plan.deadline) - now

    def patience_with_twin_s(self, now: float) -> float:
        return min(self.patience_s(now), self.stops_waiting_at - now)

    @property
    def own_outcome(self) -> Outcome:
        """The outcome to report if this request makes the call."""
        return "degraded" if self.degraded else "bypass" if self.plan.bypass else "miss"

    @property
    def twin_outcome(self) -> Outcome:
        """The outcome to report if it is given another call's."""
        return self.own_outcome if self.plan.bypass else "shared"
