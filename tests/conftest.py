"""Real RabbitMQ and Redis, started once by the code that `resay up` uses."""

import os

import pytest
from hypothesis import HealthCheck, settings

from resay.local import run_servers
from tests.support.lab import Lab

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
    if _name.startswith(("RESAY_", "OPENAI_", "ANTHROPIC_", "OTEL_")):
        del os.environ[_name]
os.environ["RESAY_CONFIG"] = os.devnull

# What RabbitMQ 4.3 refuses.
STRICT = ["deprecated_features.permit.transient_nonexcl_queues = false"]


@pytest.fixture(scope="session")
async def servers(tmp_path_factory):
    async with run_servers(tmp_path_factory.mktemp("servers"), rabbitmq_options=STRICT) as running:
        yield running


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


@pytest.fixture
def provider(lab):
    return lab.provider


@pytest.fixture
async def worker(lab):
    return await lab.worker()


@pytest.fixture
async def client(lab, worker):
    return await lab.client()


@pytest.fixture
async def gateway(lab, worker):
    return await lab.gateway()
