"""The routes that a worker and a gateway both serve, and how they listen."""

import socket
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from resay.core.errors import ConfigError
from resay.core.telemetry.metrics import Metrics

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


def handlers(
    metrics: Metrics,
    not_ready: Callable[[], str | None],
    warnings: Callable[[], Iterable[str]],
    of_all: Callable[[], Awaitable[bytes]] | None = None,
) -> dict[str, Handler]:
    """Make the handlers of the metrics and health routes, by path.

    `not_ready` gives the reason why the process cannot do its work, if there is one.
    `warnings` gives what is wrong while it can still do some of it. `of_all` gives the metrics, if
    several processes share the port.
    """

    async def scrape(_request: web.BaseRequest) -> web.Response:
        headers = {"content-type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(
            body=await of_all() if of_all else metrics.exposition(), headers=headers
        )

    async def alive(_request: web.BaseRequest) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(_request: web.BaseRequest) -> web.Response:
        reason = not_ready()
        said = reason or "\n".join(f"ready, but {each}" for each in warnings()) or "ok"
        return web.Response(text=f"{said}\n", status=503 if reason else 200)

    return {"/metrics": scrape, "/healthz": alive, "/readyz": ready}


async def listen(
    runner: web.BaseRunner, host: str, port: int, setting: str, *, shared: bool = False
) -> int:
    """Start listening, and give the port. `setting` is the one to name if that fails."""
    with _port_errors(host, port, setting):
        await web.TCPSite(runner, host, port, backlog=1024, reuse_port=shared).start()
    return int(runner.addresses[0][1])


def port_to_share(host: str, port: int, setting: str) -> int:
    """Check that a port is free. Processes that share one would also share it with a stranger."""
    with _port_errors(host, port, setting):
        family = socket.getaddrinfo(host or None, port, flags=socket.AI_PASSIVE)[0][0]
        with socket.create_server((host, port), family=family) as alone:
            return int(alone.getsockname()[1])


@contextmanager
def _port_errors(host: str, port: int, setting: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {host} port {port} ({error.strerror}). Set {setting} to a free port"
        ) from None
