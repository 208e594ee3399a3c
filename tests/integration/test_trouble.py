"""Trouble is put down to a request, a model, a key or an endpoint, and the rest goes on."""

import asyncio
import json

import pytest

from resay.testing import Drop, Events, Http, Say, default_script
from tests.integration.test_endpoints import with_second
from tests.integration.test_fallbacks import configure as with_fallback
from tests.integration.test_gemini import answer
from tests.support.bodies import GEMINI, MESSAGES, ask, ask_many, text_of

BUSY = {"error": {"message": "Overloaded"}}
RPC = "type.googleapis.com/google.rpc."
PER_DAY = [
    {"@type": RPC + "QuotaFailure", "violations": [{"quotaId": "RequestsPerDayPerModel-FreeTier"}]},
    {"@type": RPC + "RetryInfo", "retryDelay": "30s"},
]


def google(code, status, details=()):
    return {
        "error": {"code": code, "message": "Google says no", "status": status, "details": details}
    }


def only_for(model, trouble):
    return lambda asked: trouble(asked) if asked.body["model"] == model else default_script(asked)


def answered(results):
    return sum(each.status == "ok" for each in results)


def hang(_asked):
    return asyncio.sleep(100, Drop())


def in_background(lab, client, count, **more):
    task = asyncio.ensure_future(ask_many(client, count, **more))
    lab.stack.callback(task.cancel)
    return task


@pytest.mark.parametrize(
    "reply",
    [Http(BUSY, 503), Http(BUSY, 503, {"retry-after": "100"}), Drop()],
    ids=["503", "503 with a wait", "dropped"],
)
@pytest.mark.parametrize("backlog", [12, 200])
async def test_one_models_outage_holds_up_no_other(lab, provider, reply, backlog):
    lab.configure("providers.openai.concurrency = 16")
    worker, client = await lab.worker(), await lab.client(timeout=20)
    provider.script = only_for("pro", lambda _: reply)
    in_background(lab, client, backlog, model="pro")
    await worker.until("resay_provider_paused", 1)
    assert answered(await ask_many(client, 20, model="flash")) == 20
    assert provider.calls < 20 + 60


async def test_doctor_and_stats_name_a_model_that_is_left_out(lab, client, provider):
    provider.script = only_for("pro", lambda _: Http(BUSY, 503))
    waiting = in_background(lab, client, 8, model="pro")
    await provider.wait_for_calls(9)
    await client.request(ask())
    code, [failure] = await lab.doctor()
    assert code == 1 and "left out for pro (failing)" in failure
    assert "pro failing" in (await lab.cli("stats")).out
    provider.script = default_script
    assert answered(await waiting) == 8


async def test_a_few_requests_that_always_fail_are_no_outage(lab, provider):
    with_fallback(lab, await lab.another_provider())
    await lab.worker()
    client, failure = await lab.client(), Http(BUSY, 500, {"retry-after-ms": "1"})
    provider.script = lambda asked: failure if "bad" in asked.prompt else default_script(asked)
    await ask_many(client, 3, "bad")
    assert (await client.request(ask())).fallback is None


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("way_out", [with_second, with_fallback])
async def test_a_provider_that_hangs_is_left_for_another(lab, provider, way_out, stream):
    other, setting = (
        await lab.another_provider(),
        "of_provider" if way_out is with_second else "more",
    )
    way_out(lab, other, **{setting: "deadline_s = 6"})
    await lab.worker()
    client, provider.script = await lab.client(), hang
    results = await ask_many(client, 20, stream=stream)
    assert [text_of(each) for each in results] == [f"You said: {n}" for n in range(20)]
    assert provider.calls and other.calls == 20
    assert {each.fallback.cause for each in results if each.fallback} <= {
        "provider_timeout",
        "paused",
    }


async def test_a_slow_call_with_nowhere_to_go_is_not_cut_off(lab, provider):
    with_fallback(lab, local := await lab.another_provider(), more="deadline_s = 6")
    await lab.worker()
    client, provider.script = await lab.client(), lambda _: asyncio.sleep(4, Say("thought"))
    result = await client.request(ask(), fallbacks=False)
    assert (result.text, provider.calls, local.calls) == ("thought", 1, 0)


async def test_a_model_that_was_only_slow_is_not_left_again(lab, provider):
    with_fallback(lab, local := await lab.another_provider(), more="deadline_s = 6")
    worker, client = await lab.worker(), await lab.client()
    provider.script = lambda _: asyncio.sleep(4, Say("thought"))
    assert (await client.request(ask("first"))).fallback.cause == "provider_timeout"
    await worker.until("resay_provider_calls_in_flight", 0)
    assert ((await client.request(ask("second"))).text, local.calls) == ("thought", 1)


