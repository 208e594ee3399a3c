"""Answers outlive the store in a bucket, and machines share them there."""

import asyncio
import json
import secrets
import shutil
import time

import pytest

from resay.cli.servers import free_port
from resay.core.clock import SYSTEM_CLOCK, Clock
from resay.testing import Say
from tests.support.bodies import EMBEDDINGS, ask, ask_many, outcomes, tool_loop, with_tool
from tests.support.lab import eventually
from tests.support.project import counting
from tests.support.proxy import Proxy
from tests.support.s3 import PASSWORD


@pytest.fixture
def folder(lab):
    lab.configure(bucket_url=(lab.folder / "the bucket").as_uri(), bucket_timeout_s=30)
    lab.provider.script = counting()
    return lab.folder / "the bucket"


@pytest.fixture(params=["s3", "folder"])
def bucket(request, lab, s3, folder):
    if request.param == "s3":
        lab.configure(bucket_url=s3.url())


@pytest.fixture
def machine(lab):
    """Gives the client of one more machine, which has a cache file of its own."""

    def another(**settings):
        lab.embed()
        lab.configure(cache_file=lab.folder / f"{secrets.token_hex(4)}.db", **settings)
        return lab.client()

    return another


@pytest.fixture
async def link(lab, s3):
    """The way to the bucket, which a test can freeze."""
    proxy = await lab.stack.enter_async_context(Proxy(s3.port))
    lab.configure(bucket_url=s3.url(port=proxy.port), bucket_timeout_s=30)
    lab.provider.script = counting()
    return proxy


async def flush(lab):
    await lab.redis.delete(*await lab.keys("*"))


async def test_a_second_machine_s_run_pays_nothing(project, s3):
    program = 'print(say("a"), say("a"), say("b"))'
    first = await project.run(program, RESAY_BUCKET_URL=(url := s3.url()))
    shutil.rmtree(project.cache_file.parent)
    second = await project.run(program, RESAY_BUCKET_URL=url)
    assert first.out == second.out == "answer 0 answer 1 answer 2\n", second.err
    assert project.provider.calls == 3
    assert "3 hits" in second.err


async def test_every_kind_of_answer_is_shared(bucket, machine, provider):
    async def work(client):
        provider.then(Say(calls=[("get_tide", {"port": "Cork"})]))
        steps = await tool_loop(client.run(namespace="Sea: é/.."), with_tool())
        vectors = await client.request(ask(["a", "b"], EMBEDDINGS), api=EMBEDDINGS)
        return [each.text for each in steps], vectors.body["data"]

    one, other = await machine(), await machine()
    assert await work(one) == await work(other)
    assert provider.calls == 3
    await other.request(ask(["b", "c"], EMBEDDINGS), api=EMBEDDINGS)
    assert provider.requests[-1].body["input"] == ["c"]


async def test_the_first_write_wins_a_race_between_machines(bucket, machine, provider):
    clients = [await machine() for _ in range(4)]
    provider.hold()
    racing = asyncio.gather(*(each.request(ask()) for each in clients))
    await provider.wait_for_calls(4)
    provider.release()
    raced = await racing
    assert sorted(str(each.cache.reason) for each in raced) == ["None", *["already_stored"] * 3]
    again = [await each.request(ask()) for each in (*clients, await machine())]
    assert len({each.text for each in (*raced, *again)}) == 1
    assert set(outcomes(again)) == {"hit"}


async def test_a_refresh_and_a_max_age_replace_the_object(bucket, machine):
    await (await machine()).request(ask())
    assert (await (await machine()).request(ask(), cache="refresh")).text == "answer 1"
    assert (await (await machine()).request(ask(), cache="only")).text == "answer 1"
    assert (await (await machine()).request(ask(), cache={"max_age_s": 0})).text == "answer 2"
    assert (await (await machine()).request(ask())).text == "answer 2"


async def test_an_answer_keeps_its_lifetime(lab, bucket):
    worker, client = await lab.worker(), await lab.client()
    await client.request(ask(), cache={"ttl_s": 5000})
    await flush(lab)
    assert outcomes([await client.request(ask()) for _ in "12"]) == ["hit", "hit"]
    assert await worker.metric("resay_bucket_hits_total") == 1
    assert 4900 < await lab.redis.ttl((await lab.keys("answer"))[0]) <= 5000

    await worker.stop()
    await lab.worker(Clock(lambda: time.time() + 5001, SYSTEM_CLOCK.monotonic))
    for outcome in ("miss", "hit"):
        await flush(lab)
        result = await client.request(ask())
        assert (result.cache.outcome, result.text) == (outcome, "answer 1")


async def test_an_uncached_answer_stays_out(lab, folder, machine):
    await (await machine()).request(ask(), cache="off")
    assert not folder.exists()


@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "swap"])
async def test_a_damaged_object_is_a_miss_and_is_repaired(lab, folder, machine, damage):
    results = await ask_many(await machine(), 2)
    ours, other = (folder / "default/answer" / each.cache.key.replace(":", "-") for each in results)
    raw = ours.read_bytes()
    flipped = raw[:12] + bytes([raw[12] ^ 1]) + raw[13:]
    forms = {"flip": flipped, "cut": raw[:-5], "empty": b"", "swap": other.read_bytes()}
    ours.write_bytes(forms[damage])
    again = [await (await machine()).request(ask("0")) for _ in "12"]
    assert outcomes(again) == ["miss", "hit"]
    assert {each.text for each in again} == {"answer 2"}


