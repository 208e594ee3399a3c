"""`resay stats`, `purge`, `export` and `import`, as processes, on one Redis and on a Cluster."""

import asyncio
import json
import os
import re
import signal
from pathlib import Path

import pytest
import redis.asyncio

from resay import Toolbox
from resay.backends.store.records import MAX_ROWS, OTHER, Counts
from resay.cli.servers import free_port
from resay.engine.stats import StatsWriter
from tests.support.bodies import CHAT, CONVERSATIONAL, ask, outcomes, text_of, tool_loop, with_tool
from tests.support.lab import RESAY, eventually


async def report(lab, *command, **env):
    ran = await lab.cli(*command, "--json", **env)
    assert ran.code == 0, ran.err
    return json.loads(ran.out)


async def is_cached(client, body, **options):
    return (await client.request(body, cache="only", check=False, **options)).status == "ok"


async def run_cached_tools(lab, client, namespace, times=1):
    """Have the tools `tide` and `tide_table` called, and give the names of those that ran."""
    box, ran = Toolbox(lab.env["RESAY_REDIS_URL"], prefix=lab.prefix, namespace=namespace), []

    def named(name):
        async def tool(port: str):
            """The tide."""
            ran.append(name)
            await asyncio.sleep(0.01)
            return "14:10"

        return tool

    for name in ("tide", "tide_table"):
        box.tool(named(name), name=name, cache_s=600)
    async with box:
        for definition in box.definitions() * times:
            await box.run(await client.request(ask(tools=[definition]), namespace=namespace))
    return ran


async def test_stats_add_up_workers_gateways_and_tools(on_cluster, lab, client, gateway):
    hostile = "a:b* [red]\x1b[2J"
    paid = await client.request(ask())
    await client.request(ask())
    await lab.http.post(f"{gateway.url}/v1/chat/completions", json=ask())
    await client.request(ask("other"), cache="only", check=False)
    await client.request(ask(model="x:y"), namespace=hostile)
    await run_cached_tools(lab, client, "tools", times=3)
    await gateway.stop()  # which writes what it has left
    store = lab.store()

    async def all_counted():
        return sum(row.requests for row in (await store.stats.totals()).rows.values()) == 11

    await eventually(all_counted)
    facts, shown = await asyncio.gather(report(lab, "stats"), lab.cli("stats"))
    odd, default, _ = facts["models"]
    assert default == {
        "bucket_hits": 0,
        "dollars_saved_by_prompt_cache": 0,
        "dollars_saved_by_waiting": 0,
        "not_stored": {},
        "namespace": "default",
        "model": "gpt-4o-mini",
        "requests": 4,
        "hits": 2,
        "hit_share": 0.5,
        "errors": 1,
        "unpriced": 0,
        "tokens_spent": 30,
        "tokens_saved": 60,
        "dollars_spent": pytest.approx(paid.usage.cost_usd),
        "dollars_saved": pytest.approx(2 * paid.usage.cost_usd),
    }
    assert (odd["namespace"], odd["model"], odd["unpriced"]) == (hostile, "x:y", 1)
    tide = facts["tools"][0]
    assert (tide["tool"], tide["hits"], tide["misses"]) == ("tide", 2, 1) and tide["saved_s"] > 0
    assert {"name": lab.name("requests"), "messages": 0, "consumers": 1} in facts["queues"]
    assert "a:b* [red]\\x1b[2J" in shown.out and "tide_table" in shown.out

    assert (await lab.cli("stats", "--reset")).code == 0
    assert not (await store.stats.totals()).rows and not await store.stats.tool_namespaces()


async def test_watch_goes_on_without_a_broker_until_ctrl_c(lab):
    env = os.environ | lab.env | {"RESAY_AMQP_URL": f"amqp://127.0.0.1:{free_port()}/"}
    command = [*RESAY, "stats", "--watch", "--json"]
    child = await asyncio.create_subprocess_exec(*command, env=env, stdout=asyncio.subprocess.PIPE)
    try:
        looks = [json.loads(await child.stdout.readline()) for _ in range(2)]
    finally:
        child.send_signal(signal.SIGINT)
    assert await child.wait() == 130
    assert "RESAY_AMQP_URL" in looks[1]["problems"][0]


