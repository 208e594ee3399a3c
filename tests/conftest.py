"""Real RabbitMQ and Redis, started once by the code that `resay up` uses."""

import gc
import os
import re
import shutil
import signal
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from redis.asyncio import from_url

from resay.cli.servers import RabbitMQ, Servers, find_programs, free_port
from resay.core.loop_thread import LoopThread
from resay.protocol.apis import APIS
from resay.testing import ScriptedProvider
from tests.support.bodies import ask, route_of
from tests.support.internet import Internet
from tests.support.lab import Lab, eventually, start_redis
from tests.support.project import Project, counting
from tests.support.s3 import run_s3

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# No test may pick up a real key, collector or setting.
for _name in list(os.environ):
    if re.match("(RESAY|OPENAI|ANTHROPIC|GEMINI|GOOGLE|OTEL|AWS|AZURE|IDENTITY|MSI)_", _name):
        del os.environ[_name]
os.environ["RESAY_CONFIG"] = os.devnull
# A bucket's URL that lacks them must lead to no cloud, and to no lookup of credentials.
os.environ |= dict.fromkeys(("AWS_ENDPOINT", "AWS_METADATA_ENDPOINT"), "http://127.0.0.1:1")
# Nor may a cloud's library ask a metadata service, or read the credentials of whoever runs this.
os.environ |= dict.fromkeys(("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"), "true")
os.environ |= dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP"), "127.0.0.1:1")
os.environ |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
os.environ["CLOUDSDK_CONFIG"] = os.devnull
os.environ["AZURE_POD_IDENTITY_AUTHORITY_HOST"] = "http://127.0.0.1:1"
os.environ["AZURE_TOKEN_CREDENTIALS"] = "ManagedIdentityCredential"

# A shell's background job ignores SIGINT, and so would the programs to which tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# What RabbitMQ 4.3 refuses.
STRICT = ["deprecated_features.permit.transient_nonexcl_queues = false"]
SHM = "/dev/shm"

_SHARED_BROKER = pytest.StashKey[int]()


@asynccontextmanager
async def run_broker(port):
    # Each test makes and deletes nine queues, which costs a fifth less with no disk.
    in_memory = os.path.isdir(SHM) and shutil.disk_usage(SHM).free > 4 << 30
    with tempfile.TemporaryDirectory(dir=SHM if in_memory else None) as folder:
        broker = RabbitMQ(await find_programs(), Path(folder), port, STRICT)
        try:
            await broker.start()
            yield broker
        finally:
            await broker.stop(0)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """The processes of a parallel run share one broker, since each test has its own queues."""
    stash = node.config.stash
    if _SHARED_BROKER not in stash:
        stash[_SHARED_BROKER] = port = free_port()
        thread = LoopThread(partial(run_broker, port), RuntimeError, holds_work=True)
        node.config.add_cleanup(thread.close_and_wait)
        thread.submit(thread.resource).result()
    node.workerinput["broker_port"] = stash[_SHARED_BROKER]


@pytest.fixture(scope="session")
async def servers(request, tmp_path_factory):
    """Redis is not shared, because tests read its counters and change its settings."""
    folder = tmp_path_factory.mktemp("servers")
    async with AsyncExitStack() as stack:
        if port := getattr(request.config, "workerinput", {}).get("broker_port"):
            broker = RabbitMQ(await find_programs(), folder / "unused", port)
        else:
            broker = await stack.enter_async_context(run_broker(free_port()))
        yield Servers(broker, await start_redis(stack, folder))


@pytest.fixture
async def lab(servers, tmp_path):
    async with Lab(servers.rabbitmq.url, servers.redis.url, tmp_path) as lab:
        # SDKs block this loop while they load, and a connection to Redis may be opening then.
        lab.configure(redis_timeout_s=30)
        yield lab


@pytest.fixture
async def redis(lab):
    """A Redis of the lab's own, which the test may break."""
    server = await lab.start_redis("appendonly yes")
    lab.use_redis(server.url)
    lab.configure(redis_timeout_s=1)
    return server


@pytest.fixture(scope="session")
async def cluster_url(tmp_path_factory):
    async with AsyncExitStack() as stack:
        folder, nodes, first = tmp_path_factory.mktemp("cluster"), [], None
        for slots in ((0, 5000), (5001, 11000), (11001, 16383)):
            bus = free_port()
            server = await start_redis(stack, folder, "cluster-enabled yes", f"cluster-port {bus}")
            node = await stack.enter_async_context(from_url(server.url))
            first = first or ("127.0.0.1", server.port, bus)
            await node.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            await node.execute_command("CLUSTER", "MEET", *first)
            nodes.append(node)

        async def formed():
            states = [await node.execute_command("CLUSTER INFO") for node in nodes]
            return all(state["cluster_state"] == "ok" for state in states)

        await eventually(formed)
        yield f"redis+cluster://127.0.0.1:{first[1]}"


@pytest.fixture(scope="session")
async def s3(tmp_path_factory):
    async with run_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def on_cluster(lab, cluster_url):
    lab.configure(redis_url=cluster_url)


@pytest.fixture(params=["servers", "embedded"])
async def anywhere(request, lab):
    """Starts the service with some settings, in each way, and gives its gateway and a client."""

    async def start(toml="", **settings):
        lab.configure(toml, **settings)
        if request.param == "servers":
            await lab.worker()
        else:
            lab.embed()
        return await lab.gateway(), await lab.client()

    return start


@pytest.fixture
def provider(lab):
    return lab.provider


@pytest.fixture
async def project(tmp_path):
    async with ScriptedProvider(counting()) as provider:
        project = Project(tmp_path, provider)
        project.provider = provider
        yield project


@pytest.fixture
async def internet(project, tmp_path_factory):
    """The project has no base URLs, and reaches every host through a proxy of the tests' own."""
    async with Internet(project.provider, tmp_path_factory.mktemp("internet")) as internet:
        for name in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"):
            del project.env[name]
        project.env |= internet.env
        yield internet


@pytest.fixture
def events_of(lab, provider):
    """The events with which the provider would stream an answer."""

    async def ask_directly(api, say):
        provider.then(say)
        async with lab.http.post(provider.url + route_of(api), json=ask(api=api)) as reply:
            events = APIS[api].replay({}, await reply.json())
        provider.calls = 0
        return events

    return ask_directly


@pytest.fixture
async def worker(lab):
    return await lab.worker()


@pytest.fixture
async def client(lab, worker):
    return await lab.client()


@pytest.fixture
async def gateway(lab, worker):
    return await lab.gateway()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """Collect garbage, so that a socket that is left open fails its own test and no later one."""
    yield
    if "lab" in item.fixturenames:
        gc.collect()
        gc.freeze()  # what the test has imported or cached


@pytest.hookimpl(trylast=True)
def pytest_collection_finish():
    gc.freeze()  # what has been imported, which makes each collection quick
