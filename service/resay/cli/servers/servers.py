"""Starts and stops RabbitMQ and Redis on loopback."""

import asyncio
import fcntl
import functools
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from resay.cli.servers.install import Programs, find_programs
from resay.cli.servers.process import Process, free_port, is_free
from resay.core.errors import ConfigError

MAX_MESSAGE_BYTES = 256 << 20  # above max_result_bytes

_ERLANG_OPTIONS = (
    "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
    " +sbwt none +sbwtdcpu none +sbwtdio none"  # no busy waiting on a shared machine
)


async def _answers(port: int, question: bytes) -> bool:
    """Whether a server replies. Redis does not count while it is still loading its data."""
    with suppress(OSError):
        async with asyncio.timeout(2):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            try:
                writer.write(question)
                reply = await reader.read(64)
            finally:
                writer.close()
            return bool(reply) and not reply.startswith(b"-LOADING")
    return False


class Redis:
    """A Redis server on loopback."""

    def __init__(
        self, program: Path, folder: Path, port: int | None = None, options: Sequence[str] = ()
    ) -> None:
        self.port = port or free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.process: Process | None = None
        self._folder = folder
        self._command = [str(program), str(folder / "redis.conf")]
        folder.mkdir(parents=True, exist_ok=True)
        lines = [f"port {self.port}", "bind 127.0.0.1", 'save ""', *options]
        (folder / "redis.conf").write_text("\n".join(lines) + "\n")

    async def start(self) -> None:
        self.process = Process(self._command, self._folder / "redis.log")
        await self.process.wait_until("Redis", functools.partial(_answers, self.port, b"PING\r\n"))

    async def stop(self, grace_s: float = 20) -> None:
        if self.process:
            await self.process.stop(grace_s)


class RabbitMQ:
    """A RabbitMQ node on loopback.

    The nodes of one cluster each have their own `name`, and share the first one's `epmd_port`.
    """

    def __init__(
        self,
        programs: Programs,
        folder: Path,
        port: int | None = None,
        options: Sequence[str] = (),
        *,
        name: str = "resay",  # the data's folder is named after it
        epmd_port: int | None = None,
    ) -> None:
        self.port = port or free_port()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}/"
        self.node = f"{name}@localhost"
        self.epmd_port = epmd_port or free_port()
        self.process: Process | None = None
        self._programs = programs
        self._folder = folder
        self._owns_epmd = epmd_port is None
        self._epmd: Process | None = None
        folder.mkdir(parents=True, exist_ok=True)
        lines = [f"listeners.tcp.1 = 127.0.0.1:{self.port}", *options]
        if not any(line.startswith("max_message_size") for line in options):
            lines.append(f"max_message_size = {MAX_MESSAGE_BYTES}")
        (folder / "rabbitmq.conf").write_text("\n".join(lines) + "\n")
        (folder / "enabled_plugins").write_text("[].\n")

    def environment(self) -> dict[str, str]:
        """The server's environment, which rabbitmqctl also needs to find this node."""
        folder = self._folder
        return {
            "PATH": f"{self._programs.epmd.parent}{os.pathsep}{os.defpath}",
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_PORT": str(self.epmd_port),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODENAME": self.node,
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(folder / "advanced.config"),
            "RABBITMQ_CONF_ENV_FILE": str(folder / "none"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder / "log"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": _ERLANG_OPTIONS,
        }

    async def start(self) -> None:
        if self._owns_epmd and self._epmd is None:
            # As a child of ours. Erlang would start it as a daemon, and leave it running.
            options = ["-port", str(self.epmd_port), "-address", "127.0.0.1"]
            self._epmd = Process([self._programs.epmd, *options], self._folder / "epmd.log")
            await self._epmd.wait_until(
                "epmd", functools.partial(_answers, self.epmd_port, b"\0\1n")
            )
        log = self._folder / "rabbitmq.log"
        self.process = Process([self._programs.rabbitmq], log, self.environment())
        hello = b"AMQP\0\0\x09\x01"
        await self.process.wait_until("RabbitMQ", functools.partial(_answers, self.port, hello))

    async def stop(self, grace_s: float = 20) -> None:
        try:
            if self.process:
                await self.process.stop(grace_s)
        finally:
            epmd, self._epmd = self._epmd, None
            if epmd:
                await epmd.stop(0)


class Servers(NamedTuple):
    """A RabbitMQ and a Redis that are running."""

    rabbitmq: RabbitMQ
    redis: Redis


def require_free(port: int | None, user: str, way_out: str) -> None:
    if port and not is_free(port):
        raise ConfigError(f"Port {port}, for {user}, is taken. Stop what has it, or use {way_out}")


@asynccontextmanager
async def run_servers(
    folder: Path,
    amqp_port: int | None = None,
    redis_port: int | None = None,
    *,
    rabbitmq_options: Sequence[str] = (),
    redis_options: Sequence[str] = (),
) -> AsyncIterator[Servers]:
    """Run both with their data in `folder`, on free ports unless ports are given."""
    folder = folder.resolve()
    async with AsyncExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            fcntl.flock(
                stack.enter_context((folder / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB
            )
        except BlockingIOError:
            raise ConfigError(f"Another resay is running servers in {folder}") from None
        except OSError as error:
            raise ConfigError(f"Cannot keep data in {folder}: {error.strerror}") from None
        programs = await find_programs()
        servers = Servers(
            RabbitMQ(programs, folder / "rabbitmq", amqp_port, rabbitmq_options),
            Redis(programs.redis, folder / "redis", redis_port, redis_options),
        )
        for server in (servers.redis, servers.rabbitmq):
            stack.push_async_callback(server.stop)
            await server.start()
        yield servers
