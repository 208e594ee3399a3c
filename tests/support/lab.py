"""One test's own corner of the shared servers: a prefix, a provider, and its processes."""

import asyncio
import io
import json
import multiprocessing
import os
import secrets
import sys
import tempfile
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import aio_pika
import aiohttp
import redis.asyncio
from prometheus_client.parser import text_string_to_metric_families

import resay
from resay.backends import make_broker, make_store
from resay.backends.broker.queues import FLEX, Queues
from resay.cli.servers import Redis, find_programs, free_port
from resay.cli.servers.process import Process
from resay.core.clock import SYSTEM_CLOCK
from resay.core.settings import load_settings
from resay.gateway import Gateway
from resay.testing import ScriptedProvider
from resay.worker import Worker
from tests.support.bodies import route_of
from tests.support.preloaded import NO_AUTHORITIES, run_command

RESAY = [sys.executable, "-m", "resay"]
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.support.preload"])


async def eventually(check, timeout=30):
    """Wait until `check`, plain or async, gives something true, and give that."""
    deadline = time.monotonic() + timeout
    while True:
        value = check()
        if value := (await value if asyncio.iscoroutine(value) else value):
            return value
        assert time.monotonic() < deadline, f"still not so after {timeout} s"
        await asyncio.sleep(0.02)


class Ran(NamedTuple):
    code: int
    out: str
    err: str


async def run_program(*command, env=None, cwd=None, stdin=b"", timeout=120):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    child = await asyncio.create_subprocess_exec(*map(str, command), env=env, cwd=cwd, **pipes)
    try:
        out, err = await asyncio.wait_for(child.communicate(stdin), timeout)
    finally:
        if child.returncode is None:
            child.kill()
            await child.wait()
    return Ran(child.returncode, out.decode(), err.decode())


async def run_resay(*arguments, env, cwd, stdin=b"", timeout=120):
    """As `run_program`, but in a fork of a process that has resay loaded, which starts at once."""
    changed = {name for name, value in env.items() if value not in (os.getenv(name), os.devnull)}
    if arguments[0] == "run" or Path(env.get("SSL_CERT_FILE", "")).name.startswith("nobody"):
        changed.discard("SSL_CERT_FILE")  # `run` reads it late, and a fork trusts nobody either
    if any(name.startswith(("PYTHON", "SSL_", "LC_", "LANG", "TZ")) for name in changed):
        return await run_program(*RESAY, *arguments, env=env, cwd=cwd, stdin=stdin, timeout=timeout)
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("in", "out", "err")]
        for path, content in zip(streams, (stdin, b"", b""), strict=True):
            path.write_bytes(content)
        child = _FORKS.Process(target=run_command, args=([*map(str, arguments)], env, cwd, streams))
        await asyncio.to_thread(child.start)
        try:
            await eventually(lambda: child.exitcode is not None, timeout)
            return Ran(child.exitcode, *(path.read_bytes().decode() for path in streams[1:]))
        finally:
            child.kill()
            child.join()
            child.close()


async def start_redis(stack, folder, *options, program=None):
    port, program = free_port(), program or (await find_programs()).redis
    server = Redis(program, folder / f"redis-{port}", port, options)
    stack.push_async_callback(server.stop, 0)
    await server.start()
    return server


