"""Tool calls from real results, run through a Toolbox on real Redis."""

import asyncio
import itertools
import json
import os
import sys
import threading
from pathlib import Path

import pytest
import redis.asyncio
from prometheus_client import CollectorRegistry

import resay
from resay.cli.servers import free_port
from resay.core import jsontext
from resay.protocol.apis import APIS
from resay.testing import Http, Say
from tests.support.bodies import CONVERSATIONAL, ask, completion, function_call, text_of, with_tool
from tests.support.lab import eventually, run_program

BREST = {"port": "Brest"}
AGENT = Path(__file__).parents[2] / "examples/agent.py"


class Tides:
    """A tool that notes each run, and can be held half way."""

    def __init__(self):
        self.ran = []
        self.open = asyncio.Event()
        self.open.set()

    async def get_tide(self, port: str, days: int = 1):
        self.ran.append(port)
        number = len(self.ran)
        await self.open.wait()
        return f"{port} #{number}"


@pytest.fixture
def tides():
    return Tides()


@pytest.fixture
def toolbox(lab, tides):
    async def make(url=None, *, tool={}, **options):  # noqa: B006
        options = {"prefix": lab.prefix, "registry": CollectorRegistry(), **options}
        tools = resay.Toolbox(url or lab.env["RESAY_REDIS_URL"], **options)
        tools.tool(tides.get_tide, **tool)
        return await lab.stack.enter_async_context(tools)

    return make


@pytest.fixture
def calling(client, provider):
    async def result_with(*calls, **options):
        provider.then(Say(calls=calls or [("get_tide", BREST)]))
        return await client.request(with_tool(), cache="off", **options)

    return result_with


def published(id, arguments=BREST, name="get_tide", namespace="default"):
    return resay.PublishedToolCall(id, name, arguments, 0, namespace, "request-1")


def contents(messages):
    return [message["content"] for message in messages[1:]]


@pytest.mark.parametrize("api", CONVERSATIONAL)
async def test_outcomes_become_the_next_requests_history(api, client, toolbox):
    tools = await toolbox()
    body = ask(api=api, tools=tools.definitions(api))
    body[APIS[api].history_field] += await tools.run(await client.request(body, api=api))
    assert text_of(await client.request(body, api=api)) == "The tool says: example #1"


async def test_calls_run_at_the_same_time_and_off_the_loop(toolbox, calling):
    tools, barrier = await toolbox(), threading.Barrier(12, timeout=30)

    @tools.tool
    def meet(number: int):
        barrier.wait()
        return {"number": number}

    result = await calling(*[("meet", {"number": number}) for number in range(12)])
    messages = await tools.run(result)
    assert contents(messages) == [f'{{"number":{number}}}' for number in range(12)]
    assert [message["tool_call_id"] for message in messages[1:]] == list(result.tool_calls)


async def test_a_redelivered_result_runs_nothing_but_another_request_does(client, toolbox, tides):
    results = [await client.request(with_tool(), id=id) for id in ("a", "a", "b")]
    outputs = [contents(await (await toolbox()).run(result)) for result in results]
    assert outputs == [["example #1"], ["example #1"], ["example #2"]]


async def test_two_consumers_share_one_run_that_outlasts_its_lease(toolbox, calling, tides):
    result, consumers = await calling(), [await toolbox(lease_s=1.5) for _ in range(2)]
    tides.open.clear()
    both = asyncio.gather(*(tools.run(result) for tools in consumers))
    await asyncio.sleep(2)
    tides.open.set()
    assert [contents(each) for each in await both] == [["Brest #1"]] * 2
    assert tides.ran == ["Brest"]


DIES = """
import asyncio, os, sys, resay
tools = resay.Toolbox(lease_s=0.5)
tools.tool(lambda port: os._exit(9), name="get_tide")
async def main():
    async with tools:
        await tools.run_call(sys.stdin.buffer.read())
asyncio.run(main())
"""


