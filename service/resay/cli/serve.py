"""The commands that serve: `worker`, `gateway` and `scripted-provider`."""

import asyncio
import multiprocessing
import os
import resource
import signal
import sys
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from resay.cli.shell import complain, report, run, settings_here, stop_on_signal, tune_collector
from resay.core.errors import ResayError
from resay.core.settings import Settings, load_settings
from resay.core.tasks import until_first
from resay.core.telemetry import logs, traces

Serve = Callable[[asyncio.Event], Coroutine[Any, Any, None]]  # until the event is set

if TYPE_CHECKING:
    from resay.gateway import Gateway
    from resay.worker import Worker


def run_forked(servers: Sequence[Serve]) -> int:
    """Run each server in its own process, and give the exit code. If one ends, all drain."""
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=_child, args=(serve,)) for serve in servers]
    for child in children:
        child.start()
    run(_supervise(children))
    codes = [child.exitcode for child in children if child.exitcode != -signal.SIGTERM]
    failed = next(filter(None, codes), 0)
    if failed < 0:
        complain(f"Error: one of the processes was ended by {signal.Signals(-failed).name}")
    return 1 if failed < 0 else failed


async def _supervise(children: Sequence[BaseProcess]) -> None:
    await until_first(stop_on_signal().wait(), *map(_end_of, children))
    for child in children:
        child.terminate()
    for child in children:
        await _end_of(child)
        child.join()


async def _end_of(process: BaseProcess) -> None:
    ended, loop = asyncio.Event(), asyncio.get_running_loop()
    loop.add_reader(process.sentinel, ended.set)
    try:
        await ended.wait()
    finally:
        loop.remove_reader(process.sentinel)


def _child(serve: Serve) -> None:
    async def serve_while_parent_lives() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        asyncio.get_running_loop().add_reader(parent.sentinel, os._exit, 1)
        # Ctrl-C reaches it twice, from the terminal and from its parent.
        await serve(stop_on_signal(second_kills=False))

    try:
        run(serve_while_parent_lives())
    except ResayError as error:
        sys.exit(report(error))


def allow_many_connections() -> None:
    """Raise the limit on open files, often 1,024 or less, since each call in flight needs one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _serve(
    name: str, settings: Settings, *makers: Callable[[Settings, traces.Tracer], "Worker | Gateway"]
) -> None:
    """Run a worker or a gateway. If there are several makers, each gets its own process."""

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
