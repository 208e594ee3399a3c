"""Bedrock, Vertex AI and Azure, each with its own sign-in."""

import asyncio
import json
import re

import pytest

from resay.protocol.apis import bedrock
from resay.testing import Events, Http, Say, default_script
from tests.support.bodies import (
    AT_BEDROCK,
    CHAT,
    CONVERSE,
    GEMINI,
    GEMINI_EMBED,
    GEMINI_EMBEDS,
    MESSAGES,
    all_ids,
    ask,
    outcomes,
    route_of,
    said_to_gemini,
    tool_loop,
    with_tool,
)
from tests.support.clouds import PROJECT, Tokens, settings_for
from tests.support.jobs import batch, write
from tests.support.lab import eventually

WAYS = {
    "converse": ("bedrock", CONVERSE, {}),
    "invoke": ("bedrock", MESSAGES, {"model": AT_BEDROCK}),
    "raw_predict": ("vertex", MESSAGES, {"model": "claude-sonnet-4-5@20250929"}),
    "gemini": ("vertex", GEMINI, {}),
    "azure": ("azure", CHAT, {}),
}
SIGN_INS = {name: WAYS[name] for name in ("converse", "gemini", "azure")}
THINKING = {"additionalModelRequestFields": {"thinking": {"type": "enabled"}}}


@pytest.fixture
async def tokens(lab, provider, monkeypatch):
    async with Tokens(provider, lab.folder) as tokens:
        lab.configure(settings_for(provider))
        for name, value in tokens.env.items():
            monkeypatch.setenv(name, value)
        yield tokens


@pytest.fixture
async def client(lab, tokens):
    await lab.worker()
    return await lab.client()


def asking(client, way, count, text="q"):
    provider, api, fields = way
    bodies = (ask(f"{text}{number}", api, **fields) for number in range(count))
    return asyncio.gather(*(client.request(each, api=api, provider=provider) for each in bodies))


@pytest.mark.parametrize(("name", "api", "fields"), WAYS.values(), ids=WAYS)
async def test_a_streamed_tool_loop_is_priced_and_then_hits_as_a_plain_one(
    client, provider, name, api, fields
):
    body = with_tool(api=api, **fields, **(THINKING if api == CONVERSE else {}))
    first = await tool_loop(client.run(provider=name), body | {"stream": True}, api)
    again = await tool_loop(client.run(provider=name), body, api)
    assert (outcomes(first + again), provider.calls) == (["miss"] * 2 + ["hit"] * 2, 2)
    assert (again[1].text, len(set(all_ids(first + again)))) == ("The tool says: 14:10", 2)
    assert first[0].usage.cost_usd > 0 and first[0].usage.output_tokens == 10


async def test_claude_gets_its_version_and_its_betas_where_each_cloud_wants_them(client, provider):
    for name in ("bedrock", "vertex"):
        headers = {"anthropic-beta": "a,b"}
        await client.request(ask(api=MESSAGES), api=MESSAGES, provider=name, headers=headers)
    aws, google = provider.requests
    assert (aws.body["anthropic_version"], aws.body["anthropic_beta"]) == (
        "bedrock-2023-05-31",
        ["a", "b"],
    )
    assert google.body["anthropic_version"] == "vertex-2023-10-16"
    assert google.path == f"{PROJECT}/publishers/anthropic/models/claude-sonnet-4-5:rawPredict"


@pytest.mark.parametrize("way", SIGN_INS.values(), ids=SIGN_INS)
async def test_a_token_is_refreshed_before_it_expires(client, tokens, way):
    tokens.life_s = 3
    for round in range(4):
        await asking(client, way, 5, f"{round}-")
        await asyncio.sleep(1)
    assert tokens.refused == 0