async def test_if_the_fallback_fails_too_the_first_is_given_its_time(lab, provider):
    with_fallback(lab, local := await lab.another_provider(), more="deadline_s = 8")
    await lab.worker()
    provider.script, local.script = hang, lambda _: Http(BUSY, 400)
    asking = asyncio.create_task((await lab.client()).request(ask()))
    await provider.wait_for_calls(1)
    await asyncio.sleep(0.1)
    provider.script = lambda _: asyncio.sleep(2.5, Say("at last"))
    assert ((await asking).text, local.calls) == ("at last", 1)


async def test_a_model_that_hangs_does_not_keep_the_slots_of_another(lab, provider):
    lab.configure("providers.openai = { concurrency = 4, deadline_s = 8 }")
    await lab.worker()
    client, provider.script = await lab.client(), only_for("pro", hang)
    in_background(lab, client, 30, model="pro")
    await provider.wait_for_calls(4)
    await client.request(ask())
    assert provider.calls == 5


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        (google(403, "PERMISSION_DENIED", [{"reason": "CONSUMER_SUSPENDED"}]), "key_refused"),
        (google(403, "PERMISSION_DENIED", [{"reason": "BILLING_DISABLED"}]), "out_of_quota"),
        (google(400, "INVALID_ARGUMENT", [{"reason": "API_KEY_INVALID"}]), "key_refused"),
        (google(429, "RESOURCE_EXHAUSTED", PER_DAY), "for gpt-4o-mini (out_of_quota)"),
        (google(404, "NOT_FOUND"), None),
    ],
)
async def test_another_key_answers_for_one_that_is_refused(lab, provider, reply, fault):
    with_second(lab, await lab.another_provider())
    await lab.worker()
    provider.script = lambda _: Http(reply, reply["error"]["code"])
    assert answered(await ask_many(await lab.client(timeout=25), 100)) == 100
    _, failures = await lab.doctor()
    assert [fault in each for each in failures] == [True] * bool(fault)


async def test_a_days_quota_gets_one_try_and_is_one_models(lab, provider):
    with_fallback(lab, await lab.another_provider())
    await lab.worker()
    spent = Http(google(429, "RESOURCE_EXHAUSTED", PER_DAY), 429)
    client, provider.script = await lab.client(timeout=25), only_for("pro", lambda _: spent)
    for n in range(3):
        result = await client.request(ask(str(n), model="pro"))
        assert (result.fallback.cause, provider.calls) == ("out_of_quota", n + 1)
    assert (await client.request(ask(model="flash"))).fallback is None


@pytest.mark.parametrize(
    "full",
    [
        Http(
            {"error": {"code": 402, "metadata": {"reason": "in_flight_budget_exhausted"}}},
            402,
            {"retry-after": "1"},
        ),
        Http({"error": {"code": "capacity_exceeded"}}, 498),
    ],
    ids=["OpenRouter", "Groq"],
)
async def test_no_room_for_now_is_a_wait(client, provider, full):
    places = asyncio.Semaphore(8)

    async def script(asked):
        if places.locked():
            return full
        async with places:
            return await asyncio.sleep(0.3, default_script(asked))

    provider.script = script
    assert answered(await ask_many(client, 40)) == 40
    assert provider.calls > 40


@pytest.mark.parametrize("marked", ["system", "automatically"])
async def test_reads_of_anthropics_cache_do_not_count_as_input(lab, worker, provider, marked):
    mark = {"cache_control": {"type": "ephemeral"}}
    system = [{"type": "text", "text": "word" * 40_000} | (mark if marked == "system" else {})]
    limits = {f"anthropic-ratelimit-input-tokens-{n}": "30000" for n in ("limit", "remaining")}
    usage = {"input_tokens": 200, "cache_read_input_tokens": 39_800, "output_tokens": 1}
    said = {"role": "assistant", "content": [{"type": "text", "text": "ok"}], "usage": usage}
    provider.script = lambda _: Http(said | {"stop_reason": "end_turn"}, headers=limits)
    provider.then(Http({"type": "error", "error": {"type": "rate_limit_error"}}, 429, limits))
    client = await lab.client(timeout=25)  # counted as input, each call would wait for a minute
    for n in range(20):
        body = ask(str(n), MESSAGES, system=system, **({} if marked == "system" else mark))
        assert (await client.request(body, api=MESSAGES)).text == "ok"


@pytest.mark.parametrize("begun", [False, True])
async def test_a_bare_error_at_the_end_of_geminis_stream_is_passed_on(lab, provider, begun):
    lab.configure("providers.gemini.max_tries = 1")
    await lab.worker()
    error, gateway = google(503, "UNAVAILABLE"), await lab.gateway()
    first = answer({"text": "Half"}, reason=None) if begun else b": wait\n\n"
    provider.script = lambda _: Events([first, json.dumps(error, indent=2).encode()])
    body = ask(api=GEMINI, stream=True)
    failed = (await (await lab.client()).request(body, api=GEMINI, check=False)).error
    assert (failed.http_status, "Google says no" in failed.message) == (503, True)
    reply = await gateway.post(body, api=GEMINI)
    assert (reply.status, "Google says no" in reply.said) == (200 if begun else 503, True)
