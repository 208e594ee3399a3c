"""Another provider stands in for one that cannot answer; and a model that nobody lists."""

import asyncio
import json
import sys

import pytest

import resay
from resay.testing import Events, Http, Say, default_script
from tests.support.bodies import EMBEDDINGS, RESPONSES, ask, ask_many, outcomes, text_of
from tests.support.project import ASK
from tests.support.stream_helpers import chunk, read

BUSY = Http({"error": {"message": "Busy"}}, 503, {"retry-after-ms": "1"})
BAD_KEY = Http({"error": {"message": "Incorrect API key"}}, 401)
TO_LOCAL = '{ provider = "local", model = "qwen3" }'


def configure(lab, local, fallbacks=TO_LOCAL, more=""):
    lab.configure(f"""
        [providers.openai]
        fallbacks = [{fallbacks}]
        {more}
        [providers.local]
        base_url = "{local.openai_url}"
        models = ["qwen*"]
    """)


@pytest.fixture
async def local(lab, provider):
    configure(lab, local := await lab.another_provider())
    provider.script, local.script = lambda _: BUSY, lambda _: Say("from local")
    return local


async def test_a_fallbacks_answer_is_stored_under_its_own_key(lab, provider, local):
    worker, client = await lab.spawn(), await lab.client()
    result = await client.request(ask())
    assert text_of(result) == "from local"
    assert result.provider == "local"
    assert (result.fallback.model, result.fallback.instead_of) == ("qwen3", "openai")
    assert result.fallback.cause == "provider_error"
    assert local.requests[0].body == ask(model="qwen3")
    assert await lab.depth("dead") == 0
    await worker.until("resay_fallbacks_total", 1, provider="openai", fallback="local")

    direct = await client.request(ask(model="qwen3"))
    assert (direct.cache.outcome, direct.cache.key) == ("hit", result.cache.key)
    assert direct.fallback is None
    provider.script = default_script
    again = await client.request(ask())
    assert (again.cache.outcome, again.provider, text_of(again)) == (
        "miss",
        "openai",
        "You said: ping",
    )


@pytest.mark.parametrize("failure", [BUSY, BAD_KEY])
async def test_a_backlog_goes_to_the_fallback_without_trying_first(lab, provider, local, failure):
    configure(lab, local, more="concurrency = 16")  # which bounds the tries before the first reply
    provider.script = lambda _: failure
    await lab.worker()
    results = await ask_many(await lab.client(), 200)
    assert {text_of(each) for each in results} == {"from local"}
    assert provider.calls < 60
    assert local.calls == 200


async def test_twins_share_the_fallbacks_call(lab, local):
    await lab.worker(), await lab.worker()
    client = await lab.client()
    results = await asyncio.gather(*(client.request(ask()) for _ in range(10)))
    assert {each.fallback.provider for each in results} == {"local"}
    assert local.calls == 1


@pytest.mark.parametrize("stream", [False, True])
async def test_the_gateway_says_who_answered(lab, local, stream):
    await lab.worker()
    reply = await (await lab.gateway()).post(ask(stream=stream))
    assert (reply.status, reply.headers["x-resay-fallback"]) == (200, "local qwen3")


async def test_a_request_can_refuse_fallbacks(lab, provider, local):
    provider.script = lambda _: Http(BUSY.body, 501)
    await lab.worker()
    client, gateway = await lab.client(), await lab.gateway()
    assert (
        await client.request(ask(), fallbacks=False, check=False)
    ).error.code == "provider_error"
    assert (await gateway.post(ask(), {"x-resay-fallbacks": "off"})).status == 501
    async with lab.http.post(
        f"{gateway.url}/fallbacks/off/v1/chat/completions", json=ask()
    ) as reply:
        assert reply.status == 501
    assert "use on, off or" in (await gateway.post(ask(), {"x-resay-fallbacks": "no"})).said
    line = json.dumps({"custom_id": "1", "body": ask()}).encode()
    assert (await lab.cli("batch", "-", "-o", "out", "--no-fallbacks", stdin=line)).code == 1
    assert local.calls == 0


async def test_those_that_refuse_wait_out_an_outage_and_hold_up_no_others(lab, provider, local):
    configure(lab, local, more="concurrency = 2")
    provider.script = lambda _: BAD_KEY
    await lab.worker()
    client = await lab.client()
    await ask_many(client, 3)
    waiting = asyncio.gather(
        *(client.request(ask(f"eval {n}"), fallbacks=False) for n in range(30))
    )
    assert {each.provider for each in await ask_many(client, 10, "other")} == {"local"}
    provider.script = default_script
    assert {each.provider for each in await waiting} == {"openai"}


async def test_a_request_that_is_at_fault_does_not_fall_back(lab, provider, local):
    provider.script = lambda _: Http({"error": {"message": "No such parameter"}}, 400)
    await lab.worker()
    assert (await (await lab.client()).request(ask(), check=False)).error.http_status == 400
    assert local.calls == 0


