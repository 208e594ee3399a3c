"""What was left in format 1 in Redis, in the queues and on disk is taken up by this release."""

import json
import shutil
from pathlib import Path

from tests.support.bodies import ask, text_of, with_tool
from tests.support.lab import eventually

SAMPLES = Path(__file__).parents[1] / "data/format-1"
NAMESPACE = "sea: é"


def sample(name):
    return json.loads((SAMPLES / name).read_text())


async def put(lab, message, queue):
    await lab.declare(queue)
    await lab.publish(message["body"].encode(), queue, **message["properties"])


async def test_stats_go_on_from_the_stored_counts(lab, client):
    for name, fields in sample("stats.json").items():
        await lab.redis.hset(f"{lab.prefix}:{name}", mapping=fields)
    await client.request(ask(), namespace=NAMESPACE)

    async def counted():
        report = json.loads((await lab.cli("stats", "--json")).out)
        return report if report["models"][0]["requests"] == 4 + 1 else None

    report = await eventually(counted)
    row, [tool] = report["models"][0], report["tools"]
    assert row["namespace"] == NAMESPACE
    assert (row["hits"], row["errors"], row["tokens_spent"]) == (2, 1, 30 + 30)
    assert (tool["tool"], tool["hits"], tool["misses"]) == ("tide", 1, 1)


async def test_a_stored_digest_explains_a_miss(lab):
    for name, scores in sample("digests.json").items():
        packed = {bytes.fromhex(digest): score for digest, score in scores.items()}
        await lab.redis.zadd(f"{lab.prefix}:{name}", packed)
    body = json.dumps(with_tool("When is low tide?")).encode()
    hosted = {"RESAY_OPENAI_BASE_URL": ""}  # never called; it differs from the sample's for certain
    ran = await lab.cli("explain", "-", "-n", NAMESPACE, "--json", stdin=body, **hosted)
    changed = [change["part"] for change in json.loads(ran.out)["nearest"]["changes"]]
    assert changed == ["settings.base_url", "messages[0]"]


async def test_a_batch_job_resumes(lab, worker, provider):
    for name in ("batch.jsonl", "results.jsonl", "results.jsonl.resay-job"):
        shutil.copy(SAMPLES / name, lab.folder)
    assert (await lab.cli("batch", "batch.jsonl", "-o", "results.jsonl")).code == 0
    assert [asked.prompt for asked in provider.requests] == ["two"]
    lines = (lab.folder / "results.jsonl").read_text().splitlines()
    assert lines[:2] == (SAMPLES / "results.jsonl").read_text().splitlines()[:2]
    assert [json.loads(line)["response"]["status_code"] for line in lines] == [200] * 3


async def test_a_forwarded_request_is_answered_as_of_its_arrival(lab, client, provider):
    since = await client.request(ask("third"))  # so a refresh that came earlier takes it
    await put(lab, sample("forwarded.json"), "dispatch.openai")
    result = await lab.take()
    assert result.correlation_id == "mine"
    assert text_of(since) in result.body.decode()
    assert provider.calls == 1


async def test_dead_letters_are_listed_and_retried(lab, worker, provider):
    for letter in sample("dead-letters.json"):
        await put(lab, letter, "dead")
    rows = map(json.loads, (await lab.cli("dead", "list", "--json")).out.splitlines())
    assert [(row["kind"], row["reason"], row["id"]) for row in rows] == [
        ("request", "provider_error", "failed"),
        ("result", "no_reply_queue", "undelivered"),
    ]
    await lab.until_depth("dead", 2)
    assert (await lab.cli("dead", "retry", "--all")).code == 0
    results = [await lab.result(), await lab.result()]
    assert {each["id"]: each["status"] for each in results} == {"failed": "ok", "undelivered": "ok"}
    assert provider.calls == 1


async def test_a_recorded_purge_holds_against_the_calls_that_it_selects(lab, client):
    selections = (SAMPLES / "purges.jsonl").read_text().splitlines()
    # Dated ahead, so that every call counts as under way at the time.
    await lab.redis.zadd(f"{lab.prefix}:purges", dict.fromkeys(selections, "+inf"))
    assert (await client.request(ask(), namespace=NAMESPACE)).cache.reason == "purged"
    assert (await client.request(ask(model="retired"))).cache.reason == "purged"
    assert (await client.request(ask())).cache.reason is None