async def test_a_call_whose_runner_died_is_not_run_again(lab, toolbox, tides):
    call = jsontext.encode(published("id-1"))
    died = await run_program(sys.executable, "-c", DIES, env=os.environ | lab.env, stdin=call)
    assert died.code == 9, died.err

    consumers = [await toolbox(), await toolbox()]
    first, second = await asyncio.gather(*(tools.run_call(call) for tools in consumers))
    assert first == second
    assert first.is_error and "may or may not have had its effect" in first.content
    assert tides.ran == []


async def test_an_idempotent_call_is_taken_over(toolbox, tides):
    tools = await toolbox(lease_s=0.5, tool={"idempotent": True})
    tides.open.clear()
    interrupted = asyncio.create_task(tools.run_call(published("id-1")))
    await eventually(lambda: tides.ran)
    interrupted.cancel()
    tides.open.set()
    assert (await tools.run_call(published("id-1"))).content == "Brest #2"


async def test_a_runner_that_comes_back_late_overwrites_nothing(lab, toolbox, tides):
    slow, other = await toolbox(), await toolbox()
    tides.open.clear()
    late = asyncio.create_task(slow.run_call(published("id-1")))
    await eventually(lambda: tides.ran)
    await lab.redis.hset(f"{lab.prefix}:runner:default:{{id-1}}", "until", 0)
    recorded = await other.run_call(published("id-1"))
    tides.open.set()
    assert recorded.is_error
    assert await late == recorded == await other.outcome("id-1")


async def test_failures_become_outputs_that_the_model_can_read(
    client, provider, toolbox, tides, caplog
):
    tools = await toolbox()
    tools.tool(lambda: {}["private words"], name="raises")
    tools.tool(lambda: next(iter([])), name="stops")
    tools.tool(lambda: object(), name="opaque")
    expected = [
        ("raises", "{}", "raises raised KeyError: 'private words'"),
        ("stops", "", "stops raised StopIteration"),
        ("opaque", "{}", "not JSON"),
        ("get_wind", "{}", "no tool named 'get_wind'. The tools are: get_tide, opaque"),
        ("get_tide", '{"port": 5}', "Expected `str`, got `int` - at `$.port`"),
        ("get_tide", "{}", "missing required field `port`"),
        ("get_tide", '{"port": "Bre', "not a JSON object"),
    ]
    calls = [function_call(name, arguments, id="call_0") for name, arguments, _ in expected]
    provider.then(Http(completion({"tool_calls": calls})))
    result = await client.request(with_tool())

    body = with_tool()
    body["messages"] += await tools.run(result)
    await client.request(body)

    for read, (_, _, why) in zip(provider.requests[-1].results, expected, strict=True):
        assert read.startswith("Error: ") and why in read
    assert all([(await tools.outcome(id)).is_error for id in result.tool_calls])
    assert tides.ran == []
    logged = repr([vars(record) for record in caplog.records])
    assert "KeyError" in logged and "private words" not in logged


async def test_only_the_first_choice_is_run(client, toolbox, tides):
    messages = await (await toolbox()).run(await client.request(with_tool(n=2)))
    assert (contents(messages), tides.ran) == (["example #1"], ["example"])


async def test_an_id_never_gives_the_outcome_of_another_call(lab, toolbox):
    tools = await toolbox()
    await tools.run_call(published("id-1"))
    elsewhere = await tools.run_call(published("id-1", {"port": "Cork"}, namespace="b"))
    assert elsewhere.content == "Cork #2"
    with pytest.raises(resay.ResayError, match="another call"):
        await tools.run_call(published("id-1", {"port": "Cork"}))


async def test_the_stored_format_is_read_and_a_later_one_is_not_run_over(lab, toolbox, tides):
    tools, name = await toolbox(), f"{lab.prefix}:outcome:default:{{id-1}}"
    stored = {"version": 1, "name": "get_tide", "arguments": BREST, "content": "from Go"}
    await lab.redis.set(name, json.dumps(stored))
    assert (await tools.run_call(published("id-1"))).content == "from Go"
    await lab.redis.set(name, json.dumps(stored | {"version": 2}))
    with pytest.raises(resay.ResayError, match="version 1"):
        await tools.run_call(published("id-1"))
    assert tides.ran == []


