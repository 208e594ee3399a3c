"""Repeats inside one job get answers of their own, and the next job the same."""

import asyncio
import json

import httpx2
import openai
import pytest

import resay
from resay.client.transport import AsyncTransport
from resay.testing import Http, Say
from tests.support.bodies import EMBEDDINGS, ask, completion, outcomes, text_of
from tests.support.lab import eventually
from tests.support.project import counting

AUTO = {"sample": "auto"}
AS_JSON = ask(response_format={"type": "json_object"})


@pytest.fixture(autouse=True)
def distinct_answers(provider):
    provider.script = counting()


def numbered(client, run, body=None, **more):
    return client.request(body or ask(), **{"run": {"id": run}, "cache": AUTO} | more)


def said(reply):
    return json.loads(reply.said)["choices"][0]["message"]["content"]


def headers(run):
    return {"x-resay-run": run, "x-resay-sample": "auto"}


async def test_repeats_differ_and_the_next_run_gets_them_all(anywhere, provider):
    gateway, client = await anywhere()
    first = [await numbered(client, "one") for _ in range(3)]
    assert [each.cache.sample for each in first] == [0, 1, 2]
    assert [text_of(each) for each in first] == ["answer 0", "answer 1", "answer 2"]
    again = [await gateway.post(ask(), headers("two")) for _ in range(3)]
    assert [said(each) for each in again] == ["answer 0", "answer 1", "answer 2"]
    assert [each.headers["x-resay-sample"] for each in again] == ["0", "1", "2"]
    assert text_of(await client.request(ask(), cache={"sample": 2})) == "answer 2"
    assert provider.calls == 3


async def test_repeats_are_counted_across_workers_and_gateways(lab, client, gateway, provider):
    await lab.worker()
    posts = [each.post(ask(), headers("one")) for each in (gateway, await lab.gateway()) * 10]
    results, replies = await asyncio.gather(
        asyncio.gather(*(numbered(client, "one") for _ in range(10))), asyncio.gather(*posts)
    )
    assert len({*map(text_of, results), *map(said, replies)}) == 30
    assert set(outcomes([await numbered(client, "two") for _ in range(30)])) == {"hit"}


async def test_a_redelivery_and_a_failure_use_up_no_number(anywhere, provider):
    gateway, client = await anywhere()
    assert [(await numbered(client, "one", id="a")).cache.sample for _ in range(2)] == [0, 0]
    provider.then(Http({"error": {}}, 400), Http({"error": {}}, 400))
    assert (await numbered(client, "one", check=False)).error
    assert (await gateway.post(ask(), headers("one"))).status == 400
    assert (await gateway.post(ask(), headers("one") | {"x-resay-cache": "only"})).status == 404
    assert (await numbered(client, "one")).cache.sample == 1


async def test_a_request_that_no_worker_took_uses_up_no_number(lab):
    gateway = await lab.gateway()
    assert (await gateway.post(ask(), headers("one"))).status == 503
    await lab.worker()
    assert (await gateway.post(ask(), headers("one"))).headers["x-resay-sample"] == "0"


async def test_the_retry_of_an_sdk_that_timed_out_joins_its_first_call(anywhere, provider):
    gateway, _ = await anywhere()
    url, tries = f"{gateway.url}/run/one/sample/auto/v1", []

    async def on_request(request):
        tries.append(request.headers["x-stainless-retry-count"])
        if len(tries) == 2:
            provider.release()

    provider.hold()
    http = openai.DefaultAsyncHttpxClient(event_hooks={"request": [on_request]})
    async with openai.AsyncOpenAI(base_url=url, api_key="-", timeout=1, http_client=http) as sdk:
        answers = [await sdk.chat.completions.create(**ask()) for _ in range(2)]
    assert tries[:2] == ["0", "1"]
    assert [each.choices[0].message.content for each in answers] == ["answer 0", "answer 1"]