async def test_a_stream_that_has_begun_does_not_fall_back(lab, provider, local):
    provider.then(Events([chunk({"content": "Half"})]))
    await lab.worker()
    with pytest.raises(resay.RequestFailed, match="stream_cut"):
        await read((await lab.client()).stream(ask()))
    assert local.calls == 0


async def test_the_next_fallback_is_asked_and_the_first_providers_error_is_kept(lab, local):
    fallbacks = '{ provider = "local", model = "qwen-gone" }, ' + TO_LOCAL
    configure(lab, local, fallbacks, "max_tries = 2")  # too few to open the circuit breaker
    await lab.worker()
    client, gone = await lab.client(), Http({"error": {"message": "No such model"}}, 404)
    local.then(gone)
    assert (await client.request(ask())).fallback.model == "qwen3"
    local.script = lambda _: gone
    failed = await client.request(ask("again"), check=False)
    assert (failed.provider, failed.fallback) == ("openai", None)


async def test_all_providers_have_one_deadline(lab, provider, local):
    configure(lab, local, more="deadline_s = 1")
    local.hold()
    await lab.worker()
    failed = await (await lab.client(timeout=20)).request(ask(), check=False)
    assert (failed.error.code, local.calls) == ("provider_error", 1)


@pytest.mark.parametrize(
    ("fallback", "api", "taken"),
    [
        (TO_LOCAL, EMBEDDINGS, False),
        ('{ provider = "local" }', EMBEDDINGS, True),
        ('{ provider = "local", for_models = ["o3*"] }', RESPONSES, False),
        ('{ provider = "anthropic", model = "claude" }', RESPONSES, False),
    ],
)
async def test_only_a_fallback_that_can_stand_in_is_asked(
    lab, provider, local, fallback, api, taken
):
    configure(lab, local, fallback, "max_tries = 1")
    await lab.worker()
    result = await (await lab.client()).request(ask(api=api), api=api, check=False)
    assert (result.fallback is not None, provider.calls) == (taken, 1)


async def test_what_an_account_holds_keeps_a_request_there(lab, provider, local):
    configure(lab, local, more="max_tries = 1")
    await lab.worker()
    run = (await lab.client()).run(api=RESPONSES)
    provider.then(Say("from openai"))
    follow_up = ask(
        api=RESPONSES, previous_response_id=(await run.request(ask("0", RESPONSES))).body["id"]
    )
    held = await run.request(follow_up, check=False)
    assert (held.error.code, local.calls) == ("provider_error", 0)
    first = await run.request(ask(api=RESPONSES))
    provider.script = default_script
    second = await run.request(ask(api=RESPONSES, previous_response_id=first.body["id"]))
    assert (second.provider, second.fallback.cause) == ("local", "history")


async def test_strict_routing_refuses_a_model_that_nobody_lists(lab, provider):
    lab.configure('strict_routing = true\nproviders.openai.models = ["main-1", "gpt-*"]')
    await lab.spawn()
    client, gateway = await lab.client(), await lab.gateway()
    error = (await client.request(ask(model="mian-1"), check=False)).error
    assert error.code == "unknown_model"
    assert "The nearest there is 'main-1'" in error.message
    assert (await lab.take("dead")).headers["resay-reason"] == "unknown_model"
    assert (await gateway.post(ask(model="x" * 100_000))).status == 404
    assert provider.calls == 0
    routed = [await client.request(ask()), await client.request(ask(model="o3"), provider="openai")]
    assert outcomes(routed) == ["miss", "miss"]


async def test_a_local_model_that_no_pattern_matches_does_not_go_to_a_maker(lab, provider):
    """The worker has no key for OpenAI's own host, and so could not call it in any case."""
    toml = f'[providers.local]\nbase_url = "{provider.openai_url}"\nmodels = ["qwen*", "llama*"]'
    lab.configure(toml, openai_base_url="")
    await lab.worker()
    result = await (await lab.client()).request(ask(model="meta-llama/Llama-3.1-8B"), check=False)
    assert result.error.code == "unknown_model"
    assert "The nearest there is 'llama*'" in result.error.message


@pytest.mark.parametrize(
    ("fallback", "options", "answered"),
    [(TO_LOCAL, (), 0), (TO_LOCAL, ("--fallbacks",), 1), ('{ provider = "local" }', (), 1)],
)
async def test_in_a_job_only_the_same_model_stands_in(lab, local, fallback, options, answered):
    configure(lab, local, fallback, "max_tries = 1")
    await lab.worker()
    (lab.folder / "in.jsonl").write_text(json.dumps({"id": "1", "body": ask("in a batch")}))
    ran = await lab.cli("batch", "in.jsonl", "-o", "out.jsonl", "--json", *options)
    assert ran.code == 1 - answered
    assert json.loads(ran.out)["fallbacks"] == answered

    program = (sys.executable, "-c", ASK + "print(say('in a program'))")
    ran = await lab.cli("run", *options, "--", *program)
    assert (ran.out == "from local\n") == answered

    asked = {"fallbacks": True} if options else {}
    [result] = [each async for each in (await lab.client()).map([ask("in a map")], **asked)]
    assert (result.status == "ok") == answered
    assert local.calls == 3 * answered
