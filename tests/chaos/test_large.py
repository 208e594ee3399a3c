"""With the default settings, large requests and answers fit the chart's limit of 1 GiB."""

import asyncio
import io
import json
import random
import threading
import time
from contextlib import contextmanager

import psutil
import pytest

from resay.testing import Http, default_script
from tests.support.bodies import ask, completion

pytestmark = pytest.mark.timeout(900)


@contextmanager
def under_1_gib(name, service):
    process, sizes, done = psutil.Process(service.process.pid), [0], threading.Event()

    def watch():
        while not done.is_set():
            sizes.append(process.memory_info().rss)
            time.sleep(0.002)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    print(f"\n{name}: peak of {max(sizes) / 1e6:,.0f} MB")
    assert max(sizes) < 1 << 30


def large(number, megabytes):
    return ask(f"{number} " + "tide " * 200_000 * megabytes)


@pytest.fixture
def provider(lab):
    async def unhurried(asked):
        lab.provider.requests.clear()
        await asyncio.sleep(4)
        return default_script(asked)

    lab.provider.script = unhurried
    return lab.provider


@pytest.mark.parametrize(("count", "megabytes"), [(40, 20), (10, 64)])
async def test_a_backlog_of_large_requests(lab, provider, count, megabytes):
    await lab.declare("requests")
    for number in range(count):
        await lab.publish({"id": str(number), "body": large(number, megabytes)})
    worker = await lab.spawn()
    with under_1_gib(f"a worker, {count} requests of {megabytes} MB", worker):
        await provider.wait_for_calls(count, timeout=600)
        results = [await lab.result() for _ in range(count)]
    assert {result["id"] for result in results if not result["error"]} == set(
        map(str, range(count))
    )
    assert provider.calls == count


async def test_24_requests_of_20_mb_at_the_gateway_at_once(lab, provider):
    await lab.spawn()
    gateway = await lab.spawn("gateway")

    async def post(number):
        body = json.dumps(large(number, 20)).encode()
        url, headers = gateway.url + "/v1/chat/completions", {"content-type": "application/json"}
        for _ in range(10):
            async with lab.http.post(url, data=io.BytesIO(body), headers=headers) as reply:
                if "Retry-After" not in reply.headers:
                    break
        return reply.status

    with under_1_gib("a gateway, 24 requests of 20 MB", gateway):
        assert await asyncio.gather(*map(post, range(24))) == [200] * 24


async def test_64_answers_of_16_mb_at_once(lab, redis, provider):
    await lab.redis.config_set("appendonly", "no")
    text = random.Random(1).randbytes(8_000_000).hex()
    reply = Http(json.dumps(completion({"content": text})).encode())
    provider.script = lambda _: reply
    worker, client = await lab.spawn(), await lab.client(timeout=600)

    async def outcome(number, mode):
        result = await client.request(ask(str(number)), cache=mode, check=False)
        return result.error.code if result.error else result.cache.outcome

    with under_1_gib("a worker, 64 answers of 16 MB", worker):
        assert await asyncio.gather(*(outcome(n, "use") for n in range(64))) == ["miss"] * 64
        assert await asyncio.gather(*(outcome(n, "only") for n in range(64))) == ["hit"] * 64