@pytest.mark.parametrize(
    "unfit", [Say("Sorry."), Http(completion({"refusal": "No."}))], ids=["bad_json", "refusal"]
)
async def test_an_unfit_answer_is_replayed_to_numbered_requests_alone(anywhere, provider, unfit):
    _, client = await anywhere()
    provider.then(unfit, Say('{"try": 2}'), Say('{"plain": 1}'))
    first = [await numbered(client, "one", AS_JSON) for _ in range(2)]
    assert text_of(await client.request(AS_JSON)) == '{"plain": 1}'
    again = [await numbered(client, "two", AS_JSON) for _ in range(2)]
    assert [each.body for each in again] == [each.body for each in first]
    assert outcomes(again) == ["hit", "hit"]
    assert again[0].cache.reason == first[0].cache.reason is not None


async def test_a_refresh_replaces_an_unfit_answer(anywhere, provider):
    _, client = await anywhere()
    provider.then(Say("Sorry."), Say("{}"))
    await numbered(client, "one", AS_JSON)
    await numbered(client, "two", AS_JSON, cache=AUTO | {"mode": "refresh"})
    assert text_of(await numbered(client, "three", AS_JSON)) == "{}"
    assert outcomes([await client.request(AS_JSON)]) == ["hit"]


async def test_an_answer_that_is_not_whole_is_replayed_to_nobody(client, provider):
    provider.then(Http(completion({"content": "Half a"}, "aborted")))
    await numbered(client, "one")
    assert outcomes([await numbered(client, "two")]) == ["miss"]


async def test_unfit_answers_are_exported_imported_and_purged(lab, client, provider):
    provider.then(Say("Sorry."), Say("{}"))
    await numbered(client, "one", AS_JSON)
    assert (await lab.cli("export", "-o", "answers.jsonl")).code == 0
    purged = await lab.cli("purge", "--model", "gpt-4o-mini", "--yes", "--json")
    assert json.loads(purged.out)["found"]["unfit_answers"] == 1
    assert (await lab.cli("import", "answers.jsonl")).code == 0
    assert text_of(await client.request(AS_JSON)) == "{}"
    assert text_of(await numbered(client, "two", AS_JSON)) == "Sorry."


@pytest.mark.parametrize(
    ("api", "body"), [("openai.chat", ask(temperature=0.0)), (EMBEDDINGS, ask(api=EMBEDDINGS))]
)
async def test_what_does_not_sample_is_not_numbered(client, api, body):
    results = [await numbered(client, "one", body, api=api) for _ in range(2)]
    assert outcomes(results) == ["miss", "hit"]
    assert results[1].cache.sample is None


async def test_auto_needs_a_run(client, gateway):
    with pytest.raises(resay.Refused, match=r"needs a `run\.id`"):
        await client.request(ask(), cache=AUTO)
    assert "needs a `run.id`" in (await gateway.post(ask(), {"x-resay-sample": "auto"})).said


async def test_repeats_that_cannot_be_counted_share_no_answer(lab, redis, provider):
    await lab.worker()
    client = await lab.client()
    await redis.stop(0)
    provider.hold()
    repeats = asyncio.gather(*(numbered(client, "one") for _ in range(3)))
    await eventually(lambda: provider.calls == 3)
    provider.release()
    assert len(set(map(text_of, await repeats))) == 3


def write_lines(lab, bodies):
    lines = [json.dumps({"id": str(n), "body": body}) for n, body in enumerate(bodies)]
    (lab.folder / "in.jsonl").write_text("\n".join(lines))


@pytest.mark.parametrize("options", [(), ("--samples", "auto")])
async def test_a_batch_numbers_identical_lines_in_their_order(lab, worker, provider, options):
    write_lines(lab, [ask(), ask(user="ann"), ask(), ask(temperature=0), ask(temperature=0)])
    dry = await lab.cli("batch", "in.jsonl", *options, "--dry-run", "--json")
    assert (json.loads(dry.out)["would_call"], json.loads(dry.out)["twins"]) == (4, 1)
    answers = []
    for output in ("a.jsonl", "b.jsonl"):
        ran = await lab.cli("batch", "in.jsonl", "-o", output, *options)
        assert (ran.code, ran.err) == (0, "")
        results = map(json.loads, (lab.folder / output).read_text().splitlines())
        answers.append({each["id"]: (each["cache"]["sample"], each["body"]) for each in results})
    assert [answers[0][str(n)][0] for n in range(5)] == [0, 1, 2, None, None]
    assert answers[0] == answers[1]
    assert provider.calls == 4


