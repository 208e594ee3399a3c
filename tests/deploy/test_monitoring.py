"""Metrics, alerts and the dashboard, judged by promtool and by a real Prometheus."""

import asyncio
import json
import math
import re
from contextlib import suppress

import aiohttp
import pytest
import yaml

from resay.cli.servers import free_port
from resay.cli.servers.process import Process
from resay.testing import Http
from tests.deploy.compose import mounted_files
from tests.deploy.containers import chat, mapped
from tests.deploy.programs import ROOT, output_of, program
from tests.support.bodies import ask
from tests.support.lab import eventually

ALERTS = ROOT / "helm/resay/files/alerts.yml"
ALERT_TESTS = ROOT / "tests/deploy/alert-tests.yml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((ROOT / "helm/resay/files/dashboard.json").read_text())
# What Grafana fills in.
VARIABLES = {"$__rate_interval": "5m", "$__range": "1h"} | {
    f"${each['name']}": each["allValue"]
    for each in DASHBOARD["templating"]["list"]
    if "allValue" in each
}


class Prometheus:
    def __init__(self, http, port):
        self._http = http
        self._url = f"http://127.0.0.1:{port}"

    async def is_ready(self):
        with suppress(aiohttp.ClientError):
            async with self._http.get(f"{self._url}/-/ready") as response:
                return response.ok
        return False

    async def values(self, query):
        async with self._http.get(f"{self._url}/api/v1/query", params={"query": query}) as response:
            assert response.ok, await response.text()
            found = (await response.json())["data"]["result"]
        return [value for each in found if math.isfinite(value := float(each["value"][1]))]

    async def until(self, query):
        return await eventually(lambda: self.values(query), 60)


async def start_prometheus(lab, services, running):
    """With compose's own files. `running` stands in for its DNS: processes by name and port."""
    files = mounted_files(services["prometheus"])
    config = yaml.safe_load(files["/etc/prometheus/prometheus.yml"])
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    for job in config["scrape_configs"]:
        (lookup,) = job.pop("dns_sd_configs")
        (name,) = lookup["names"]
        assert name in services and lookup["type"] == "A"
        targets = [each.url.removeprefix("http://") for each in running[name, lookup["port"]]]
        job["static_configs"] = [{"targets": targets}]
    for path, text in (files | {"/etc/prometheus/prometheus.yml": yaml.safe_dump(config)}).items():
        (lab.folder / path.removeprefix("/etc/prometheus/")).write_text(text)
    port = free_port()
    command = [await program("prometheus"), f"--web.listen-address=127.0.0.1:{port}"]
    process = Process(command, lab.folder / "prometheus.log")
    lab.stack.push_async_callback(process.stop, 0)
    prometheus = Prometheus(lab.http, port)
    await process.wait_until("Prometheus", prometheus.is_ready)
    return prometheus


async def send_load(lab, client, gateway, batch):
    """Misses, twins and hits; a retry, an error, an answer that is not stored, a dead letter."""
    bodies = [ask(f"{batch} {number % 20}") for number in range(100)]
    results = client.map(bodies, cache={"sample": 0})
    assert all([result.status == "ok" async for result in results])
    replies = await asyncio.gather(*(chat(lab, gateway, body) for body in bodies[:20]))
    assert {outcome for _, outcome, _ in replies} == {"hit"}
    lab.provider.then(Http({}, 500), Http({}, 400, {"x-ratelimit-limit-requests": "60000"}))
    assert (await client.request(ask(f"{batch} fails"), check=False)).error
    await client.request(ask(), cache="off")
    await lab.publish(b"not a request")


@pytest.fixture
async def watched(lab, services):
    lab.configure("namespaces.default.budget_usd = 5")
    workers = await asyncio.gather(lab.spawn(), lab.spawn())
    gateway = await lab.spawn("gateway")
    running = {("worker", 9464): workers, ("gateway", 8080): [gateway]}
    prometheus = await start_prometheus(lab, services, running)
    await prometheus.until("sum(up) == 3")
    client = await lab.client()
    for batch in range(2):  # a rate needs a series to grow between two scrapes
        await send_load(lab, client, gateway, batch)
        await prometheus.until(f"sum(resay_dead_letters_total) == {batch + 1}")
        await prometheus.until(f"sum(resay_gateway_responses_total) == {20 * (batch + 1)}")
    return prometheus, workers, gateway


async def test_every_query_of_the_dashboard_has_data(watched):
    prometheus, _, _ = watched
    await prometheus.until(
        'count(sum by (instance) (resay_requests_total{job="resay-worker"}) > 0) == 2'
    )
    await prometheus.until('min(resay_queue_messages{queue=~".+dead"}) == 2')
    shown = {}
    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            shown[panel["title"]] = await prometheus.values(mapped(target["expr"], VARIABLES))
            assert shown[panel["title"]], target["expr"]
    assert (shown["Workers"], shown["Dead letters"], shown["Backlog"]) == ([2], [2], [0])
    assert 0.7 < shown["Hit share"][0] < 0.9
    assert shown["Dollars saved"] > shown["Dollars spent"] > [0]


async def test_alerts_read_series_that_exist_and_notice_the_last_worker_going(watched):
    prometheus, workers, _ = watched
    await prometheus.until('ALERTS{alertname="ResayDeadLetters"}')
    for selector in re.findall(r"resay_\w+\{.*?\}", " ".join(rule["expr"] for rule in RULES)):
        assert await prometheus.values(selector.replace('"5.."', '"2.."')), selector
    await prometheus.until('absent(ALERTS{alertname="ResayNoConsumer"})')
    for worker in workers:
        await worker.process.stop()
    await prometheus.until('ALERTS{alertname="ResayNoConsumer"}')


async def test_promtool_passes_the_metrics(lab, worker, client, gateway, promtool):
    await send_load(lab, client, gateway, 0)
    for service in (worker, gateway):
        async with lab.http.get(f"{service.url}/metrics") as response:
            text = await response.read()
        assert b"resay_requests_total{" in text
        await output_of(promtool, "check", "metrics", stdin=text)


async def test_promtool_passes_compose_s_config_and_the_rules(services, promtool, tmp_path):
    for path, text in mounted_files(services["prometheus"]).items():
        (tmp_path / path.removeprefix("/etc/prometheus/")).write_text(text)
    said = await output_of(promtool, "check", "config", tmp_path / "prometheus.yml")
    assert f"{len(RULES)} rules found" in said


async def test_promtool_passes_the_unit_tests_of_the_rules(promtool):
    await output_of(promtool, "test", "rules", ALERT_TESTS)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_each_alert_says_what_to_do_and_is_tested_and_documented(rule):
    assert rule["annotations"]["action"]
    assert f'ALERTS{{alertname="{rule["alert"]}"' in ALERT_TESTS.read_text()
    assert f"`{rule['alert']}`" in (ROOT / "docs/how-to/operating.md").read_text()
