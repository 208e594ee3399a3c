"""With a cache file, resay needs no server."""

import asyncio
import json
import os
import sqlite3
import sys
from contextlib import closing

import pytest

from resay.backends.store.base import Address
from resay.core.errors import CacheDown
from resay.testing import Http
from tests.support.bodies import CONVERSATIONAL, all_ids, ask, outcomes, tool_loop, with_tool
from tests.support.lab import eventually, run_program


@pytest.fixture
def embedded(lab):
    lab.embed()
    return lab


def python(lab, code, *arguments):
    return run_program(sys.executable, "-c", code, *arguments, env=os.environ | lab.env)


def query(path, sql):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(sql).fetchall()


@pytest.mark.parametrize("api", CONVERSATIONAL)
async def test_an_agent_replays_with_new_ids(embedded, provider, api):
    runs = [await tool_loop(await embedded.client(), with_tool(api=api), api) for _ in range(2)]
    assert outcomes(runs[0] + runs[1]) == ["miss", "miss", "hit", "hit"]
    assert len(set(all_ids(runs[0] + runs[1]))) == 2


async def test_the_gateway_streams_and_counts_all_in_its_own_metrics(embedded, provider):
    gateway = await embedded.gateway()
    replies = [await gateway.post(ask(stream=True)) for _ in range(2)]
    assert [each.headers["x-resay-cache"] for each in replies] == ["miss", "hit"]
    assert all(each.said.endswith("data: [DONE]\n\n") for each in replies)
    await gateway.until("resay_requests_total", 2)


async def test_a_failure_is_told_and_is_kept_in_no_queue(embedded, provider):
    embedded.configure("providers.openai.max_tries = 1")
    gateway = await embedded.gateway()
    provider.then(Http({}, 500))
    assert (await gateway.post(ask())).status == 500
    assert await gateway.metric("resay_dead_letters_total") == 0


USE_THE_REST = """
import asyncio, multiprocessing, httpx2, openai, resay
from resay.client.transport import Transport

sdk = openai.OpenAI(api_key="-", http_client=httpx2.Client(transport=Transport()))
tools = resay.Toolbox()

@tools.tool(cache_s=60)
def get_tide(port: str) -> str:
    print("ran")
    return "14:10"

def say(text):
    return sdk.responses.create(model="gpt-4o-mini", input=text).output_text

async def main():
    turns = [{"role": "user", "content": "?"}]
    body = {"model": "m", "messages": turns, "tools": tools.definitions()}
    async with resay.connect() as client, tools:
        for _ in range(2):
            print((await tools.run(await client.request(body)))[-1]["content"])

asyncio.run(main())
say("a")
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(*pool.map(say, "abab"), say("b"))
"""


async def test_the_toolbox_and_the_transport_work_also_after_a_fork(embedded, provider):
    ran = await python(embedded, USE_THE_REST)
    said = "You said: a You said: b You said: a You said: b You said: b"
    assert ran.out.splitlines() == ["ran", "14:10", "14:10", said], ran.err
    assert provider.calls == 3
    assert query(embedded.cache_file, "PRAGMA integrity_check") == [("ok",)]


async def test_the_commands_work_on_the_file(embedded, provider):
    cli, folder = embedded.cli, embedded.folder
    (folder / "in.json").write_text(json.dumps({"id": "1", "body": ask()}))
    assert (await cli("batch", "in.json", "-o", "out.jsonl")).code == 0
    sent, explained, doctor = await asyncio.gather(
        cli("send", "in.json"), cli("explain", "in.json"), embedded.doctor()
    )
    assert json.loads(sent.out)["cache"]["outcome"] == "hit"
    assert explained.code == 0
    assert doctor == (0, [])
    [row] = json.loads((await cli("stats", "--json")).out)["models"]
    assert (row["requests"], row["hits"]) == (2, 1)
    assert (await cli("purge", "-n", "default", "--yes")).code == 0
    assert b"You said" not in embedded.cache_file.read_bytes()


@pytest.mark.parametrize("command", [["worker"], ["up"], ["dead", "list"]], ids=" ".join)
async def test_what_needs_the_servers_says_so(embedded, command):
    ran = await embedded.cli(*command)
    assert ran.code == 2
    assert "needs RabbitMQ and Redis" in ran.err


async def test_an_export_carries_a_cache_to_redis_and_back(lab, client, provider):
    on_file = {"RESAY_CACHE_FILE": str(lab.folder / "cache.db")}
    await lab.cli("send", "--prompt", "from the file", **on_file)
    await client.request(ask("from Redis"))
    for source, target in ((on_file, {}), ({}, on_file)):
        assert (await lab.cli("export", "-o", "all.jsonl", **source)).code == 0
        assert (await lab.cli("import", "all.jsonl", **target)).code == 0
    await client.request(ask("from the file"))
    assert (await lab.cli("send", "--prompt", "from Redis", **on_file)).code == 0
    assert provider.calls == 2


