"""docker-compose.yml: what compose makes of it, and its settings on real processes."""

import json
import os
import re
from pathlib import Path

import pytest
import yaml

from resay.cli.servers import find_programs, free_port
from resay.cli.servers.install import install
from resay.cli.servers.process import Process
from resay.core.settings import Settings
from tests.deploy.compose import mounted_files, read_services
from tests.deploy.containers import (
    Container,
    assert_miss_then_hit,
    chat,
    mapped,
    run_image,
    start,
)
from tests.deploy.programs import ROOT
from tests.support.bodies import ask
from tests.support.lab import eventually, run_program
from tests.support.s3 import S3


class Stack:
    """The services as processes. `ports` maps each one's port to the one that it has here."""

    def __init__(self, lab, image, servers, services):
        self.ports = {5672: servers.rabbitmq.port, 6379: servers.redis.port, 9100: free_port()}
        self._lab, self._image, self._services = lab, image, services

    async def up(self):
        command = self._services["scripted"]["command"]
        assert command[-4:] == ["--host", "0.0.0.0", "--port", "9100"]
        here = ["--host", "127.0.0.1", "--port", str(self.ports[9100])]
        run_image(self._lab, self._image, [*command[:-4], *here], {})
        await eventually(lambda: self.is_healthy("scripted", self.ports))
        self.worker = await self._start("worker", 9464)
        self.gateway = await self._start("gateway", self._services["gateway"]["ports"][0]["target"])
        return self

    async def _start(self, name, port):
        service = self._services[name]
        hosts = {"rabbitmq": 5672, "redis": 6379, "scripted": 9100}
        assert hosts.keys() <= self._services.keys()
        addresses = {f"{host}:{at}": f"127.0.0.1:{self.ports[at]}" for host, at in hosts.items()}
        container = Container(
            service["command"], service["environment"], mounted_files(service), port
        )
        started = await start(self._lab, self._image, container, addresses)
        self.ports[port] = int(started.url.rpartition(":")[2])
        return started

    async def is_healthy(self, name, ports):
        form, *words = self._services[name]["healthcheck"]["test"]
        (port,) = re.findall(r"\b\d{4,5}\b", " ".join(words))
        words = [mapped(word, {port: str(ports[int(port)])}) for word in words]
        path = f"{self._image.env['PATH']}{os.pathsep}{(await find_programs()).redis.parent}"
        shell = ["sh", "-c"] if form == "CMD-SHELL" else []
        return (await run_program(*shell, *words, env={"PATH": path})).code == 0


async def test_with_no_key_it_answers_and_its_health_checks_tell_up_from_down(
    lab, image, servers, services
):
    stack = await Stack(lab, image, servers, services).up()
    await assert_miss_then_hit(lab, stack.gateway, "scripted")
    assert await stack.gateway.metric("resay_dollars_saved_total", provider="scripted") > 0

    nothing_there = dict.fromkeys(stack.ports, free_port())
    for name in ("rabbitmq", "redis", "scripted", "worker", "gateway"):
        assert await stack.is_healthy(name, stack.ports), name
        assert not await stack.is_healthy(name, nothing_there), name


async def test_keys_reach_only_the_service_that_needs_them(lab, image, servers):
    services = await read_services(OPENAI_API_KEY="paid-key", RESAY_GATEWAY_KEY="door-key")
    assert [name for name in services if "paid-key" in json.dumps(services[name])] == ["worker"]
    assert [name for name in services if "door-key" in json.dumps(services[name])] == ["gateway"]

    stack = await Stack(lab, image, servers, services).up()
    assert (await chat(lab, stack.gateway, ask()))[0] == 401
    await assert_miss_then_hit(lab, stack.gateway, "gpt-4o-mini", "door-key")
    assert lab.provider.requests[0].headers["authorization"] == "Bearer paid-key"


async def test_the_bucket_profile_keeps_answers_under_the_manual_s_url(lab, image, servers):
    [url] = re.findall(
        r"^RESAY_BUCKET_URL=(.*)", (ROOT / "docs/how-to/deploying.md").read_text(), re.M
    )
    port, minio = free_port(), await install("minio", "minio-server") / "bin"
    here = url.replace("minio:9000", f"127.0.0.1:{port}")
    services = await read_services("--profile", "bucket", RESAY_BUCKET_URL=here)
    places = {"/data": str(lab.folder / "data"), ":9000": f"127.0.0.1:{port}"}
    command = [*services["minio"]["entrypoint"], mapped(*services["minio"]["command"], places)]
    env = {"PATH": f"{minio}:{os.defpath}", "HOME": str(lab.folder)}
    process = Process(command, lab.folder / "minio.log", services["minio"]["environment"] | env)
    lab.stack.push_async_callback(process.stop, 0)
    await process.wait_until("MinIO", S3(port).is_ready)

    stack = await Stack(lab, image, servers, services).up()
    assert await stack.is_healthy("minio", {9000: port})
    body = ask("for the bucket", model="scripted")
    assert (await chat(lab, stack.gateway, body))[1] == "miss"
    await lab.redis.flushall()
    assert (await chat(lab, stack.gateway, body))[1] == "hit"


async def test_the_extras_start_only_under_their_profiles(services):
    assert services.keys() - (await read_services()).keys() == {"prometheus", "grafana", "minio"}


def test_every_service_is_pinned_checked_and_published_on_loopback_only(services):
    for name, service in services.items():
        if "build" in service:
            assert Path(service["build"]["context"], service["build"]["dockerfile"]).is_file()
        else:
            assert re.search(r":(v?\d+\.\d+\.\d+|RELEASE\.\d{4})", service["image"]), name
        assert service["healthcheck"]["test"], name
        assert {port["host_ip"] for port in service.get("ports", [])} <= {"127.0.0.1"}, name


def test_workers_can_be_scaled(services):
    assert not services["worker"].keys() & {"ports", "container_name", "hostname"}


@pytest.mark.parametrize("name", ["worker", "gateway"])
def test_the_grace_period_covers_the_drain(services, name):
    minutes, seconds = re.fullmatch(r"(\d+)m(\d+)s", services[name]["stop_grace_period"]).groups()
    assert int(minutes) * 60 + int(seconds) > Settings().drain_s


def test_the_broker_takes_the_largest_result(services):
    (text,) = mounted_files(services["rabbitmq"]).values()
    assert int(re.search(r"^max_message_size = (\d+)", text, re.M)[1]) > Settings().max_result_bytes


async def test_redis_is_bounded_keeps_state_and_persists(lab, services):
    config = await lab.redis.config_get("maxmemory*", "appendonly")
    assert int(config["maxmemory"]) == 1 << 30
    assert (config["maxmemory-policy"], config["appendonly"]) == ("noeviction", "yes")
    assert [each["target"] for each in services["redis"]["volumes"]] == ["/data"]


def test_grafana_is_pointed_at_prometheus_and_at_the_dashboard(services):
    files = mounted_files(services["grafana"])
    sources, boards = (
        yaml.safe_load(files[f"/etc/grafana/provisioning/{kind}/resay.yml"])
        for kind in ("datasources", "dashboards")
    )
    port = services["prometheus"]["ports"][0]["target"]
    assert sources["datasources"][0]["url"] == f"http://prometheus:{port}"
    folder = boards["providers"][0]["options"]["path"]
    assert json.loads(files[f"{folder}/resay.json"])["uid"] == "resay"