@pytest.mark.parametrize("raw", [b"", b"\xff", b"[]", jsontext.encode(published(""))])
async def test_a_message_that_is_no_call_is_refused(raw, toolbox):
    with pytest.raises(resay.InputError, match="not a tool call"):
        await (await toolbox()).run_call(raw)


async def test_without_redis_no_tool_starts(toolbox, tides):
    tools = await toolbox(f"redis://127.0.0.1:{free_port()}")
    with pytest.raises(resay.CacheDown):
        await tools.run_call(published("id-1"))
    assert tides.ran == []


async def test_an_outcome_waits_for_redis_to_come_back(lab, toolbox, tides, caplog):
    server = await lab.start_redis()
    tools = await toolbox(server.url)
    tides.open.clear()
    running = asyncio.create_task(tools.run_call(published("id-1")))
    await eventually(lambda: tides.ran)
    await server.stop(0)
    tides.open.set()
    await eventually(lambda: "cache down" in caplog.text)
    await server.start()
    assert (await running).content == (await tools.outcome("id-1")).content == "Brest #1"


async def test_a_cacheable_tool_runs_once_for_the_same_arguments(lab, toolbox, tides):
    registry = CollectorRegistry()
    tools = await toolbox(registry=registry, tool={"cache_s": 60})
    spellings = [BREST, {"days": 1.0, "port": "Brest"}, BREST | {"days": 2}]
    outcomes = [await tools.run_call(published(f"id-{n}", a)) for n, a in enumerate(spellings)]
    await tools.run_call(published("id-1", spellings[1]))  # a redelivery counts for nothing
    await tools.run_call(published("id-9", name="made_up"))

    assert [each.content for each in outcomes] == ["Brest #1", "Brest #1", "Brest #2"]
    assert [each.cached for each in outcomes] == [False, True, False]
    samples = [each for family in registry.collect() for each in family.samples]
    assert [(s.name, s.labels, s.value) for s in samples if s.name.endswith("_total")] == [
        ("resay_tool_cache_hits_total", {"tool": "get_tide"}, 1),
        ("resay_tool_cache_misses_total", {"tool": "get_tide"}, 2),
    ]
    stats = await lab.redis.hgetall(f"{lab.prefix}:toolstats:default")
    assert {field.decode(): float(value) for field, value in stats.items()} == {
        "get_tide:hits": 1,
        "get_tide:misses": 2,
        "get_tide:saved_s": pytest.approx(outcomes[0].seconds),
        "get_tide:cache_s": 60,
    }
    assert all([0 < await lab.redis.ttl(key) <= 60 for key in await lab.keys("tool")])


async def test_namespace_version_and_age_each_keep_outputs_apart(toolbox, tides):
    tools = await toolbox(tool={"cache_s": 60})
    await tools.run_call(published("id-1"))
    await tools.run_call(published("id-2", namespace="b"))
    await (await toolbox(tool={"cache_s": 60, "version": "2"})).run_call(published("id-3"))
    await (await toolbox(tool={"cache_s": 1e-6})).run_call(published("id-4"))
    assert len(tides.ran) == 4


async def test_a_lifetime_is_changed_for_every_process_until_the_code_declares_another(toolbox):
    one, other = [await toolbox(tool={"cache_s": 60}) for _ in range(2)]
    await one.run_call(published("id-1"))
    await one.set_cache_s("get_tide", 1e-6)
    assert not (await other.run_call(published("id-2"))).cached
    await one.set_cache_s("get_tide", None)
    await other.run_call(published("id-3"))
    assert (await other.run_call(published("id-4"))).cached
    await one.set_cache_s("get_tide", 1e-6)
    assert (await (await toolbox(tool={"cache_s": 90})).run_call(published("id-5"))).cached