ASK_MANY = """
import asyncio, sys, resay

async def main():
    turns = [{"role": "user", "content": f"{n:0500}"} for n in range(int(sys.argv[1]))]
    bodies = [{"model": "m", "messages": [turn]} for turn in turns]
    async with resay.connect() as client:
        print([result.body["id"] async for result in client.map(bodies)])

asyncio.run(main())
"""


async def test_twins_in_several_processes_share_one_call(embedded, provider):
    provider.hold()
    running = asyncio.gather(*(python(embedded, ASK_MANY, "40") for _ in range(3)))
    await provider.wait_for_calls(40)
    awaited = "SELECT count(*) FROM items WHERE kind = 'awaited'"
    await eventually(lambda: query(embedded.cache_file, awaited) == [(40,)])
    provider.release()
    first, *others = await running
    assert first.code == 0, first.err
    assert others == [first, first]
    assert provider.calls == 40


async def test_kills_damage_nothing_and_lose_no_stored_answer(embedded, provider):
    embedded.configure(lease_s=0.5)
    count = "SELECT count(*) FROM items WHERE kind = 'answer'"
    for calls in (150, 400):
        command = (sys.executable, "-c", ASK_MANY, "5000")
        child = await asyncio.create_subprocess_exec(*command, env=os.environ | embedded.env)
        await provider.wait_for_calls(calls)
        child.kill()
        await child.wait()
        assert query(embedded.cache_file, "PRAGMA integrity_check") == [("ok",)]
    [(stored,)], before = query(embedded.cache_file, count), provider.calls
    assert (await python(embedded, ASK_MANY, "1000")).code == 0
    assert stored > 100
    assert provider.calls - before == 1000 - stored


async def test_what_has_expired_is_removed_and_its_room_given_back(embedded):
    store, addresses = embedded.store(), [Address("answer", "a", str(n)) for n in range(500)]
    await store.values.put_many(dict.fromkeys(addresses, bytes(20_000)), 0.3)
    await store.close()
    assert embedded.cache_file.stat().st_size > 10e6
    await eventually(lambda: _all_gone(store, addresses))
    later = embedded.store()
    await later.check()
    await eventually(lambda: query(embedded.cache_file, "PRAGMA page_count")[0][0] < 50)


async def _all_gone(store, addresses):
    return await store.values.get_many(addresses[-1:]) == [None]


async def test_a_lock_that_comes_later_is_an_outage_that_ends(embedded, monkeypatch):
    monkeypatch.setattr("resay.backends.store.sqlite.database._LOCK_WAIT_S", 0.1)
    client, store = await embedded.client(), embedded.store()
    await client.request(ask("before"))
    with closing(sqlite3.connect(embedded.cache_file)) as other:
        other.execute("BEGIN IMMEDIATE")
        during = [await client.request(ask(text)) for text in ("before", "during")]
        with pytest.raises(CacheDown, match="is locked by another program"):
            await store.claims.forget_starts("a")
    assert outcomes(during) == ["hit", "degraded"]
    await store.health.usable.wait()
    held = Address("answer", "default", during[1].cache.key)

    async def stored():
        return await store.values.get_many([held]) != [None]

    await eventually(stored)


def foreign_database(path):
    path.unlink()
    query(path, "CREATE TABLE orders (id)")


def read_only(path):
    """Root may write any file, but not one whose header asks for a later SQLite to write it."""
    if os.geteuid() == 0:
        with open(path, "r+b") as file:
            file.seek(18)
            file.write(b"\3")
    path.chmod(0o400)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.write_text("my notes\n" * 100), "was not made by resay"),
        (lambda path: path.write_text("\n"), "was not made by resay"),
        (foreign_database, "was not made by resay"),
        (lambda path: query(path, "PRAGMA user_version = 2"), "has format 2"),
        (read_only, "is read-only"),
        (lambda path: path.write_bytes(path.read_bytes()[:100] + b"x" * 9000), "is damaged"),
    ],
    ids=["text", "one byte", "another database", "later", "read-only", "damaged"],
)
async def test_a_file_that_cannot_be_used_gets_one_line_and_is_left_alone(embedded, spoil, words):
    await (store := embedded.store()).check()
    await store.close()
    spoil(embedded.cache_file)
    before = embedded.cache_file.read_bytes()
    ran = await embedded.cli("run", "echo", "started")
    assert (ran.code, ran.out, ran.err.count("\n")) == (2, "", 1)
    assert f"{embedded.cache_file} {words}" in ran.err
    assert embedded.cache_file.read_bytes() == before


async def test_a_locked_file_gets_one_line(embedded):
    await embedded.store().check()
    with closing(sqlite3.connect(embedded.cache_file)) as other:
        other.execute("BEGIN IMMEDIATE")
        ran = await embedded.cli("run", "echo", "started")
    assert (ran.code, ran.out, ran.err.count("\n")) == (2, "", 1)
    assert "is locked by another program" in ran.err