@pytest.mark.parametrize("way", SIGN_INS.values(), ids=SIGN_INS)
async def test_credentials_that_end_in_mid_job_lose_no_request_and_never_leak(lab, tokens, way):
    worker, client = await lab.spawn(RESAY_LOG_LEVEL="debug"), await lab.client()
    await asking(client, way, 20)
    assert len(tokens.issued) == 2  # one refresh served them all
    tokens.revoke_all()
    tokens.is_up = False
    waiting = asking(client, way, 20, "later")
    await worker.until("resay_provider_paused", 1, provider=way[0])
    body = json.dumps({"id": "1", "api": way[1], "provider": way[0], "body": ask("x", way[1])})

    async def names_the_fix():
        return "login`" in (await lab.cli("send", stdin=body.encode())).out

    await eventually(names_the_fix)
    tokens.is_up = True
    assert outcomes(await waiting) == ["miss"] * 20
    assert await lab.depth("dead") == 0
    names = [name async for name in lab.redis.scan_iter(f"{lab.prefix}:*")]
    kept = worker.logs() + repr([await lab.redis.dump(name) for name in names])
    assert not any(each in kept for each in tokens.issued)


@pytest.mark.parametrize("way", SIGN_INS.values(), ids=SIGN_INS)
async def test_a_worker_that_starts_with_no_credentials_loses_no_request(lab, tokens, way):
    tokens.is_up = False
    worker, client = await lab.worker(), await lab.client()
    waiting = asking(client, way, 5)
    await worker.until("resay_provider_paused", 1, provider=way[0])
    tokens.is_up = True
    assert outcomes(await waiting) == ["miss"] * 5
    assert await lab.depth("dead") == 0


async def test_each_try_is_signed_and_an_id_fits_bedrocks_rule(client, tokens, provider):
    provider.then(Http({"message": "slow down"}, 429, {"x-amzn-errortype": "ThrottlingException"}))
    provider.make_id = lambda *_: f"functions.{'x' * 50}:0"
    arn = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/abc"
    results = await tool_loop(client, with_tool(api=CONVERSE, model=arn), CONVERSE)
    assert (provider.calls, provider.requests[0].body["model"]) == (3, arn)
    assert re.fullmatch(r"[\w.:-]{1,64}", all_ids(results)[0])


async def test_a_stream_that_fails_or_is_damaged_is_not_stored(client, provider):
    start = {"messageStart": {"role": "assistant"}}
    text = {"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": "Half"}}}
    throttled = bedrock.frame("throttlingException", {"message": "later"}, "exception")
    damaged = bedrock.frame("messageStop", {"stopReason": "end_turn"})[:-1] + b"?"
    provider.then(Events([start, text, damaged]), Events([start, throttled]))
    body = ask(api=CONVERSE, stream=True)
    assert (await client.request(body, api=CONVERSE, check=False)).error.code == "stream_cut"
    assert (await client.request(body, api=CONVERSE)).text == "You said: ping"


async def test_a_shared_prefix_gets_a_cache_point(client, tokens, provider):
    provider.bill.counts_tokens, system = True, [{"text": "Sort it by the rules. " * 400}]
    results = [
        await client.request(ask(f"{n}", CONVERSE, system=system), api=CONVERSE) for n in range(5)
    ]
    assert provider.requests[-1].body["system"] == [*system, {"cachePoint": {"type": "default"}}]
    assert results[4].usage.cost_usd < results[0].usage.cost_usd / 5
    marked = ask("0", CONVERSE, system=provider.requests[-1].body["system"])
    assert outcomes([await client.request(marked, api=CONVERSE)]) == ["hit"]


async def test_regions_are_endpoints_with_one_cache(lab, tokens, provider):
    other = f"{provider.url}/v1/projects/tides/locations/europe-west1"
    lab.configure(settings_for(provider) + f'[[providers.vertex.endpoints]]\nbase_url = "{other}"')
    tokens.answer = lambda a: Http({}, 503) if "us-east5" in a.path else default_script(a)
    _, client = await lab.worker(), await lab.client()
    assert outcomes(await asking(client, WAYS["gemini"], 3)) == ["miss"] * 3
    assert outcomes(await asking(client, WAYS["gemini"], 3)) == ["hit"] * 3
    assert "europe-west1" in provider.requests[-1].path