@pytest.mark.parametrize(("changes", "advice"), [(False, "Raise cache_s"), (True, "Lower cache_s")])
async def test_stats_advise_on_a_lifetime_once_enough_outputs_have_expired(
    lab, toolbox, changes, advice
):
    tools, runs = await toolbox(), itertools.count()
    tools.tool(lambda day: next(runs) * changes, name="tide", cache_s=600)

    async def ask_for(days, round):
        for day in days:
            await tools.run_call(published(f"{round}-{day}", {"day": day}, "tide"))
        [row] = json.loads((await lab.cli("stats", "--json")).out)["tools"]
        return row

    await ask_for(range(20), "first")
    await ask_for(range(20), "hits")
    await tools.set_cache_s("tide", 1e-6)
    assert (await ask_for(range(19), "late"))["advice"] is None
    assert (await ask_for([19], "late"))["advice"].startswith(advice)
    assert advice in (await lab.cli("stats")).out


async def test_an_error_or_a_damaged_entry_is_never_a_hit(lab, toolbox):
    tools, outputs = await toolbox(), ["third", "second"]
    tools.tool(lambda: 1 / 0, name="fails", cache_s=60)
    tools.tool(lambda: outputs.pop(), name="works", cache_s=60)
    await tools.run_call(published("id-1", {}, "fails"))
    assert await lab.keys("tool") == []
    await tools.run_call(published("id-2", {}, "works"))
    await lab.redis.set(*await lab.keys("tool"), b"\xff")
    assert (await tools.run_call(published("id-3", {}, "works"))).content == "third"


@pytest.mark.parametrize("cluster", [False, True])
async def test_invalidation_takes_only_what_it_names(cluster, lab, toolbox, tides):
    tools = await toolbox(await one_node_cluster(lab) if cluster else None, tool={"cache_s": 60})
    tools.tool(tides.get_tide, name="get*", cache_s=60)
    ids = iter(range(100))

    async def hits():
        pairs = [(name, port) for name in ("get_tide", "get*") for port in ("Brest", "Cork")]
        calls = [published(f"}}{{{next(ids)}", {"port": port}, name) for name, port in pairs]
        return [(await tools.run_call(call)).cached for call in calls]

    await hits()
    assert await tools.invalidate("get_tide", namespace="*") == 0
    assert await tools.invalidate("get_tide", BREST | {"days": 1}) == 1
    assert await hits() == [False, True, True, True]
    assert await tools.invalidate("get*") == 2
    assert await hits() == [True, True, False, False]


async def one_node_cluster(lab):
    bus = f"cluster-port {free_port()}"
    nodes = f"cluster-config-file {lab.folder / 'nodes.conf'}"
    server = await lab.start_redis(
        "cluster-enabled yes", "cluster-announce-ip 127.0.0.1", bus, nodes
    )
    async with redis.asyncio.from_url(server.url) as node:
        await node.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)

        async def formed():
            return (await node.execute_command("CLUSTER INFO"))["cluster_state"] == "ok"

        await eventually(formed)
    return f"redis+cluster://127.0.0.1:{server.port}"


async def bound_queue(lab, name):
    queue = await (await lab.channel()).declare_queue(lab.name("runner"), exclusive=True)
    await queue.bind(lab.name("tool_calls"), name)
    return queue


async def test_calls_are_published_by_name_and_one_that_no_queue_takes_is_reported(lab, calling):
    await bound_queue(lab, "get_tide")
    await calling()  # not asked for, so not published
    result = await calling(
        ("get_wind", {}), ("get_tide", BREST), id="job-1", namespace="b", publish_tool_calls=True
    )
    wind, tide = result.tool_calls
    message = await lab.take("runner")

    assert (message.routing_key, message.correlation_id) == ("get_tide", tide)
    assert message.headers["resay-namespace"] == "b"
    assert json.loads(message.body) == {
        "tool_call_id": tide,
        "name": "get_tide",
        "arguments": BREST,
        "index": 1,
        "namespace": "b",
        "request_id": "job-1",
        "run": None,
        "version": 1,
        "metadata": None,
    }
    (warning,) = result.warnings
    assert wind in warning and "'get_wind'" in warning
    assert await lab.depth("runner") == 0


