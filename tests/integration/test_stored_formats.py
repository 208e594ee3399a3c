"""What was left in format 1 in Redis, in the queues and on disk is taken up by this release."""

import json
import os
import shutil
import time
from pathlib import Path
from unittest import mock

import msgspec
import pytest
from prometheus_client import CollectorRegistry

import resay
from resay.adapters.langgraph import Checkpointer
from resay.backends.store import packing
from resay.engine.channel.parking import ParkedRequest, message_of
from resay.engine.collected import Member
from resay.engine.limits import ledger
from tests.support.bodies import EMBEDDINGS, RESPONSES, ask, text_of, with_tool
from tests.support.lab import eventually
from tests.support.stream_helpers import read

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


async def test_answers_keep_their_end_users_and_their_providers_habits(lab):
    """The answer for ann is at the shared address, where release 0.1 put every answer."""
    lab.configure(openai_base_url="")  # as in the sample; mode `only` never calls it
    assert (await lab.cli("import", SAMPLES / "export-end-users.jsonl")).code == 0
    await lab.worker()
    run = (await lab.client()).run(cache={"mode": "only", "sample": 0})
    bodies = (ask(api=RESPONSES, safety_identifier=name) for name in ("ann", "bob", "cy"))
    ann, bob, cy = [await run.request(body, api=RESPONSES, check=False) for body in bodies]
    assert [text_of(ann), text_of(bob)] == ["for ann", "for bob"]
    assert "other_end_user" in cy.error.message
    last = (await read(run.stream(ask())))[0][-1]
    assert last["choices"] and last["usage"]


SAILOR = """
print(say("High tide?\\nTuesday"), say("High tide?\\nTuesday"))
print(say("As JSON", response_format={"type": "json_object"}))
"""
TOLD = "You said: High tide?\nTuesday You said: High tide?\nTuesday\nYou said: As JSON\n"
SAMPLE_URL = "http://127.0.0.1:9177/v1"  # in the samples' keys; mode `only` never calls it


async def test_a_cache_file_has_its_answers_its_journal_and_its_counts(project):
    project.cache_file.parent.mkdir()
    shutil.copy(SAMPLES / "cache.db", project.cache_file)
    shown = await project.shown()
    assert (shown["command"], shown["hits"]) == ("python s.py Tuesday", 1)
    assert shown["steps"][0]["why"]["cause"]["changes"][0]["was"] == "Monday"
    ran = await project.run(SAILOR, "--cache", "only", OPENAI_BASE_URL=SAMPLE_URL)
    assert ran.out == TOLD
    assert json.loads((await project.resay("stats", "--json")).out)["models"][0]["requests"] == 9


async def test_a_recording_replays(project):
    assert (await project.run(SAILOR, "--replay", SAMPLES / "recording.json")).out == TOLD


AT_MANY_ADDRESSES = """
print(say("ping"), say("ping", at={"base": "https://api.groq.com/openai/v1", "x-route": "a"}))
print(fetch("https://api.openai.com/v1/images/generations", b'{"prompt": "A tide"}'))
"""


async def test_a_recording_of_version_2_replays(project):
    ran = await project.run(
        AT_MANY_ADDRESSES, "--replay", SAMPLES.parent / "recording-format-2.json"
    )
    assert (ran.code, ran.out) == (0, "answer 0 answer 1\nb'\\xff\\x003'\n")


async def test_a_recording_of_version_1_is_recorded_again_for_nothing(project):
    shutil.copy(SAMPLES / "recording.json", project.folder)
    assert (await project.run(SAILOR, "--record", "recording.json")).out == TOLD
    assert (await project.run(SAILOR, "--replay", "recording.json")).out == TOLD
    assert project.provider.calls == 0


async def test_unfit_answers_and_the_repeats_of_a_run_go_on(lab):
    lab.configure(openai_base_url=SAMPLE_URL)
    assert (await lab.cli("import", SAMPLES / "export-unfit.jsonl")).code == 0
    for name, fields in sample("repeats.json").items():
        write = lab.redis.zadd if name.endswith(":freed") else lab.redis.hset
        await write(f"{lab.prefix}:{name}", mapping=fields)
    await lab.worker()
    run = (await lab.client()).run("night", cache={"mode": "only", "sample": "auto"})
    body = ask("As JSON", response_format={"type": "json_object"})
    freed, next_one = [await run.request(body, check=False) for _ in range(2)]
    assert (freed.cache.sample, freed.cache.reason) == (0, "bad_json")
    assert next_one.cache.sample == 2


