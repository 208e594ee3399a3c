"""Marks the prefixes that requests share, and lets one call write each before others read it."""

import asyncio
import hashlib
import secrets
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from resay.backends.providers.guess import estimate_tokens
from resay.backends.store.base import Address, Store
from resay.core import jsontext
from resay.core.clock import Clock
from resay.core.errors import CacheDown
from resay.core.jsontext import Json, as_object
from resay.engine.plan import Plan
from resay.protocol.apis.prefixes import PromptCache

LIFE_S, LONG_LIFE_S = 270, 3300  # a little under the five minutes and the hour that providers give

_WRITE, _READ = -0.25, 0.9  # what each gains, as a part of the usual price
_UNPAID_WRITES = 2.5  # after which marking stops, until it would have paid again
_FORGETTING = 0.95
_MOST_SEEN, _MOST_SCOPES = 50_000, 1000
_ROUGH = 0.75  # tokens are only estimated, and a marker that comes too early is harmless
_IN_EVERY_PREFIX = ("tool_choice", "thinking", "output_config", "response_format", "text")
_WARM = b"warm"
_WRITING_S, _POLL_S = 60, 0.1


class Prefix(NamedTuple):
    """A prompt up to the end of one of its blocks."""

    digest: bytes
    block: int
    tokens: int
    markable: bool
    marked: bool  # by the caller


class Sharing(NamedTuple):
    """What a request shares with those before it."""

    prefix: Prefix | None = None  # the one that is worth the most
    marks: tuple[int, ...] = ()  # the blocks that resay is to mark


def cache_for(plan: Plan) -> PromptCache | None:
    """None also for a request that is too short for one."""
    cache = None if len(plan.raw) < 1500 or plan.api.free else plan.api.prompt_cache(plan.model)
    return cache if cache and len(plan.raw) > cache.least_tokens * 3 else None


def has_own_markers(plan: Plan) -> bool:
    markers = (b'"cache_control"', b'"prompt_cache_breakpoint"', b'"prompt_cache_options"')
    return any(each in plan.raw for each in (*markers, b'"cachePoint"'))


def prefixes_of(plan: Plan, body: Json, cache: PromptCache) -> list[Prefix]:
    """Those that are long enough, from the shortest on."""
    scope = (plan.namespace, plan.provider, plan.model, *map(body.get, _IN_EVERY_PREFIX))
    digest, tokens, found = hashlib.sha256(jsontext.encode(scope)), 0, []
    for number, block in enumerate(plan.api.prompt_blocks(body)):
        digest.update(jsontext.encode((block.holder.get("role"), content := block.content)))
        if (tokens := tokens + estimate_tokens(content)) >= cache.least_tokens * _ROUGH:
            marked = cache.marker in as_object(content)
            found.append(Prefix(digest.digest()[:16], number, tokens, block.markable, marked))
    return found


def mark(plan: Plan, body: Json, blocks: Sequence[int], *, for_an_hour: bool = False) -> None:
    found = list(plan.api.prompt_blocks(body)) if blocks else []
    for number in sorted(blocks, reverse=True):  # a marker may be a block of its own
        plan.api.mark_prefix(body, found[number], for_an_hour=for_an_hour)


class Sightings:
    """Counts how often each prefix has come lately, and says which are worth a marker.

    A prefix is marked from its third sighting. Each namespace and model has a balance of what such
    markers have gained, or would have, so that prefixes that never come a fourth time are left.
    """

    def __init__(self) -> None:
        self._seen: OrderedDict[bytes, tuple[int, float]] = OrderedDict()  # how often, and when
        self._balances: dict[tuple[str, str, str], float] = {}

    def note(self, plan: Plan, prefixes: Sequence[Prefix], now: float) -> Sharing:
        before = {each: self._count(each.digest, now) for each in prefixes}
        if not (shared := [each for each in prefixes if before[each] >= 2]):
            return Sharing()
        markable = [each for each in shared if each.markable]
        best = max(markable or shared, key=lambda each: before[each] * each.tokens)
        if not markable:
            return Sharing(best)
        gain = best.tokens * (_READ if before[best] > 2 else _WRITE)
        marks = [best.block] * self._pays(plan, "best", gain, best.tokens)
        if (longest := markable[-1]) != best:  # as in a conversation that grows
            read = max([best.tokens, *(each.tokens for each in markable if before[each] > 2)])
            gain = (read - best.tokens) * _READ + (longest.tokens - read) * _WRITE
            marks += [longest.block] * self._pays(plan, "rest", gain, longest.tokens - best.tokens)
        return Sharing(best, tuple(marks))

    def _count(self, digest: bytes, now: float) -> int:
        count, at = self._seen.pop(digest, (0, now))
        count *= now - at < LIFE_S
        self._seen[digest] = (count + 1, now)
        if len(self._seen) > _MOST_SEEN:
            self._seen.popitem(last=False)
        return count

    def _pays(self, plan: Plan, part: str, gain: float, tokens: int) -> bool:
        if len(self._balances) > _MOST_SCOPES:
            self._balances.clear()
        scope = (plan.namespace, plan.model[:100], part)
        self._balances[scope] = balance = self._balances.get(scope, 0) * _FORGETTING + gain
        return balance >= _UNPAID_WRITES * _WRITE * tokens


class Warming:
    """Single-flight for the writing of a prefix, within this process and across all."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._monotonic = clock.monotonic
        self._warm_until: dict[Address, float] = {}
        self._turns: dict[Address, asyncio.Event] = {}

    def is_warm(self, namespace: str, prefix: Prefix, life_s: float) -> bool:
        return self._warm_until.get(_address(namespace, prefix, life_s), 0) > self._monotonic()

    async def wait_for_turn(self, namespace: str, prefix: Prefix, life_s: float) -> bool:
        """False once the prefix is warm. True makes this the one that is `writing` it."""
        address = _address(namespace, prefix, life_s)
        while turn := self._turns.get(address):
            await turn.wait()
        if self.is_warm(namespace, prefix, life_s):
            return False
        self._turns[address], leads = asyncio.Event(), False
        try:
            leads = await self._take(address)
        finally:
            if not leads:
                self._turns.pop(address).set()
        return leads

    async def _take(self, address: Address) -> bool:
        values, token = self._store.values, secrets.token_bytes(8)
        with suppress(CacheDown):
            while True:
                await values.put_many({address: token}, _WRITING_S, replace=False)
                if (held := (await values.get_many([address]))[0]) == token:
                    break
                if held == _WARM:
                    self._note_warm(address, _WRITING_S)
                    return False
                await asyncio.sleep(_POLL_S)
        return True

    @asynccontextmanager
    async def writing(
        self, namespace: str, prefix: Prefix, life_s: float
    ) -> AsyncIterator[list[bool]]:
        """Put True into the list that it gives, once the prefix is written."""
        address, store, written = _address(namespace, prefix, life_s), self._store, list[bool]()
        try:
            yield written
        finally:
            if any(written):
                self._note_warm(address, life_s)
            self._turns.pop(address).set()
            with suppress(CacheDown):
                if any(written):
                    await store.values.put_many({address: _WARM}, life_s)
                else:
                    await store.contents.remove([store.contents.name_of(address)])

    def _note_warm(self, address: Address, life_s: float) -> None:
        if len(self._warm_until) > _MOST_SEEN:
            self._warm_until.clear()
        self._warm_until[address] = self._monotonic() + life_s


def _address(namespace: str, prefix: Prefix, life_s: float) -> Address:
    return Address("warm", namespace, f"{prefix.digest.hex()}-{life_s:g}")