async def test_a_name_too_long_to_route_is_reported(calling):
    result = await calling(("x" * 256, {}), publish_tool_calls=True)
    assert "255 bytes" in result.warnings[0]


async def test_an_agent_waits_for_a_runner_elsewhere(lab, client, toolbox, tides):
    await bound_queue(lab, "#")
    agent, runner = await toolbox(), await toolbox()
    for _delivery in range(2):
        result = await client.request(with_tool(), id="a", namespace="b", publish_tool_calls=True)
    with pytest.raises(resay.ResultTimeout, match="runner"):
        await agent.wait(result, timeout=0.05)

    waiting = asyncio.create_task(agent.wait(result))
    for _delivery in range(2):
        await runner.run_call((await lab.take("runner")).body)
    assert (contents(await waiting), tides.ran) == (["example #1"], ["example"])


def three_batches_and_a_report(asked):
    if "tool_choice" in asked.body:
        return Say(calls=[("file_report", {"text": " ".join(asked.results)})])
    batches = {0: ["Brest", "Cork"], 2: ["Vigo"], 3: ["Oban", "Brest"]}
    ports = batches.get(len(asked.results), [])
    return Say(None if ports else "Vigo", [("get_tide", {"port": port}) for port in ports])


async def test_the_example_agent_keeps_every_outcome_and_replays(lab, worker, provider, toolbox):
    provider.script, provider.make_id = three_batches_and_a_report, lambda *_: None
    tools, report = await toolbox(), "report: 14:10 15:25 12:55 unknown 14:10"
    expected = {
        "attempt-1/get_tide/0": "14:10",
        "attempt-1/get_tide/1": "15:25",
        "attempt-2/get_tide/0": "12:55",
        "attempt-3/get_tide/0": "unknown",
        "attempt-3/get_tide/1": "14:10",
        "attempt-5/file_report/0": "filed",
    }
    runs = []
    for looked_up in (["Brest", "Cork", "Oban", "Vigo"], []):
        ran = await run_program(sys.executable, AGENT, env=os.environ | lab.env)
        assert (ran.code, ran.err) == (0, "")
        *lookups, reported, summary = ran.out.splitlines()
        assert sorted(lookups) == [f"looking up {port}" for port in looked_up]
        assert (reported, provider.calls) == (report, 5)
        runs.append(summary.split()[1])

    assert len(await lab.keys("outcome")) == 2 * len(expected)
    for run in runs:
        kept = {path: (await tools.outcome(f"{run}/turn-1/{path}")).content for path in expected}
        assert kept == expected


PROGRAM = """
import asyncio, functools, resay, secrets

{code}

tools = resay.Toolbox()
tools.tool(get_tide, name="get_tide", cache_s=600)
call = resay.PublishedToolCall(secrets.token_hex(), "get_tide", {{}}, 0, "default", "1")

async def main():
    async with tools:
        outcome = await tools.run_call(call)
        print(outcome.content, outcome.cached)

asyncio.run(main())
"""


async def test_two_programs_share_a_tool_s_outputs_only_if_its_code_is_the_same(lab):
    async def output_of(code):
        program = PROGRAM.format(code=code)
        ran = await run_program(sys.executable, "-c", program, env=os.environ | lab.env)
        return ran.out.strip()

    code = "def get_tide(): return {!r} if 'a' in {{'a', 'b', 'c', 'd'}} else None".format
    assert await output_of(code("14:10")) == "14:10 False"
    assert await output_of(code("09:30")) == "09:30 False"
    assert await output_of("# moved down\n" + code("14:10")) == "14:10 True"
