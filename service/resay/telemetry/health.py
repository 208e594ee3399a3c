"""The routes that a worker and a gateway both serve, and how they listen."""

from collections.abc import Awaitable, Callable, Iterable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from resay.errors import ConfigError
from resay.telemetry.metrics import Metrics

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


def handlers(
    metrics: Metrics, not_ready: Callable[[], str | None], warnings: Callable[[], Iterable[str]]
) -> dict[str, Handler]:
    """By path. `not_ready` gives the reason why the process cannot do its work, if there is one.

    `warnings` gives what is wrong while it can still do some of it.
    """

    async def scrape(_request: web.BaseRequest) -> web.Response:
        headers = {"content-type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=generate_latest(metrics.registry), headers=headers)

    async def alive(_request: web.BaseRequest) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(_request: web.BaseRequest) -> web.Response:
        reason = not_ready()
        said = reason or "\n".join(f"ready, but {each}" for each in warnings()) or "ok"
        return web.Response(text=f"{said}\n", status=503 if reason else 200)

    return {"/metrics": scrape, "/healthz": alive, "/readyz": ready}


async def listen(runner: web.BaseRunner, host: str, port: int, setting: str) -> int:
    """Start listening, and give the port. `setting` is the one to name if that fails."""
    try:
        await web.TCPSite(runner, host, port, backlog=1024).start()
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {host} port {port} ({error.strerror}). Set {setting} to a free port"
        ) from None
    return int(runner.addresses[0][1])