async def test_a_kept_result_is_fetched_and_a_cancelled_run_stays_cancelled(lab, client):
    for name, value in sample("jobs.json").items():
        await lab.redis.set(f"{lab.prefix}:{name}", bytes.fromhex(value))
    assert (await client.result("job-42", timeout=0)).metadata == {"ticket": 42}
    assert (await client.run("night").request(ask(), check=False)).error.code == "cancelled"


def get_tide(port: str):
    raise AssertionError("its output is stored")


@pytest.mark.parametrize("store", ["redis", "sqlite"])
async def test_vectors_sessions_checkpoints_and_tool_lifetimes_are_read(lab, store):
    lab.configure(openai_base_url=SAMPLE_URL)
    if store == "sqlite":
        lab.embed()
        shutil.copy(SAMPLES / "state.db", lab.env["RESAY_CACHE_FILE"])
    else:
        await lab.worker()
        await put_in_redis(lab, sample("state.json"))
    run = (await lab.client()).run(cache="only")
    embedded = await run.request(ask(["flood", "ebb"], EMBEDDINGS), api=EMBEDDINGS)
    assert [each["embedding"] for each in embedded.body["data"]] == [[0.1, 0.2], [0.5, -1.0]]

    with mock.patch.dict(os.environ, lab.env):
        tools = resay.Toolbox(registry=CollectorRegistry())
        tools.tool(get_tide, cache_s=1, version="1")  # a stored lifetime replaces this one
        async with resay.Sessions() as sessions, Checkpointer() as saver, tools:
            assert await sessions.get_all("a:b") == {"plan": ["ebb"]}
            saved = await saver.aget_tuple({"configurable": {"thread_id": "7"}})
            call = resay.PublishedToolCall("new", "get_tide", {"port": "Oban"}, 0, "default", "1")
            assert (await tools.run_call(call)).content == "14:10"
    assert saved.checkpoint["channel_values"] == {"done": ["a"]}
    assert saved.pending_writes == [("task", "done", ["b"])]


async def put_in_redis(lab, values):
    """The sample has a string as hex, a hash as an object, and a sorted set as a list."""
    for name, value in values.items():
        name = f"{lab.prefix}:{name}"
        if type(value) is str:
            await lab.redis.set(name, bytes.fromhex(value))
        elif type(value) is dict:
            await lab.redis.hset(name, mapping={k: bytes.fromhex(v) for k, v in value.items()})
        else:
            await lab.redis.zadd(name, dict.fromkeys(value, 0))


async def test_an_export_of_vectors_is_imported(lab):
    lab.configure(openai_base_url=SAMPLE_URL)
    assert (await lab.cli("import", SAMPLES / "export-vectors.jsonl")).code == 0
    await lab.worker()
    result = await (await lab.client()).request(
        ask("ebb", EMBEDDINGS), api=EMBEDDINGS, cache="only"
    )
    assert result.body["data"][0]["embedding"] == [0.5, -1.0]


async def test_a_queued_request_keeps_its_job_s_cap(lab, worker):
    header = (SAMPLES / "job-header.json").read_text()
    await lab.publish({"id": "1", "body": ask()}, headers={"resay-job": header})
    assert "cap of $2.50 is spent" in (await lab.result())["error"]["message"]


async def test_a_tool_call_with_an_outcome_or_a_dead_runner_is_not_run_again(lab):
    stored, ran = sample("tool-calls.json"), []
    for name, value in stored["redis"].items():
        if isinstance(value, str):
            await lab.redis.set(f"{lab.prefix}:{name}", value)
        else:
            await lab.redis.hset(f"{lab.prefix}:{name}", mapping=value | {"until": 1})  # long ago
    url = lab.env["RESAY_REDIS_URL"]
    tools = resay.Toolbox(url, prefix=lab.prefix, registry=CollectorRegistry())
    tools.tool(lambda port: ran.append(port), name="get_tide")
    async with tools:
        done, lost = [await tools.run_call(message.encode()) for message in stored["messages"]]
    assert (done.content, done.is_error) == ("14:10", False)
    assert lost.is_error
    assert ran == []


async def test_a_claimed_attempt_gives_no_other_answer_its_path_id(lab, client, provider):
    for name, value in sample("attempts.json").items():
        await lab.redis.set(f"{lab.prefix}:{name}", value)
    provider.make_id = lambda *_: None
    run = client.run("voyage", turn="turn 1", namespace="ids")
    claimed, free = [await run.request(with_tool(port)) for port in ("Brest", "Oban")]
    assert "belongs to another answer" in claimed.warnings[0]
    assert list(free.tool_calls) == ["voyage/turn%201/attempt-2/get_tide/0"]