async def test_a_clouds_path_never_leads_to_the_maker(lab, gateway, provider):
    vertex = f"{PROJECT}/publishers/google/models/gemini-2.5-flash:generateContent"
    for path, body in ((route_of(CONVERSE), ask(api=CONVERSE)), (vertex, ask(api=GEMINI))):
        async with lab.http.post(gateway.url + path, json=body) as reply:
            assert (reply.ok, "No provider with cloud" in await reply.text()) == (False, True)
    guarded = await gateway.post(
        ask(api=CONVERSE), {"X-Amzn-Bedrock-GuardrailIdentifier": "g"}, CONVERSE
    )
    assert (guarded.status, "guardrail would not apply" in guarded.said, provider.calls) == (
        400,
        True,
        0,
    )


async def test_batch_and_map_reach_bedrock(lab, client, provider):
    claude = ask("a", MESSAGES, anthropic_version="bedrock-2023-05-31", model=AT_BEDROCK)
    inputs = (claude, ask("b", CONVERSE))
    write(lab, [{"recordId": str(n), "modelInput": each} for n, each in enumerate(inputs)])
    assert (await batch(lab))[1]["answered"] == 2
    assert {each.path.rpartition("/")[2] for each in provider.requests} == {"invoke", "converse"}

    (lab.folder / "in.csv").write_text("text\na\n")
    (lab.folder / "s.json").write_text('{"properties": {"n": {"type": "integer"}}}')
    options = ("-m", AT_BEDROCK, "-p", "{{ text }}", "--schema", "s.json", "--set", "temperature=0")
    assert (await lab.cli("map", "in.csv", "-o", "out.csv", *options)).code == 0
    assert (lab.folder / "out.csv").read_text().splitlines()[1].startswith("a,1,,miss,")
    assert provider.requests[-1].body["inferenceConfig"] == {"temperature": 0}


async def test_geminis_embeddings_are_cached_by_input(anywhere, provider):
    gateway, _ = await anywhere()

    async def embed(*texts):
        body = ask(api=GEMINI_EMBEDS, requests=[{"content": said_to_gemini(e)} for e in texts])
        return json.loads((await gateway.post(body, api=GEMINI_EMBEDS)).said)["embeddings"]

    a, b = await embed("a", "b")
    c, *rest = await embed("c", "b", "a", "c")
    assert (rest, len(provider.requests[-1].body["requests"])) == ([b, a, c], 1)
    for outcome in ("miss", "hit"):
        reply = await gateway.post(ask("a", GEMINI_EMBED), api=GEMINI_EMBED)
        assert (reply.headers["x-resay-cache"], json.loads(reply.said)["embedding"]) == (outcome, a)


async def test_geminis_stream_without_sse_is_a_json_array(lab, gateway, provider):
    url = f"{gateway.url}/v1beta/models/gemini-2.5-flash:streamGenerateContent"
    provider.then(Say("High tide is at ten past two."))
    for outcome in ("miss", "hit"):
        async with lab.http.post(url, json={"contents": [said_to_gemini("?")]}) as reply:
            events = await reply.json()
        assert reply.ok, events
        texts = (each["candidates"][0]["content"]["parts"][0]["text"] for each in events)
        assert (reply.headers["x-resay-cache"], "".join(texts)) == (
            outcome,
            "High tide is at ten past two.",
        )


async def test_the_doctor_tries_each_sign_in(lab, client, tokens):
    assert await lab.doctor() == (0, [])
    tokens.is_up = False
    code, failed = await lab.doctor()
    assert (code, ["login`" in each for each in failed]) == (1, [True] * 3)