class Service:
    """A worker or a gateway. `process` is None for one that runs inside the test's process."""

    def __init__(self, http, port, process=None):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.process = process
        self._http = http

    async def status(self, path="/readyz"):
        with suppress(aiohttp.ClientError):
            async with self._http.get(self.url + path) as response:
                return response.status
        return None

    async def readiness(self):
        async with self._http.get(self.url + "/readyz") as response:
            return await response.text()

    async def post(self, body, headers=None, api="openai.chat"):
        """A request to a gateway. The reply's text is its `said`."""
        url = self.url + route_of(api, body)
        sent = {"content-type": "application/json", **(headers or {})}
        data = io.BytesIO(json.dumps(body).encode())
        async with self._http.post(url, data=data, headers=sent) as reply:
            reply.said = await reply.text()
        return reply

    async def ready(self):
        assert self.process is None or self.process.exit_code is None, self.logs()
        return await self.status() == 200

    async def samples(self):
        async with self._http.get(self.url + "/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return [sample for family in families for sample in family.samples]

    async def metric(self, name, **labels):
        """The sum of a metric's series that have these labels."""
        found = [each for each in await self.samples() if each.name == name]
        return sum(each.value for each in found if labels.items() <= each.labels.items())

    async def until(self, name, value, **labels):
        async def reached():
            return await self.metric(name, **labels) == value

        await eventually(reached)

    def logs(self):
        return self.process.log.read_text()


class Lab:
    def __init__(self, amqp_url, redis_url, folder, *, tidies_up=True):
        self._tidies_up = tidies_up
        self.prefix = f"t{secrets.token_hex(4)}"
        self.folder = folder
        self.provider = ScriptedProvider()
        self.stack = AsyncExitStack()
        self.env = {
            "RESAY_AMQP_URL": amqp_url,
            "RESAY_REDIS_URL": redis_url,
            "RESAY_PREFIX": self.prefix,
            "RESAY_CONFIG": str(folder / "resay.toml"),
        }
        self.configure()
        self._amqp_url = amqp_url
        self._providers, self._teams = set(), set()
        self._connection = self._channel = None
        self._opening = asyncio.Lock()

    async def __aenter__(self):
        await self.stack.enter_async_context(self.provider)
        self.env["RESAY_OPENAI_BASE_URL"] = self.provider.openai_url
        self.env["RESAY_ANTHROPIC_BASE_URL"] = self.provider.url
        self.env["RESAY_GEMINI_BASE_URL"] = self.provider.url
        self.http = await self.stack.enter_async_context(
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        )
        self.use_redis(self.env["RESAY_REDIS_URL"])
        self.stack.push_async_callback(self._delete_queues)
        return self

    async def __aexit__(self, *error):
        self.provider.release()
        async with asyncio.timeout(120):
            await self.stack.aclose()

    async def another_provider(self):
        return await self.stack.enter_async_context(ScriptedProvider())

    async def start_redis(self, *options, program=None):
        return await start_redis(self.stack, self.folder, *options, program=program)

    async def redis_client(self, server):
        return await self.stack.enter_async_context(redis.asyncio.from_url(server.url))

    def use_redis(self, url):
        self.env["RESAY_REDIS_URL"] = url
        self.redis = redis.asyncio.from_url(url)
        self.stack.push_async_callback(self.redis.aclose)

    def embed(self):
        """Use a cache file from now on. No server is at the URLs, so using one would fail."""
        nowhere = f"127.0.0.1:{free_port()}"
        self.cache_file = self.folder / "cache.db"
        self.env["RESAY_CACHE_FILE"] = str(self.cache_file)
        self.env |= {"RESAY_AMQP_URL": f"amqp://{nowhere}", "RESAY_REDIS_URL": f"redis://{nowhere}"}

    def configure(self, toml="", **settings):
        """Write resay.toml, and set RESAY_* variables, for what is started from now on."""
        (self.folder / "resay.toml").write_text(toml)
        self.env |= {f"RESAY_{name.upper()}": str(value) for name, value in settings.items()}

    def settings(self, **env):
        settings = load_settings(self.env | env)
        self._providers |= settings.providers.keys()
        self._teams |= settings.teams.keys()
        return settings

    def store(self, **env):
        store = make_store(self.settings(**env))
        self.stack.push_async_callback(store.close)
        return store

    def broker(self, **env):
        broker = make_broker(self.settings(**env), "test")
        self.stack.push_async_callback(broker.close)
        return broker

    async def worker(self, clock=SYSTEM_CLOCK, **env):
        """Start a worker in this process, which is quick."""
        port = free_port()
        settings = self.settings(RESAY_METRICS_PORT=str(port), **env)
        return await self._run(Worker(settings, environ=os.environ | env, clock=clock), port)

    async def gateway(self, **env):
        port = free_port()
        settings = self.settings(RESAY_GATEWAY_PORT=str(port), **env)
        return await self._run(Gateway(settings, environ=os.environ | env), port)

    async def _run(self, server, port):
        """Its `stop` drains it. After `kill`, what it had not yet acked is delivered again."""
        task = asyncio.create_task(server.run(stopping := asyncio.Event()))

        async def stop():
            stopping.set()
            await task

        async def kill():
            if task.cancel():
                with suppress(asyncio.CancelledError):
                    await task

        self.stack.push_async_callback(kill)
        service = Service(self.http, port)
        service.stop, service.kill = stop, kill
        await eventually(lambda: task.result() if task.done() else service.ready())
        return service

    async def spawn(self, command="worker", *flags, wait=True, program=RESAY, **env):
        """Start `resay worker` or `resay gateway` as a process of its own."""
        port = free_port()
        self.settings(**env)
        ports = dict.fromkeys(("RESAY_METRICS_PORT", "RESAY_GATEWAY_PORT"), str(port))
        log = self.folder / f"{command}-{port}.log"
        process = Process(
            [*program, command, *flags], log, os.environ | NO_AUTHORITIES | self.env | ports | env
        )
        self.stack.push_async_callback(process.stop, 0)
        service = Service(self.http, port, process)
        if wait:
            await eventually(service.ready, 60)
        return service

    async def spawn_provider(self):
        """Start the scripted provider as a process, and give its URL for OpenAI's API."""
        port = free_port()
        command = [*RESAY, "scripted-provider", "--port", str(port)]
        process = Process(command, self.folder / "provider.log", os.environ)
        self.stack.push_async_callback(process.stop, 0)
        await eventually(Service(self.http, port).status)
        return f"http://127.0.0.1:{port}/v1"

    async def client(self, **options):
        options = {"prefix": self.prefix, "timeout": 60, **options}
        if "RESAY_CACHE_FILE" not in self.env:
            connecting = resay.connect(self.env["RESAY_AMQP_URL"], **options)
            return await self.stack.enter_async_context(connecting)
        with mock.patch.dict(os.environ, self.env):
            return await self.stack.enter_async_context(resay.connect(**options))

    async def cli(self, *arguments, stdin=b"", **env):
        own = {} if arguments[0] in ("run", "up", "demo") else NO_AUTHORITIES  # they start others
        env = os.environ | own | self.env | env
        return await run_resay(*arguments, env=env, cwd=self.folder, stdin=stdin)

    async def doctor(self, **env):
        """Its exit code, and the words of each check that failed."""
        ran = await self.cli("doctor", "--json", **env)
        failed = [each for each in json.loads(ran.out) if each["level"] == "fail"]
        return ran.code, [f"{each['found']}. {each['fix']}" for each in failed]

    # What a publisher in another language would do, with plain aio-pika.

    async def channel(self):
        async with self._opening:
            connection = self._connection
            if connection is None or connection.is_closed or not connection.connected.is_set():
                self._connection = connection = await aio_pika.connect(self._amqp_url)
                self._channel = None
            if self._channel is None or self._channel.is_closed:
                self._channel = await connection.channel(on_return_raises=True)
            return self._channel

    async def declare(self, queue):
        arguments = {"x-queue-type": "quorum", "x-delivery-limit": -1}
        channel = await self.channel()
        return await channel.declare_queue(self.name(queue), durable=True, arguments=arguments)

    def name(self, queue):
        return f"{self.prefix}.{queue}"

    async def publish(self, message, queue="requests", **properties):
        body = message if isinstance(message, bytes) else json.dumps(message).encode()
        exchange = (await self.channel()).default_exchange
        await exchange.publish(aio_pika.Message(body, **properties), self.name(queue))

    async def take(self, queue="results"):
        """Remove the next message of a queue, waiting for one."""
        source = await (await self.channel()).get_queue(self.name(queue), ensure=False)
        message = await eventually(lambda: source.get(fail=False))
        await message.ack()
        return message

    async def result(self):
        return json.loads((await self.take()).body)

    async def state(self, queue):
        found = await (await self.channel()).declare_queue(self.name(queue), passive=True)
        return found.declaration_result

    async def depth(self, queue):
        return (await self.state(queue)).message_count

    async def until_consumers(self, queue, count):
        await self._until_state(queue, lambda state: state.consumer_count == count)

    async def until_depth(self, queue, count):
        await self._until_state(queue, lambda state: state.message_count == count)

    async def _until_state(self, queue, is_wanted):
        async def reached():
            with suppress(aio_pika.exceptions.ChannelNotFoundEntity):  # it may be made on demand
                return is_wanted(await self.state(queue))

        await eventually(reached)

    async def keys(self, kind):
        return [key async for key in self.redis.scan_iter(f"{self.prefix}:{kind}:*", count=1000)]

    def _slots_and_flex(self, queues):
        if "batch_poll_s" not in (self.folder / "resay.toml").read_text():
            return []
        slots = [queues.slot(name, number) for name in self._providers for number in range(1, 11)]
        return slots + [queues.dispatch(name, FLEX) for name in self._providers]

    async def _delete_queues(self):
        queues = Queues(self.prefix, self._teams)
        fixed = (*queues.consumed(self._providers), queues.results, queues.dead, queues.control)
        with suppress(aio_pika.AMQPException, OSError):  # the test may have stopped the broker
            channel = await self.channel()
            for queue in (*fixed, *self._slots_and_flex(queues)) if self._tidies_up else ():
                await channel.queue_delete(queue.name)
            await self._connection.close()
