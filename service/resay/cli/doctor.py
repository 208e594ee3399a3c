"""`resay doctor`: checks the servers, the providers and the settings."""

import asyncio
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from urllib.parse import urlsplit

import click

from resay.backends import make_session_store, make_store, open_broker
from resay.backends.broker.base import Broker, numbered
from resay.backends.broker.queues import Queues
from resay.backends.providers.sign_in import CloudSignIn, NotSignedIn, Outbound
from resay.backends.store.base import Store
from resay.cli import backlog
from resay.cli.shell import print_json, run, settings_here
from resay.core.errors import BrokerDown, CacheCommandError, CacheDown, ConfigError
from resay.core.network import Network
from resay.core.settings import Provider, Secrets, Settings, endpoints_of, missing_key, shown_url
from resay.core.telemetry.findings import Finding
from resay.core.text import dollars, duration, printable
from resay.engine.limits.views import BudgetView, EndpointView, read_budgets, read_endpoints
from resay.engine.workload import read_workload

_WAYS_OUT = {
    "key_refused": "Give it a key that works. What waits for it then goes on by itself.",
    "out_of_quota": "Add credit to its account. What waits for it then goes on by itself.",
    "failing": "Check its status. It is tried again every ten seconds while there are requests.",
}

_COLORS = {"ok": "green", "warn": "yellow", "fail": "red"}


async def examine(settings: Settings, environ: Mapping[str, str]) -> list[Finding]:
    findings = await _queues(settings)
    store, views = make_store(settings), []
    try:
        findings += await store.examine()
        if store.bucket:
            findings.append(await store.bucket.examine())
        with suppress(CacheDown):
            views = await read_endpoints(settings, store.limits)
            findings += await _work(settings, store)
            findings += await _budgets(settings, store)
    finally:
        await store.close()
    findings += await _sessions(settings)
    known = {(view.provider, view.endpoint): view for view in views}
    for name, provider in settings.providers.items():
        for endpoint in endpoints_of(provider):
            subject = f"provider {name}"
            if provider.endpoints:
                subject += f", endpoint {endpoint.name}"
            findings.append(await _endpoint(subject, name, endpoint.settings, environ))
            if view := known.get((name, endpoint.name)):
                findings += _as_workers_know_it(subject, view)
    return findings


async def _sessions(settings: Settings) -> list[Finding]:
    """If sessions have a Redis of their own, check it in the same way as the cache's."""
    if not settings.sessions_redis_url:
        return []
    store, setting = make_session_store(settings), ("RESAY_REDIS", "RESAY_SESSIONS_REDIS")
    try:
        return [
            Finding(
                each.level,
                f"{each.subject} for sessions",
                each.found.replace(*setting),
                each.fix and each.fix.replace(*setting),
            )
            for each in await store.examine()
        ]
    finally:
        await store.close()


async def _queues(settings: Settings) -> list[Finding]:
    if settings.cache_file:
        return [Finding("ok", "queue", "is inside each process, and needs no server")]
    async with open_broker(settings, "doctor") as broker:
        findings = await broker.examine(Queues(settings.prefix, settings.teams), settings.providers)
        if not any(each.level == "fail" for each in findings):
            with suppress(BrokerDown):
                findings += await _lanes(broker, settings)
    return findings


async def _lanes(broker: Broker, settings: Settings) -> list[Finding]:
    findings, queues = [], Queues(settings.prefix, settings.teams)
    for provider in settings.providers:
        for lane, state in (await numbered(broker, queues.lane, provider)).items():
            found = f"{state.messages:,} waiting for a model's limit, {state.consumers} consuming"
            if state.messages and not state.consumers:
                fix = "Unless the provider is paused, start a worker whose settings have it."
                findings.append(Finding("warn", lane.name, found, fix))
            elif state.messages:
                findings.append(Finding("ok", lane.name, found))
    return findings


async def _work(settings: Settings, store: Store) -> list[Finding]:
    routes, states = await backlog.routes_of(settings, store), {}
    if not settings.cache_file:
        with suppress(BrokerDown, ConfigError):  # `_queues` has reported that already
            async with open_broker(settings, "doctor") as broker:
                states = await backlog.states_of(settings, broker, routes)
    report, findings = await read_workload(store.boards, backlog.queued_by_team(routes, states)), []
    for load in report.loads:
        found = f"{load.queued:,} queued, {load.waiting:,} waiting and {load.calling:,} calling"
        found += f", the oldest for {duration(load.oldest_s)}" if load.oldest_s else ""
        findings.append(Finding("ok", f"misses of {load.namespace} for {load.provider}", found))
    for name, seconds in report.silent_s.items():
        if seconds >= backlog.SILENT_S:
            fix = "Unless its answers take that long, check its status."
            found = f"has sent nothing for {duration(seconds)}"
            findings.append(Finding("warn", f"calls to {name}", found, fix))
    return findings