async def test_a_journal_in_redis_is_shown(lab):
    for name, fields in sample("journal.json").items():
        values = {field: bytes.fromhex(value) for field, value in fields.items()}
        await lab.redis.hset(f"{lab.prefix}:{name}", mapping=values)
        await lab.redis.zadd(f"{lab.prefix}:runs", {f"{lab.prefix}:{name}": time.time() * 1000})
    shown = json.loads((await lab.cli("show", "voyage", "--json")).out)
    asked = [step["asked"]["messages[0]"]["content"] for step in shown["steps"]]
    assert asked == ["Brest", "Oban"]
    assert shown["steps"][1]["tool_calls"][0]["name"] == "get_tide"


async def test_queued_fetches_and_cancels_are_served(lab, client):
    await client.request(ask(), id="job-1", namespace=NAMESPACE, keep_result_s=60)
    replies, results = await lab.declare("replies"), []
    for message in sample("control.json"):
        await lab.publish(message.encode(), "control", reply_to=replies.name)
        results.append(json.loads((await lab.take("replies")).body))
    assert [(each["id"], each["status"]) for each in results] == [
        ("job-1", "ok"),
        ("job-2", "ok"),
        ("nightly", "ok"),
    ]
    for named in ({"id": "job-2"}, {"run": {"id": "nightly"}}):
        result = await client.request(ask("new"), namespace=NAMESPACE, check=False, **named)
        assert result.error.code == "cancelled"


async def test_a_bucket_s_objects_hit(lab):
    for name, raw in sample("bucket.json").items():
        (path := lab.folder / "bucket" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes.fromhex(raw))
    lab.embed()
    lab.configure(openai_base_url="", bucket_url=(lab.folder / "bucket").as_uri())
    client = await lab.client()
    for name in ("ann", "bob"):
        body = ask(api=RESPONSES, safety_identifier=name)
        assert (await client.request(body, api=RESPONSES, cache="only")).text == f"for {name}"


async def test_an_end_user_is_erased_from_entries_that_list_no_users(lab):
    assert (await lab.cli("import", SAMPLES / "export-end-users.jsonl")).code == 0
    ran = await lab.cli("purge", "--user", "ann", "--yes")
    assert ran.out == "Found 1 answer.\nRemoved.\n"


async def test_boards_and_a_day_s_stats_are_read(lab):
    today = time.strftime("%Y-%m-%d", time.gmtime())
    for name, fields in sample("boards.json").items():
        await lab.redis.hset(f"{lab.prefix}:{name.replace('DAY', today)}", mapping=fields)
    await lab.declare("dispatch.openai@old")
    await lab.publish({"id": "1", "body": ask()}, "dispatch.openai@old")
    report = json.loads((await lab.cli("stats", "--json", "--since", today)).out)
    [row], (old, search) = report["namespaces"], report["work"]
    assert (row["namespace"], row["hit_share"]) == (NAMESPACE, 0.25)
    assert row["not_stored"] == {"mode_off": 2}
    assert (old["namespace"], old["queued"]) == ("old", 1)
    assert (search["waiting"], search["calling"]) == (4, 2)


async def test_the_records_of_a_providers_batch_are_read(lab):
    stored = {name: bytes.fromhex(each) for name, each in sample("deferred.json").items()}
    limits = lab.store().limits
    seen = await limits.read("batches openai")
    await limits.swap("batches openai", seen.version, stored["book"], 60)
    [batch] = json.loads((await lab.cli("stats", "--json")).out)["batches"]
    assert (batch["model"], batch["job"], batch["requests"], batch["done"]) == ("gpt-5", "j1", 7, 2)
    assert batch["live_at"] == "2026-12-31T18:38:19Z"
    [member] = packing.unpack(stored["members"], dict[str, Member]).values()
    assert (member.namespace, member.run, member.wanted) == (NAMESPACE, "run-7", (0, 2))
    parked = msgspec.msgpack.decode(stored["parked"], type=ParkedRequest)
    assert (json.loads(message_of(parked))["id"], parked.sample, parked.job.id) == ("q1", 2, "j1")
    assert ledger.unpack(stored["ledger"], now=1_799_000_000).spent == 1.5
