"""`resay explain`: whether a request would hit, and if not, why."""

import sys
import time
from collections.abc import Iterator

import click

from resay.answering import parts
from resay.answering.forecast import forecast
from resay.answering.plan import Plan, plan_with_parts
from resay.backends import open_cache
from resay.cli.one_request import read_request, request_options
from resay.cli.shell import print_json, printable, run
from resay.jsontext import Json
from resay.settings import Settings, load_settings
from resay.store.redis import recent
from resay.store.redis.connection import RedisConnection
from resay.words import duration

_MOST_CHANGES_SHOWN = 20
_REASONS = {
    "absent": "nothing is stored under its key",
    "gone": "its answer was stored, but has expired or was evicted or purged",
    "unknown_format": "its key holds an entry in a format that this release does not know",
    "too_old": "the stored answer is older than it accepts",
    "refresh": "cache mode `refresh` always asks again",
    "expired": "its deadline has passed",
    "mode_off": "it bypasses the cache, since its cache mode is `off`",
    "provider_tools": "it bypasses the cache, since the provider runs one of its tools. "
    "Set cache.ttl_s to cache it all the same",
    "provider_state": "it bypasses the cache, since it uses state that changes at the provider",
    "ambiguous_ids": "it bypasses the cache, since its tool results' ids are not distinct",
}


@click.command()
@click.argument("file", metavar="REQUEST")
@request_options
@click.option("--json", "as_json", is_flag=True, help="Report as JSON.")
def explain(file: str, api: str, namespace: str | None, as_json: bool) -> None:
    """Say whether a request would hit and, if not, why.

    For a miss it names the nearest recent entry of the namespace, and the parts that differ. It
    only reads Redis. REQUEST holds one request message, one batch line, or one API body; - is
    standard input. The exit code is 0 for a hit, and 1 for a miss.

    \b
    Example:
      resay explain request.json
    """
    settings = load_settings()
    plan, encoded = plan_with_parts(read_request(file, api, namespace, settings), settings)
    facts = run(_facts(settings, plan, encoded))
    if as_json:
        print_json(facts)
    else:
        click.echo("\n".join(map(printable, _words(facts))))
    sys.exit(0 if facts["hit"] else 1)


async def _facts(settings: Settings, plan: Plan, encoded: bytes) -> Json:
    async with open_cache(settings) as link:
        found = await forecast(link, plan)
        reason, nearest = found.miss, None
        if reason == "absent":
            nearest = await _nearest(link, plan, parts.checksums(encoded, plan.api.history_member))
    if nearest and nearest["key"] == plan.key:
        reason = "gone"
    return {
        "hit": reason is None,
        "key": plan.key,
        "namespace": plan.request.namespace,
        "reason": reason,
        "message": str(plan.refusal) if plan.refusal else reason and _REASONS.get(reason, reason),
        "repeat": found.repeat,
        "calls_provider": found.calls,
        "age_s": _age(found.entry.stored_at) if found.entry else None,
        "max_age_s": plan.max_age_s,
        "nearest": nearest,
    }


async def _nearest(link: RedisConnection, plan: Plan, asked: dict[str, int]) -> Json | None:
    namespace = plan.request.namespace
    if (digest := parts.nearest(asked, await recent.recall(link, namespace))) is None:
        return None
    name = link.names.answer(namespace, digest.key)
    return {
        "key": digest.key,
        "age_s": _age(digest.stored_at),
        "still_stored": bool(await link.run(lambda redis: redis.exists(name))),
        "changes": [change._asdict() for change in parts.changes(digest.parts, asked)],
    }


def _age(stored_at: float) -> float:
    return round(max(time.time() - stored_at, 0), 3)


def _words(facts: Json) -> Iterator[str]:
    if facts["hit"]:
        yield f"Hit: its answer was stored {duration(facts['age_s'])} ago."
    else:
        yield f"Miss: {facts['message']}."
    if facts["repeat"]:
        yield "It was paid for under this very id, which gets it again for an hour in any mode."
    if facts["reason"] == "too_old":
        yield f"It is {duration(facts['age_s'])} old, and the limit is {facts['max_age_s']:g} s."
    if not (facts["hit"] or facts["calls_provider"]):
        yield "It would get an error, and the provider would not be called."
    yield f"Key: {facts['key']}"
    if facts["reason"] == "absent":
        yield ""
        yield from _nearest_words(facts["nearest"], facts["namespace"])


def _nearest_words(nearest: Json | None, namespace: str) -> Iterator[str]:
    if nearest is None:
        yield f"The namespace {namespace} has no recent entry to compare it with."
        return
    gone = "" if nearest["still_stored"] else " (and is gone now)"
    yield f"The nearest recent entry was stored {duration(nearest['age_s'])} ago{gone}:"
    yield f"  {nearest['key']}"
    yield "This request differs from that one in:"
    changes = nearest["changes"]
    for change in changes[:_MOST_CHANGES_SHOWN]:
        yield f"  {change['how']:8} {change['part']}"
    if len(changes) > _MOST_CHANGES_SHOWN:
        yield f"  and {len(changes) - _MOST_CHANGES_SHOWN} more parts; --json lists them all"