async def _budgets(settings: Settings, store: Store) -> list[Finding]:
    try:
        return list(map(_budget, await read_budgets(settings, store.limits)))
    except CacheCommandError as error:
        return [Finding.of("fail", "budgets", str(error))]


def _budget(view: BudgetView) -> Finding:
    subject, left = f"budget of {view.namespace}", f"{dollars(view.left_usd)} is left"
    found = f"{left} of {dollars(view.budget_usd)} until {view.ends_at:%Y-%m-%d %H:%M} UTC"
    if view.left_usd:
        return Finding("ok", subject, found)
    return Finding("warn", subject, found, "Its misses fail until then, unless you raise it.")


def _as_workers_know_it(subject: str, view: EndpointView) -> Iterator[Finding]:
    if view.problem:
        found = f"is left out ({view.problem})" + (f". {view.detail}" if view.detail else "")
        yield Finding("fail", subject, found, _WAYS_OUT[view.problem])
    elif view.detail:
        yield Finding("warn", subject, view.detail, "Check its key and its credit.")
    for model, problem in () if view.problem else view.models_left_out.items():
        yield Finding("fail", subject, f"is left out for {model} ({problem})", _WAYS_OUT[problem])
    for limit in view.limits:
        yield Finding("ok", subject, f"allows {limit}")
    for model, seconds in view.paused_models.items():
        yield Finding("ok", subject, f"is not called for {model} for {seconds:g} s more")


async def _endpoint(
    subject: str, name: str, provider: Provider, environ: Mapping[str, str]
) -> Finding:
    url = shown_url(provider.base_url)
    try:
        has_key = bool(Secrets.of(name, provider, environ).api_key)
    except ConfigError as error:
        return Finding("fail", subject, "lacks a secret here", f"{error}.")
    if problem := missing_key(name, provider, environ):
        return Finding("warn", subject, "has no API key here", f"{problem}, if you use it.")
    if not await _accepts_connections(provider.base_url):
        return Finding("fail", subject, f"{url} takes no connection", "Check its base URL.")
    if name == "anthropic" and url.endswith("/v1"):
        return Finding("fail", subject, f"{url} ends in /v1", "Leave that out: resay adds it.")
    if name == "openai" and not urlsplit(url).path:
        return Finding("warn", subject, f"{url} has no path", "Most servers need /v1 at the end.")
    if provider.auth:
        try:
            await CloudSignIn(provider.auth).sign(Outbound("GET", provider.base_url, {}, b""))
        except NotSignedIn as way:
            return Finding("fail", subject, "has no credentials here", f"To sign in, {way}.")
        return Finding("ok", subject, f"{url}, signed in with {provider.auth}")
    if provider.api_key_env and not has_key:
        fix = f"Set {provider.api_key_env}, unless the server needs no key."
        return Finding("warn", subject, f"{url} is called with no key", fix)
    return Finding("ok", subject, f"{url}, {'with a' if has_key else 'no'} key")


async def _accepts_connections(url: str) -> bool:
    parts = urlsplit(Network().proxy_for(url) or url)
    try:
        async with asyncio.timeout(5):
            port = parts.port or (443 if parts.scheme == "https" else 80)
            _, writer = await asyncio.open_connection(parts.hostname, port)
    except OSError:
        return False
    writer.close()
    return True


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def doctor(as_json: bool) -> None:
    """Check the broker, the queues, Redis and the providers.

    Run it with the workers' settings. It moves no request and calls no model. The exit code is 1
    if a check fails.

    \b
    Example:
      resay doctor
    """
    findings = run(examine(settings_here(), os.environ))
    if as_json:
        print_json(findings)
    else:
        for each in findings:
            level = click.style(f"{each.level:<5}", fg=_COLORS[each.level])
            click.echo(f"{level}{printable(each.subject)}: {printable(each.found)}")
            if each.fix:
                click.echo(f"     {printable(each.fix)}")
    sys.exit(any(each.level == "fail" for each in findings))