@pytest.mark.parametrize(("temperature", "identical"), [(1, 2), (0, 0)])
async def test_a_batch_counts_identical_lines_that_sample(lab, temperature, identical):
    write_lines(lab, [ask(temperature=temperature)] * 3)
    ran = await lab.cli("batch", "in.jsonl", "--dry-run", "--json")
    assert json.loads(ran.out)["identical_lines"] == identical


@pytest.mark.parametrize(
    ("options", "calls"), [((), 3), (("--samples", "2"), 6), (("--sample", "0"), 1)]
)
async def test_identical_lines_share_only_if_they_ask_to(lab, worker, provider, options, calls):
    write_lines(lab, [ask()] * 3)
    await lab.cli("batch", "in.jsonl", "-o", "out.jsonl", *options)
    results = map(json.loads, (lab.folder / "out.jsonl").read_text().splitlines())
    assert len({each["body"]["id"] for each in results}) == calls
    assert provider.calls == calls


async def test_a_map_gives_repeats_their_own_answers_and_the_next_map_the_same(anywhere, provider):
    _, client = await anywhere()
    lone = await client.request(ask())
    first = [each.text async for each in client.map([ask()] * 8)]
    assert len(set(first)) == 8
    assert first[0] == lone.text
    assert [each.text async for each in client.map([ask()] * 8, concurrency=3)] == first
    assert {each.text async for each in client.map([ask()] * 8, cache={"sample": 0})} == {lone.text}
    assert provider.calls == 8


async def test_the_blocking_client_numbers_a_map_and_a_run(lab, worker):
    def program():
        with resay.connect_sync(lab.env["RESAY_AMQP_URL"], prefix=lab.prefix) as client:
            run = client.run()
            return [each.text for each in client.map([ask()] * 3)], [
                run.request(ask()).text for _ in range(3)
            ]

    mapped, in_run = await asyncio.to_thread(program)
    assert len(set(mapped)) == 3
    assert in_run == mapped


async def test_any_request_that_names_a_run_is_numbered(anywhere, provider):
    gateway, client = await anywhere()
    place = {"id": "one", "turn": "t", "attempt": 1}  # from a caller who forgets to count
    queued = [(await client.request(ask(), run=place)).text for _ in range(8)]
    assert len(set(queued)) == 8
    assert [said(await gateway.post(ask(), {"x-resay-run": "two"})) for _ in range(8)] == queued
    assert (await client.request(ask(), run=place, cache={"sample": 0})).text == queued[0]
    assert (await client.request(ask())).text == queued[0]
    assert provider.calls == 8


async def test_a_run_that_is_resumed_under_its_id_gets_its_earlier_answers(client, provider):
    async def answers(run):
        return [(await run.request(ask())).text for _ in range(8)]

    first = await answers(client.run("one"))
    assert len(set(first)) == 8
    assert await answers(client.run("one")) == first
    assert await answers(client.run()) == first
    assert provider.calls == 8


async def test_a_run_that_asks_again_after_a_timeout_joins_its_first_call(client, provider):
    run = client.run()
    provider.hold()
    with pytest.raises(resay.ResultTimeout):
        await run.request(ask(), timeout=0.5)
    provider.release()
    assert [(await run.request(ask())).text for _ in range(2)] == ["answer 0", "answer 1"]


async def test_a_retry_through_the_transport_joins_its_first_call(lab, worker, provider):
    http = httpx2.AsyncClient(
        transport=AsyncTransport(lab.env["RESAY_AMQP_URL"], prefix=lab.prefix)
    )
    named = {"x-resay-run": "one"}
    async with openai.AsyncOpenAI(api_key="-", http_client=http, default_headers=named) as sdk:
        provider.hold()
        with pytest.raises(openai.APIStatusError, match="No result within"):
            await sdk.chat.completions.create(**ask(), timeout=2)
        provider.release()
        answers = [await sdk.chat.completions.create(**ask()) for _ in range(2)]
    assert [each.choices[0].message.content for each in answers] == ["answer 0", "answer 1"]