async def test_hits_cost_one_read_and_go_on_while_redis_refuses_the_counts(lab):
    server = await lab.start_redis()
    admin = await lab.redis_client(server)
    lab.configure(redis_url=server.url)
    await lab.worker()
    client, store = await lab.client(), lab.store()
    await client.request(ask())
    await admin.config_set("min-replicas-to-write", 1)
    await admin.config_resetstat()

    async def commands():
        return {
            name.removeprefix("cmdstat_"): counts
            for name, counts in (await admin.info("commandstats")).items()
        }

    async def refused():
        return (await commands()).get("eval", {}).get("failed_calls")

    results = [await client.request(ask())]
    await eventually(refused)
    results += [await client.request(ask()) for _ in range(49)]
    assert set(outcomes(results)) == {"hit"}
    calls = {name: counts["calls"] for name, counts in (await commands()).items()}
    assert calls["getrange"] == 2 * 50  # each request's receipt and answer
    assert calls["eval"] < 50

    await admin.config_set("min-replicas-to-write", 0)

    async def caught_up():
        return [row.requests for row in (await store.stats.totals()).rows.values()] == [51]

    await eventually(caught_up)


async def test_counts_sent_to_a_frozen_redis_are_added_once_and_rows_are_bounded(lab):
    server = await lab.start_redis()
    lab.configure(redis_url=server.url, redis_timeout_s=0.5)
    store = lab.store()
    await store.check()
    writer = StatsWriter(store.stats)
    writer.take({("a", str(n)): Counts(requests=1) for n in range(MAX_ROWS + 5)})
    os.kill(server.process.pid, signal.SIGSTOP)
    try:
        assert not await writer.send()
    finally:
        os.kill(server.process.pid, signal.SIGCONT)
    await eventually(writer.send)
    rows = (await store.stats.totals()).rows
    assert rows.pop(OTHER).requests == 5
    assert [row.requests for row in rows.values()] == [1] * MAX_ROWS


async def test_purging_a_namespace_asks_first_and_touches_no_other(on_cluster, lab, client):
    namespaces = ["a*", "a:b", "a", "ab", "a%2A", "a*b", "a:b:c"]
    for namespace in namespaces:
        for n in range(6):
            brief = {"ttl_s": 600}  # so that it has a receipt of its own
            await client.request(ask(str(n)), namespace=namespace, id=f"r{n}", cache=brief)

    async def cached():
        # Under the same ids, so that a receipt left behind would answer too.
        found = [
            [await is_cached(client, ask(str(n)), namespace=each, id=f"r{n}") for n in range(6)]
            for each in namespaces
        ]
        return [sum(each) for each in found]

    unasked, unset = await asyncio.gather(lab.cli("purge", "-n", "a*"), lab.cli("purge", "-n", ""))
    assert unasked.code == 1 and "Found 6 answers, 6 redelivery receipts" in unasked.out
    assert unset.code == 2 and await cached() == [6] * 7
    runs = await asyncio.gather(
        lab.cli("purge", "-n", "a*", stdin=b"y\n"), lab.cli("purge", "-n", "a:b", "--yes")
    )
    assert [ran.code for ran in runs] == [0, 0]
    assert await cached() == [0, 0, 6, 6, 6, 6, 6]


async def test_purging_by_key_model_and_tool(lab, client):
    bodies = [ask("a"), ask("b"), ask(model="m*"), ask(model="m1")]
    keys = [(await client.request(body)).cache.key for body in bodies]
    await run_cached_tools(lab, client, "tools")
    key, model, tool, counted = await asyncio.gather(
        report(lab, "purge", "--key", keys[0], "--yes"),
        report(lab, "purge", "--model", "m*", "--yes"),
        report(lab, "purge", "--tool", "tide", "--yes"),
        report(lab, "purge", "--model", "m1", "--dry-run"),
    )
    assert (key["removed"], model["removed"], tool["removed"]) == (1, 1, 1)
    assert (counted["found"]["answers"], counted["removed"]) == (1, 0)
    assert [await is_cached(client, body) for body in bodies] == [False, True, False, True]
    assert await run_cached_tools(lab, client, "tools") == ["tide"]


