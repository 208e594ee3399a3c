"""The commands that run a server until they are told to stop."""

import gc
import resource
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import click
import msgspec

from resay.cli.shell import run, stop_on_signal
from resay.settings import Settings, load_settings
from resay.telemetry import logs, traces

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
    name: str, settings: Settings, make: Callable[[Settings, traces.Tracer], "Worker | Gateway"]
) -> None:
    async def serve() -> None:
        stop = stop_on_signal()
        await make(settings, traces.for_process(name)).run(stop)

    logs.configure(settings.log_level)
    tune_collector()
    allow_many_connections()
    run(serve())


@click.command()
def worker() -> None:
    """Answer requests from RabbitMQ. Start more to scale.

    SIGTERM drains: it finishes the calls that have begun, and hands back the rest.

    \b
    Example:
      OPENAI_API_KEY=... RESAY_AMQP_URL=amqp://user:password@broker/ resay worker
    """
    from resay.worker import Worker  # here, because its prices take half a second to import

    _serve("resay-worker", load_settings(), Worker)


@click.command()
@click.option("--host", help="The address to listen on.  [default: RESAY_GATEWAY_HOST, 127.0.0.1]")
@click.option("--port", type=click.IntRange(0, 65535), help="[default: RESAY_GATEWAY_PORT, 8080]")
@click.option("--allow-anyone", is_flag=True, help="Listen beyond loopback even with no keys.")
def gateway(host: str | None, port: int | None, allow_anyone: bool) -> None:
    """Serve OpenAI's and Anthropic's HTTP routes from the cache and the queue.

    \b
    Example:
      resay gateway &
      OPENAI_BASE_URL=http://127.0.0.1:8080/v1 python agent.py
    """
    from resay.gateway import Gateway

    flags = {
        "gateway_host": host,
        "gateway_port": port,
        "gateway_allow_anyone": allow_anyone or None,
    }
    given = {name: value for name, value in flags.items() if value is not None}
    _serve("resay-gateway", msgspec.structs.replace(load_settings(), **given), Gateway)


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
