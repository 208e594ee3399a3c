"""Whether a request would hit, and if not, why. It only reads."""

from contextlib import aclosing

from msgspec import Struct, to_builtins

from resay.backends.store.base import Address, Journal, Store
from resay.backends.store.entries import as_entry
from resay.backends.store.records import Digest
from resay.core.clock import Clock
from resay.core.jsontext import Json
from resay.engine.cache import AnswerCache
from resay.engine.decide import Hit, Miss, decide
from resay.engine.explain.nearest import nearest_entry
from resay.engine.explain.runs import RunReader, StepInRun, latest_first
from resay.engine.explain.steps import StepView, missed, views
from resay.engine.plan import Plan
from resay.protocol import checksums

_REASONS = {
    "absent": "nothing is stored under its key",
    "gone": "its answer was stored, but has expired or was evicted or purged",
    "unknown_format": "its key holds an entry in a format that this release does not know",
    "other_end_user": "the stored answer has reasoning that belongs to another safety_identifier",
    "too_old": "the stored answer is older than it accepts",
    "refresh": "cache mode `refresh` always asks again",
    "expired": "its deadline has passed",
    "mode_off": "it bypasses the cache, since its cache mode is `off`",
    "provider_tools": "it bypasses the cache, since the provider runs a tool or searches the web. "
    "Set cache.ttl_s to cache it all the same",
    "remote_content": "it bypasses the cache, since it gives an image or a file by a URL, whose "
    "content can change. Set cache.ttl_s to cache it all the same",
    "provider_state": "it bypasses the cache, since it uses state that changes at the provider",
    "ambiguous_ids": "it bypasses the cache, since its tool results' ids are not distinct",
}


async def explain(store: Store, clock: Clock, plan: Plan, keyed: bytes) -> Json:
    """Say whether a request would hit, and why not. `keyed` is the JSON that its key hashes."""
    seen, now = await AnswerCache(store, clock).peek(plan), clock.now()
    decision = decide(plan, seen, now, now)
    entry = seen.receipt.entry or seen.personal.entry or seen.answer.entry or seen.joined
    reason, nearest = None if isinstance(decision, Hit) else decision.reason, None
    if reason == "absent":
        asked = checksums.checksums_of(keyed, plan.api.history_field)
        recent = await store.digests.recall(plan.namespace)
        nearest = await _nearest(store, plan.namespace, asked, recent, now)
    if nearest and nearest["key"] == plan.key:
        reason = "gone"
    return {
        "hit": reason is None,
        "key": plan.key,
        "namespace": plan.namespace,
        "reason": reason,
        "message": str(plan.refusal) if plan.refusal else reason and _REASONS.get(reason, reason),
        "repeat": isinstance(decision, Hit) and decision.repeat,
        "calls_provider": isinstance(decision, Miss),
        "age_s": _age(entry.stored_at, now) if entry else None,
        "max_age_s": plan.max_age_s,
        "nearest": nearest,
    }


class KeyFacts(Struct):
    """What is known of a key after the fact."""

    hit: bool  # whether an answer is stored under it now
    key: str
    namespace: str | None
    age_s: float | None = None
    run: str | None = None  # the latest in the journal in which it missed, or else was asked
    step: StepView | None = None
    nearest: Json | None = None  # by the digests, if the journal does not have it


async def explain_key(store: Store, clock: Clock, key: str, namespace: str | None) -> KeyFacts:
    facts, now = KeyFacts(False, key, namespace), clock.now()
    if place := await _place_of(store.journal, key, namespace):
        facts.run, facts.namespace = place.run.address.key, place.run.address.namespace
        async with aclosing(views(store.journal, place.run, lambda s: s is place.step)) as found:
            facts.step = await anext(found)
    else:
        await _by_digests(store, facts, now)
    stored = await _stored(store, facts.namespace or "default", key, now)
    if stored and (entry := as_entry(stored)):
        facts.hit, facts.age_s = True, _age(entry.stored_at, now)
    return facts


async def _place_of(journal: Journal, key: str, namespace: str | None) -> StepInRun | None:
    asked = None
    for address in await latest_first(journal, namespace):
        for place in (await RunReader.open(journal, address)).places:
            if place.step.key == key and missed(place.step):
                return place
            asked = asked or (place if place.step.key == key else None)
    return asked


async def _by_digests(store: Store, facts: KeyFacts, now: float) -> None:
    used = {namespace for namespace, _ in (await store.stats.totals()).rows if namespace}
    for namespace in [facts.namespace] if facts.namespace else sorted(used | {"default"}):
        recent = await store.digests.recall(namespace)
        if own := next((each for each in recent if each.key == facts.key), None):
            before = [d for d in recent if d.stored_at <= own.stored_at and d.key != own.key]
            facts.nearest = await _nearest(store, namespace, own.parts, before, now)
            facts.namespace = namespace
            return


async def _nearest(
    store: Store, namespace: str, asked: dict[str, int], among: list[Digest], now: float
) -> Json | None:
    if (found := nearest_entry(asked, among)) is None:
        return None
    digest, changes = found
    stored = await _stored(store, namespace, digest.key, now)
    return {
        "key": digest.key,
        "age_s": _age(digest.stored_at, now),
        "still_stored": stored is not None,
        "changes": to_builtins(changes),
    }


async def _stored(store: Store, namespace: str, key: str, now: float) -> bytes | None:
    places = [Address(kind, namespace, key) for kind in ("answer", "listed")]
    if (near := next(filter(None, await store.values.get_many(places)), None)) or not store.bucket:
        return near
    [far] = await store.bucket.get_many(places[:1])
    return far.value if far.expires_at > now else None


def _age(stored_at: float, now: float) -> float:
    return round(max(now - stored_at, 0), 3)
