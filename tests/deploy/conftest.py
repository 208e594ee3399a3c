import pytest

from resay.cli.servers import run_servers
from tests.deploy.cluster import run_cluster
from tests.deploy.compose import mounted_files, read_services
from tests.deploy.image import build
from tests.deploy.programs import find_promtool, program


@pytest.fixture(scope="session")
async def services():
    return await read_services("--profile", "monitoring", "--profile", "bucket")


@pytest.fixture(scope="session")
async def servers(tmp_path_factory, services):
    """RabbitMQ and Redis with the options that the compose file gives them."""
    (rabbitmq,) = mounted_files(services["rabbitmq"]).values()
    redis = " ".join(services["redis"]["command"]).split(" --")[1:]
    async with run_servers(
        tmp_path_factory.mktemp("servers"),
        rabbitmq_options=rabbitmq.splitlines(),
        redis_options=redis,
    ) as running:
        yield running


@pytest.fixture(scope="session")
async def image(tmp_path_factory):
    return await build(tmp_path_factory.mktemp("image"))


@pytest.fixture(scope="module")
async def cluster(tmp_path_factory):
    await program("helm")  # here, so that a slow download is not on a test's clock
    async with run_cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture(scope="session")
async def promtool():
    return await find_promtool()
