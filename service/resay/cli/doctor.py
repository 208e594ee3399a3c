"""`resay doctor`: check a set-up, and say what to fix."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Literal
from urllib.parse import urlsplit

import click
from msgspec import Struct

from resay.broker.rabbitmq import probes
from resay.broker.rabbitmq.connection import AmqpConnection, version_of
from resay.broker.rabbitmq.faults import NotAllowed, too_old
from resay.broker.rabbitmq.queues import Queues
from resay.cli.shell import print_json, printable, run
from resay.errors import BrokerDown, CacheCommandError, CacheDown, ConfigError
from resay.jsontext import Json
from resay.settings import Provider, Settings, api_key, load_settings, missing_key, shown_url
from resay.store.redis.connection import RedisConnection
from resay.store.redis.rights import missing_commands

_COLORS = {"ok": "green", "warn": "yellow", "fail": "red"}

Level = Literal["ok", "warn", "fail"]


class Finding(Struct):
    level: Level
    subject: str
    found: str
    fix: str | None = None


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def doctor(as_json: bool) -> None:
    """Check the broker, the queues, Redis and the providers.

    Run it with the workers' settings. It changes no queue and calls no model. The exit code is 1
    if a check fails.

    \b
    Example:
      resay doctor
    """
    findings = run(_examine(load_settings()))
    if as_json:
        print_json(findings)
    for each in [] if as_json else findings:
        level = click.style(f"{each.level:<5}", fg=_COLORS[each.level])
        click.echo(f"{level}{printable(each.subject)}: {printable(each.found)}")
        if each.fix:
            click.echo(f"     {printable(each.fix)}")
    sys.exit(any(each.level == "fail" for each in findings))


async def _examine(settings: Settings) -> list[Finding]:
    findings = [each async for each in _broker(settings)] + await _redis(settings)
    return findings + [await _provider(name, each) for name, each in settings.providers.items()]


async def _broker(settings: Settings) -> AsyncIterator[Finding]:
    link = AmqpConnection(settings.amqp_url, "doctor")
    try:
        version = version_of(await link.connect())
        if too_old(version):
            yield Finding("fail", "RabbitMQ", f"version {version}", "Upgrade it to 4.0 or later.")
        else:
            yield Finding("ok", "RabbitMQ", f"version {version} at {link.address}")
        async for finding in _queues(link, settings):
            yield finding
        async for finding in _broker_rights(link, settings):  # last, since an alarm blocks the link
            yield finding
    except NotAllowed as refusal:
        yield _finding("fail", "RabbitMQ permissions", str(refusal))
    except (BrokerDown, ConfigError) as error:
        fix = "Check RESAY_AMQP_URL, or start a broker with `resay up`."
        yield Finding("fail", "RabbitMQ", str(error), fix)
    finally:
        await link.close()


async def _broker_rights(link: AmqpConnection, settings: Settings) -> AsyncIterator[Finding]:
    queues = Queues(settings.prefix)
    needed = [queues.requests, *map(queues.dispatch, settings.providers)]
    checks: list[tuple[Level, Callable[[], Coroutine[Any, Any, None]]]] = [
        *(("fail", partial(probes.try_consuming, link, queue.name)) for queue in needed),
        ("warn", partial(probes.try_consuming, link, queues.new_replies().name)),
        ("fail", partial(probes.try_publishing, link)),
        ("warn", partial(probes.try_publishing, link, queues.tool_calls_exchange)),
    ]
    for level, check in checks:
        try:
            await probes.unless_alarm(link, check())
        except NotAllowed as refusal:
            yield _finding(level, "RabbitMQ permissions", str(refusal))
        except BrokerDown as down:
            if not link.alarm:
                raise
            yield _finding("fail", "RabbitMQ alarm", str(down))
            return


def _finding(level: Level, subject: str, problem: str) -> Finding:
    """From words whose last sentence is the way out."""
    found, _, fix = problem.rpartition(". ")
    return Finding(level, subject, found, f"{fix}.")


async def _queues(link: AmqpConnection, settings: Settings) -> AsyncIterator[Finding]:
    queues = Queues(settings.prefix)
    for queue in (queues.requests, *map(queues.dispatch, settings.providers)):
        state = await link.queue_state(queue.name)
        if state is None:
            yield Finding(
                "fail", queue.name, "does not exist", "Start `resay worker`: it makes it."
            )
            continue
        async with link.own_channel() as channel:
            await queue.declare(channel)  # it exists, so this only compares its arguments
        found = f"{state.messages:,} waiting, {state.consumers} consuming"
        if state.consumers:
            yield Finding("ok", queue.name, found)
        elif queue == queues.requests:
            yield Finding("fail", queue.name, found, "Start `resay worker`.")
        else:
            fix = "Unless the provider is paused, start a worker whose settings have it."
            yield Finding("warn", queue.name, found, fix)
    if (state := await link.queue_state(queues.dead.name)) and state.messages:
        found = f"{state.messages:,} dead letters"
        yield Finding("warn", queues.dead.name, found, "See `resay dead list`.")


async def _redis(settings: Settings) -> list[Finding]:
    link = RedisConnection(settings)
    try:
        await link.check()
        if down := link.health.problems.get("down"):
            raise CacheDown(down)
        return [*await _redis_state(link), *await _redis_rights(link)]
    except (CacheDown, ConfigError) as error:
        return [Finding("fail", "Redis", str(error), "Check RESAY_REDIS_URL.")]
    finally:
        await link.close()


async def _redis_state(link: RedisConnection) -> list[Finding]:
    try:
        info: Json = await link.run(lambda redis: redis.info())
    except CacheDown:
        if "down" in link.health.problems:
            raise
        found = f"at {link.address}; it does not allow INFO, so its memory was not checked"
        return [Finding("ok", "Redis", found)]
    return list(_judge_redis(info, link.address))


async def _redis_rights(link: RedisConnection) -> list[Finding]:
    if refusal := await link.health.check_rights():
        return [_finding("fail", "Redis permissions", refusal)]
    with suppress(CacheCommandError):  # some hosted servers cannot say
        if missing := await missing_commands(link):
            found = f"the user may not run {', '.join(missing)}"
            fix = "Allow them, or rate limits, stats, tools or purges will not work."
            return [Finding("fail", "Redis permissions", found, fix)]
    return []


def _judge_redis(info: Json, address: str) -> Iterator[Finding]:
    found = f"version {info.get('valkey_version') or info.get('redis_version')} at {address}"
    if info.get("role") == "slave" and not info.get("cluster_enabled"):
        yield Finding(
            "fail", "Redis", f"{found} is a replica", "Point RESAY_REDIS_URL at its master."
        )
    else:
        yield Finding("ok", "Redis", found)
    used, limit = info.get("used_memory", 0), info.get("maxmemory", 0)
    policy = info.get("maxmemory_policy")
    found = f"{used / 1e6:,.0f} MB used of {f'{limit / 1e6:,.0f} MB' if limit else 'no limit'}"
    found += f", policy {policy}"
    if not limit:
        fix = "Set maxmemory, and maxmemory-policy allkeys-lru, or the cache can fill the machine."
        yield Finding("warn", "Redis memory", found, fix)
    elif policy == "noeviction":
        fix = "Set maxmemory-policy allkeys-lru: when this Redis is full it stores no answer."
        yield Finding("fail" if used > 0.95 * limit else "warn", "Redis memory", found, fix)
    else:
        yield Finding("ok", "Redis memory", found)


async def _provider(name: str, provider: Provider) -> Finding:
    subject, url = f"provider {name}", shown_url(provider.base_url)
    if problem := missing_key(name, provider, os.environ):
        return Finding("warn", subject, "has no API key here", f"{problem}, if you use it.")
    if not await _accepts_connections(provider.base_url):
        return Finding("fail", subject, f"{url} takes no connection", "Check its base URL.")
    if name == "anthropic" and url.endswith("/v1"):
        return Finding("fail", subject, f"{url} ends in /v1", "Leave that out: resay adds it.")
    if name == "openai" and not urlsplit(url).path:
        return Finding("warn", subject, f"{url} has no path", "Most servers need /v1 at the end.")
    has_key = bool(api_key(provider, os.environ))
    if provider.api_key_env and not has_key:
        fix = f"Set {provider.api_key_env}, unless the server needs no key."
        return Finding("warn", subject, f"{url} is called with no key", fix)
    return Finding("ok", subject, f"{url}, {'with a' if has_key else 'no'} key")


async def _accepts_connections(url: str) -> bool:
    from resay.provider.http import proxy_for

    parts = urlsplit(proxy_for(url) or url)
    try:
        async with asyncio.timeout(5):
            port = parts.port or (443 if parts.scheme == "https" else 80)
            _, writer = await asyncio.open_connection(parts.hostname, port)
    except OSError:
        return False
    writer.close()
    return True
