"""`resay up`: everything on this machine."""

import asyncio
import os
from pathlib import Path

import click
import msgspec

from resay.cli.serve import allow_many_connections
from resay.cli.servers.servers import Servers, require_free, run_servers
from resay.cli.shell import run, stop_on_signal, tune_collector
from resay.core.errors import ResayError
from resay.core.settings import Settings, load_settings, missing_key, require_servers
from resay.core.tasks import until_first
from resay.core.telemetry import logs, traces

_PORT = click.IntRange(1, 65535)
_REDIS_OPTIONS = ("appendonly yes", "maxmemory 2gb", "maxmemory-policy noeviction")


def _default_folder() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "resay"


@click.command()
@click.option(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=_default_folder,
    help="Where the queues and the cache are kept.  [default: ~/.local/share/resay]",
)
@click.option("--amqp-port", type=_PORT, default=5672, show_default=True)
@click.option("--redis-port", type=_PORT, default=6379, show_default=True)
def up(data_dir: Path, amqp_port: int, redis_port: int) -> None:
    """Run RabbitMQ, Redis, a worker and a gateway on loopback, until Ctrl-C.

    It needs no Docker and no root. Servers that are not on PATH are installed once.

    \b
    Example:
      OPENAI_API_KEY=... resay up
    """
    settings = load_settings()
    require_servers(settings, "`resay up`")
    require_free(amqp_port, "RabbitMQ", "--amqp-port")
    require_free(redis_port, "Redis", "--redis-port")
    require_free(settings.gateway_port, "the gateway", "RESAY_GATEWAY_PORT")
    require_free(settings.metrics_port, "metrics", "RESAY_METRICS_PORT")
    logs.configure("warning" if settings.log_level == "info" else settings.log_level)
    run(_up(settings, data_dir, amqp_port, redis_port))


async def _up(settings: Settings, folder: Path, amqp_port: int, redis_port: int) -> None:
    stop, serving = stop_on_signal(), asyncio.Event()

    async def start_and_serve() -> None:
        click.echo("Starting RabbitMQ and Redis...", err=True)
        async with run_servers(
            folder, amqp_port, redis_port, redis_options=_REDIS_OPTIONS
        ) as servers:
            serving.set()
            await until_first(_serve(settings, servers, folder, stop), _watch(servers))

    async def stop_while_starting() -> None:
        await stop.wait()
        if serving.is_set():  # then it drains
            await asyncio.Future()

    await until_first(start_and_serve(), stop_while_starting())


async def _serve(settings: Settings, servers: Servers, folder: Path, stop: asyncio.Event) -> None:
    from resay.gateway import Gateway
    from resay.worker import Worker

    urls = {"amqp_url": servers.rabbitmq.url, "redis_url": servers.redis.url}
    settings = msgspec.structs.replace(settings, **urls)
    tracer = traces.for_process("resay")
    gateway, worker = Gateway(settings, tracer), Worker(settings, tracer)
    tune_collector()
    allow_many_connections()
    gateway_done = asyncio.Event()

    async def serve_gateway() -> None:
        await gateway.run(stop)
        gateway_done.set()  # the worker stays until the gateway's last request has its answer
        await asyncio.Future()

    async def announce() -> None:
        while worker.not_ready() or not gateway.port:
            await asyncio.sleep(0.05)
        click.echo(_banner(settings, gateway.port, worker.metrics_port, folder))
        await asyncio.Future()

    await until_first(worker.run(gateway_done), serve_gateway(), announce())


async def _watch(servers: Servers) -> None:
    while True:
        for server in servers:
            if server.process and server.process.exit_code is not None:
                raise ResayError(f"{type(server).__name__} has ended. See {server.process.log}")
        await asyncio.sleep(1)


def _banner(settings: Settings, gateway_port: int, metrics_port: int, folder: Path) -> str:
    notes = [missing_key(name, each, os.environ) for name, each in settings.providers.items()]
    return "\n".join(
        [
            "resay is up. For SDKs and agents:",
            f"  export OPENAI_BASE_URL=http://127.0.0.1:{gateway_port}/v1",
            f"  export ANTHROPIC_BASE_URL=http://127.0.0.1:{gateway_port}",
            f"  export GOOGLE_GEMINI_BASE_URL=http://127.0.0.1:{gateway_port}",
            "For resay's client and commands:",
            f"  export RESAY_AMQP_URL={settings.amqp_url}",
            f"  export RESAY_REDIS_URL={settings.redis_url}",
            f"Metrics are at http://127.0.0.1:{metrics_port}/metrics, and data is in {folder}",
            *(f"Note: {note}." for note in notes if note),
            "Ctrl-C stops it.",
        ]
    )