async def test_an_object_of_a_later_format_is_left_alone(folder, machine):
    await (await machine()).request(ask())
    [path] = folder.glob("*/answer/*")
    path.write_bytes(later := b"resay\x02" + bytes(100))
    assert outcomes([await (await machine()).request(ask())]) == ["miss"]
    assert path.read_bytes() == later


async def test_the_bucket_answers_while_redis_is_away(lab, redis, folder):
    await lab.worker()
    await (client := await lab.client()).request(ask())
    await redis.stop(0)
    assert outcomes([await client.request(ask())]) == ["hit"]


async def test_a_frozen_bucket_holds_back_no_hit(lab, link, provider):
    worker, client, gateway = await lab.worker(), await lab.client(), await lab.gateway()
    await client.request(ask())
    link.freeze()
    misses = asyncio.ensure_future(ask_many(client, 300))  # more than a worker takes at once
    await worker.until("resay_bucket_problem", 1, cause="slow")
    assert outcomes([await client.request(ask())]) == ["hit"]
    assert (await gateway.post(ask())).headers["x-resay-cache"] == "hit"
    assert provider.calls == 1
    link.thaw()
    assert set(outcomes(await misses)) == {"miss"}
    await worker.until("resay_bucket_problem", 0)


async def test_an_answer_reaches_the_bucket_once_that_is_back(lab, link):
    worker, client = await lab.worker(RESAY_BUCKET_TIMEOUT_S="1"), await lab.client()
    link.freeze()
    assert outcomes([await client.request(ask()) for _ in "12"]) == ["degraded", "hit"]
    assert (await client.request(ask("b"), cache="only", check=False)).error.code == "cache_down"
    assert await worker.metric("resay_bucket_problem", cause="down") == 1
    assert await worker.metric("resay_held_answers") == 1
    link.thaw()
    await worker.until("resay_held_answers", 0)
    await flush(lab)
    assert (await client.request(ask())).text == "answer 0"


async def test_with_on_cache_down_wait_nothing_is_paid_for_again(lab, link, provider):
    worker = await lab.worker(RESAY_BUCKET_TIMEOUT_S="1", RESAY_ON_CACHE_DOWN="wait")
    await (client := await lab.client()).request(ask())
    await flush(lab)
    link.freeze()
    waiting = asyncio.ensure_future(client.request(ask()))
    await worker.until("resay_bucket_problem", 1, cause="down")
    link.thaw()
    assert outcomes([await waiting]) == ["hit"]
    assert provider.calls == 1


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"bucket": "nobody"}, "NoSuchBucket"),
        ({"password": PASSWORD + "!"}, "SignatureDoesNotMatch"),
        ({"port": free_port()}, "no connection"),
    ],
)
async def test_a_bucket_that_cannot_be_used_is_named(project, s3, fault, cause):
    ran = await project.run('print(say("a"))', RESAY_BUCKET_URL=(url := s3.url(**fault)))
    assert (ran.code, ran.out) == (0, "answer 0\n")
    assert f"({cause}). Some answers may not have been stored" in ran.err
    doctor = await project.resay("doctor", "--json", RESAY_BUCKET_URL=url)
    [finding] = [each for each in json.loads(doctor.out) if each["subject"] == "bucket"]
    assert finding["level"] == "fail"
    assert cause in finding["found"]
    assert PASSWORD not in ran.err + doctor.out


@pytest.mark.parametrize("url", ["team/resay", "s3://", "file://relative", "s3://a/b/../c"])
async def test_a_bad_url_names_the_setting(project, url):
    ran = await project.run("", RESAY_BUCKET_URL=url)
    assert ran.code == 2
    assert "RESAY_BUCKET_URL is not a valid URL" in ran.err


async def test_commands_see_what_only_the_bucket_has(lab, bucket, worker, client, project):
    lab.env["SSL_CERT_FILE"] = project.env["SSL_CERT_FILE"]  # the library needs some authority
    key = (await client.request(ask())).cache.key
    await flush(lab)
    assert (await lab.cli("explain", key)).code == 0
    assert (await lab.cli("explain", "-", stdin=json.dumps(ask()).encode())).code == 0
    assert await lab.doctor() == (0, [])
    assert (await lab.cli("export", "-o", "a.jsonl")).out.startswith("Exported 1 answer ")
    await client.request(ask())

    async def counted():
        report = json.loads((await lab.cli("stats", "--json")).out)
        return report if any(row["bucket_hits"] for row in report["models"]) else None

    assert (await eventually(counted))["bucket"]["answers"] == 1
    assert (await lab.cli("purge", "--key", key, "--yes")).code == 0
    assert (await client.request(ask(), cache="only", check=False)).error.code == "not_cached"
    assert (await lab.cli("import", "a.jsonl")).code == 0
    await flush(lab)
    assert (await client.request(ask())).text == "answer 0"
