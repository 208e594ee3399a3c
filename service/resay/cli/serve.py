"""The commands that run a server until they are told to stop."""

import asyncio
import gc
import resource
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import click
from msgspec.structs import replace

from resay.cli.forking import run_forked
from resay.cli.shell import run, settings_here, stop_on_signal
from resay.core.settings import Settings, load_settings
from resay.core.telemetry import logs, traces

if TYPE_CHECKING:
    from resay.gateway import Gateway
    from resay.worker import Worker


def tune_collector() -> None:
    """Requests make many short-lived objects and few cycles, so collect far less often."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)


def allow_many_connections() -> None:
    """Each call in flight is an open file, and the usual soft limit is 1,024 or less."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _serve(
    name: str, settings: Settings, *makers: Callable[[Settings, traces.Tracer], "Worker | Gateway"]
) -> None:
    """Each of several makers gets a process."""

    async def serve(number: int, stop: asyncio.Event | None = None) -> None:
        stop = stop or stop_on_signal()
        await makers[number](settings, traces.for_process(name)).run(stop)

    logs.configure(settings.log_level)
    tune_collector()
    allow_many_connections()
    if len(makers) > 1:
        sys.exit(run_forked([partial(serve, number) for number in range(len(makers))]))
    run(serve(0))


@click.command()
def worker() -> None:
    """Answer requests from RabbitMQ. Start more to scale.

    SIGTERM drains: it finishes the calls that have begun, and hands back the rest.

    \b
    Example:
      OPENAI_API_KEY=... RESAY_AMQP_URL=amqp://user:password@broker/ resay worker
    """
    from resay.worker import Worker

    _serve("resay-worker", load_settings(), Worker)


@click.command()
@click.option("--host", help="The address to listen on.  [default: RESAY_GATEWAY_HOST, 127.0.0.1]")
@click.option("--port", type=click.IntRange(0, 65535), help="[default: RESAY_GATEWAY_PORT, 8080]")
@click.option("--allow-anyone", is_flag=True, help="Listen beyond loopback even with no keys.")
@click.option(
    "--processes",
    type=click.IntRange(1, 64),
    default=1,
    show_default=True,
    help="How many processes share the port. Each can use one core.",
)
def gateway(host: str | None, port: int | None, allow_anyone: bool, processes: int) -> None:
    """Serve the providers' own HTTP routes from the cache and the queue.

    \b
    Example:
      resay gateway &
      OPENAI_BASE_URL=http://127.0.0.1:8080/v1 python agent.py
    """
    flags = {
        "gateway_host": host,
        "gateway_port": port,
        "gateway_allow_anyone": allow_anyone or None,
    }
    given = {name: value for name, value in flags.items() if value is not None}
    _serve_gateway(replace(settings_here(), **given), processes)


def _serve_gateway(settings: Settings, processes: int) -> None:
    from resay.core.telemetry.health import port_to_share
    from resay.gateway.process import Gateway, address_in
    from resay.gateway.processes import Siblings

    if processes == 1:
        return _serve("resay-gateway", settings, Gateway)
    shared = replace(settings, gateway_port=port_to_share(*address_in(settings)))
    makers = (partial(Gateway, siblings=each) for each in Siblings.make(processes))
    return _serve("resay-gateway", shared, *makers)


@click.command("scripted-provider")
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=9100, show_default=True)
def scripted_provider(host: str, port: int) -> None:
    """Serve scripted answers, to try resay with no provider key.

    \b
    Example:
      resay scripted-provider &
      RESAY_OPENAI_BASE_URL=http://127.0.0.1:9100/v1 resay up
    """
    from resay.testing import ScriptedProvider

    async def serve() -> None:
        stop = stop_on_signal()
        async with ScriptedProvider(host=host, port=port, remember=0) as provider:
            click.echo(f"A scripted provider, with no model behind it, is at {provider.url}")
            await stop.wait()

    run(serve())