async def test_an_export_replays_agents_on_an_empty_redis(on_cluster, lab, worker, provider):
    client = await lab.client()

    async def agents(**options):
        run = client.run(namespace="c:i*", **options)
        bodies = {api: with_tool(api=api, metadata={"user_id": "é"}) for api in CONVERSATIONAL}
        return [step for api, body in bodies.items() for step in await tool_loop(run, body, api)]

    recorded = await agents()
    await run_cached_tools(lab, client, "c:i*")
    await client.request(ask(), namespace="c:i*x")
    await worker.stop()
    facts = await report(lab, "export", "-n", "c:i*", "-o", "ci.jsonl")
    assert facts == {"namespace": "c:i*", "answers": 8, "tool_results": 2}

    calls, exported = provider.calls, (lab.folder / "ci.jsonl").read_text()
    lab.configure(prefix=f"{lab.prefix}-ci")
    lab.prefix += "-ci"
    ran = await lab.cli("import", "-", stdin=exported.replace("\n", "\r\n").encode("utf-16"))
    assert (ran.code, ran.err) == (0, "")
    await lab.worker()
    client = await lab.client()
    replayed = await agents(cache="only")
    assert set(outcomes(replayed)) == {"hit"}
    assert list(map(text_of, replayed)) == list(map(text_of, recorded))
    assert replayed[-1].body == recorded[-1].body and replayed[-1].usage == recorded[-1].usage
    assert await run_cached_tools(lab, client, "c:i*") == [] and provider.calls == calls

    changed = json.dumps(with_tool("changed")).encode()
    again, why = await asyncio.gather(
        lab.cli("export", "-n", "c:i*"), lab.cli("explain", "-", "-n", "c:i*", stdin=changed)
    )
    assert again.out == exported
    assert why.out.endswith("changed  messages[0]\n")


async def test_an_export_of_format_1_still_replays(lab):
    recorded_at = "http://127.0.0.1:9100"  # it is in the keys, and is not called
    lab.configure(openai_base_url=f"{recorded_at}/v1", anthropic_base_url=recorded_at)
    ran = await lab.cli("import", Path(__file__).parents[1] / "data/export-format-1.jsonl")
    assert (ran.code, ran.err) == (0, "")
    await lab.worker()
    run = (await lab.client()).run(cache="only")
    assert outcomes(await tool_loop(run, with_tool(), CHAT)) == ["hit", "hit"]
    assert len(await lab.keys("tool")) == 2


async def test_a_cut_or_foreign_file_is_refused_with_its_line(lab, worker, client):
    for text in "ab":
        await client.request(ask(text))
    await worker.stop()
    (lab.folder / "notes").write_text("mine")
    whole, kept, empty = await asyncio.gather(
        lab.cli("export"), lab.cli("export", "-o", "notes"), lab.cli("export", "-n", "x", "-o", "x")
    )
    assert (kept.code, (lab.folder / "notes").read_text()) == (2, "mine")
    assert empty.code == 1 and {each.name for each in lab.folder.iterdir()} == {
        "notes",
        "resay.toml",
    }

    await lab.redis.delete(*await lab.keys("answer"))
    lines = whole.out.splitlines(keepends=True)
    files = {
        "line 5: the export is cut or damaged: it ends here": lines[:-1],
        "line 4: the export is cut or damaged: it is not JSON": [*lines[:3], lines[3][:150]],
        "line 5: the export is cut or damaged: 4 records": [lines[0], *lines[2:]],
        "line 1: this is not how": [json.dumps({"id": "1", "body": ask()})],
        "line 1: the file has format version 2": [lines[0].replace('"version":1', '"version":2')],
    }
    tries = (lab.cli("import", "-", stdin="".join(text).encode()) for text in files.values())
    for cause, ran in zip(files, await asyncio.gather(*tries), strict=True):
        assert ran.code == 2 and cause in ran.err
    assert not await lab.keys("answer")

    moved = {"RESAY_OPENAI_BASE_URL": ""}
    ran = await lab.cli("import", "-", "--ttl", "60", stdin=whole.out.encode(), **moved)
    assert ran.code == 0 and "the provider openai was http://127.0.0.1" in ran.err
    lives = [await lab.redis.ttl(name) for name in await lab.keys("answer")]
    assert len(lives) == 2 and all(0 < life <= 60 for life in lives)


async def test_the_documented_user_works_on_a_cluster(lab, cluster_url):
    page = (Path(__file__).parents[2] / "docs/how-to/deploying.md").read_text()
    patterns = ("ACL SETUSER resay on >PASSWORD (.*)", "Cluster, add `(.*?)`")
    rules = " ".join(re.search(each, page)[1] for each in patterns).replace("resay", lab.prefix)
    async with redis.asyncio.RedisCluster.from_url(cluster_url.replace("+cluster", "")) as admin:
        words = ("ACL SETUSER", "narrow", "on", ">secret", *rules.split())
        await admin.execute_command(*words, target_nodes="primaries")
    lab.configure(redis_url=cluster_url.replace("//", "//narrow:secret@"))
    await lab.worker()
    client = await lab.client()
    assert outcomes([await client.request(ask()) for _ in "12"]) == ["miss", "hit"]
    assert (await report(lab, "purge", "-n", "default", "--yes"))["found"]["answers"] == 1
    assert await lab.doctor() == (0, [])
