"""Tokens and dollars, as each provider reports them."""

import asyncio
import json

import pytest

from resay.testing import Drop, Events, Http, Say
from tests.support.bodies import CHAT, EMBEDDINGS, GEMINI, MESSAGES, RESPONSES, ask, completion
from tests.support.stream_helpers import DONE, chunk, read

SONNET = "claude-sonnet-4-5"  # $3 in and $15 out, for a million tokens
MINI = "gpt-5-mini"  # $0.25 and $2
REASONED = {
    "prompt_tokens": 100,
    "completion_tokens": 100,
    "total_tokens": 10_200,
    "completion_tokens_details": {"reasoning_tokens": 10_000},
}
PLAIN = {"prompt_tokens": 1000, "completion_tokens": 1000}


def chat(usage, **more):
    return CHAT, completion({"content": "4"}, model=MINI, usage=usage, **more)


def message(**usage):
    content, counts = [{"type": "text", "text": "4"}], {"input_tokens": 0, "output_tokens": 0}
    answer = {"model": SONNET, "content": content, "stop_reason": "end_turn"}
    return MESSAGES, answer | {"usage": counts | usage}


def iteration(kind, read, written, **more):
    return {"type": kind, "input_tokens": read, "output_tokens": written, **more}


def response(*items):
    said = {"type": "message", "content": [{"type": "output_text", "text": "4"}]}
    usage = {"input_tokens": 1000, "output_tokens": 100}
    return RESPONSES, {"model": "gpt-4o-mini", "output": [*items, said], "usage": usage}


def web(action):
    return {"type": "web_search_call", "action": {"type": action}}


def grounded(model):
    candidate = {"groundingMetadata": {"webSearchQueries": ["tide", "moon", ""]}}
    usage = {"promptTokenCount": 0, "candidatesTokenCount": 0}
    return GEMINI, {"modelVersion": model, "candidates": [candidate], "usageMetadata": usage}


def refusal(category, **usage):
    ending = {"content": [], "stop_reason": "refusal", "stop_details": {"category": category}}
    return MESSAGES, message(input_tokens=1000, **usage)[1] | ending


TAKEN_OVER = message(
    iterations=[iteration("message", 1000, 0), iteration("fallback_message", 1000, 0)]
)[1] | {"content": [{"type": "fallback", "trigger": {"category": "cyber"}}]}
AN_HOUR = message(
    cache_creation_input_tokens=100_000,
    cache_creation={"ephemeral_1h_input_tokens": 100_000, "ephemeral_5m_input_tokens": 0},
)

CASES = {
    "three searches": (response(*[web("search")] * 3, web("open_page")), 1000, 100, 0.03021),
    "a search of files": (response({"type": "file_search_call"}), 1000, 100, 0.00271),
    "a search model": (
        (CHAT, chat(PLAIN, citations=["a"])[1] | {"model": "gpt-4o-mini-search-preview"}),
        *(1000, 1000, 0.01075),
    ),
    "grounding, by the prompt": (grounded("gemini-2.5-flash"), 0, 0, 0.035),
    "grounding, by the query": (grounded("gemini-3-flash-preview"), 0, 0, 0.028),
    "a free refusal": (refusal("cyber"), 1000, 0, 0),
    "a billed refusal": (refusal("bio"), 1000, 0, 0.003),
    "a refusal after some output": (refusal("cyber", output_tokens=100), 1000, 100, 0.0045),
    "a free refusal that another model took over from": ((MESSAGES, TAKEN_OVER), 2000, 0, 0.003),
    "inference in the US, and a search": (
        message(input_tokens=1000, inference_geo="us", server_tool_use={"web_search_requests": 1}),
        *(1000, 0, 0.0033 + 0.01),
    ),
    "reasoning outside the completion": (chat(REASONED), 100, 10_100, 0.020225),
    "reasoning inside it": (chat(REASONED | {"completion_tokens": 10_100}), 100, 10_100, 0.020225),
    "reasoning in the total alone": (chat(PLAIN | {"total_tokens": 3000}), 1000, 2000, 0.00425),
    "cached input in the total alone": (
        chat(PLAIN | {"total_tokens": 3000, "cache_read_input_tokens": 1000}),
        *(2000, 1000, 0.0025),
    ),
    "the flex tier": (chat(PLAIN, service_tier="flex"), 1000, 1000, 0.00225 / 2),
    "the one-hour cache": (AN_HOUR, 100_000, 0, 0.60),
    "a compaction": (
        message(
            input_tokens=200,
            output_tokens=10,
            iterations=[iteration("compaction", 55_000, 100), iteration("message", 200, 10)],
        ),
        *(55_200, 110, 0.16725),
    ),
    "an advisor of another model, and a search": (
        message(
            server_tool_use={"web_search_requests": 1},
            iterations=[
                iteration("message", 1000, 0),
                iteration("advisor_message", 1000, 0, model="claude-haiku-4-5"),
            ],
        ),
        *(2000, 0, 0.003 + 0.001 + 0.01),
    ),
    "OpenRouter's own figure": (chat(PLAIN | {"cost": 0.5}), 1000, 1000, 0.5),
    "its free models": (chat(PLAIN | {"cost": 0}), 1000, 1000, 0),
    "its fee with the caller's key": (
        chat(
            PLAIN | {"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}}
        ),
        *(1000, 1000, 2.1),
    ),
    "Perplexity's": (chat(PLAIN | {"cost": {"total_cost": 0.5}}), 1000, 1000, 0.5),
    "xAI's": (chat(PLAIN | {"cost_in_usd_ticks": 5 * 10**9}), 1000, 1000, 0.5),
    "figures that are no figures": (
        chat(PLAIN | {"cost": -1, "prompt_tokens_details": {"cached_tokens": "all"}}),
        *(1000, 1000, 0.00225),
    ),
    "embeddings with only a total": (
        (EMBEDDINGS, {"data": [{"embedding": [1]}], "usage": {"total_tokens": 10**6}}),
        *(10**6, 0, 0.02),
    ),
}


@pytest.mark.parametrize(("reply", "read", "written", "dollars"), CASES.values(), ids=CASES)
async def test_usage_is_what_the_provider_charges(client, provider, reply, read, written, dollars):
    api, answer = reply
    provider.then(Http(answer))
    usage = (await client.request(ask(api=api), api=api)).usage
    assert (usage.input_tokens, usage.output_tokens) == (read, written)
    assert usage.cost_usd == pytest.approx(dollars)


async def test_groq_reports_a_streams_usage_in_a_member_of_its_own(client, provider):
    provider.then(Events([chunk({"content": "4"}, "stop") | {"x_groq": {"usage": PLAIN}}, DONE]))
    assert (await read(client.stream(ask())))[1].usage.output_tokens == 1000


async def test_a_configured_price_comes_before_the_providers_figure(lab, provider):
    lab.configure('providers.openai.prices."*" = { input = 1, output = 1 }')
    await lab.worker()
    provider.then(Http(chat(REASONED | {"cost": 9})[1]))
    assert (await (await lab.client()).request(ask())).usage.cost_usd == pytest.approx(0.0102)


@pytest.mark.parametrize(
    ("reply", "more", "dollars"),
    [
        (AN_HOUR, "", 0.60),
        (AN_HOUR, ", cache_write_1h = 5", 0.50),
        (message(cache_creation_input_tokens=100_000), "", 0.375),
        (message(input_tokens=1000, server_tool_use={"web_search_requests": 2}), "", 0.023),
    ],
)
async def test_configured_prices_count_cache_writes_and_fees(lab, provider, reply, more, dollars):
    lab.configure(f'providers.anthropic.prices."*" = {{ input = 3, output = 15{more} }}')
    await lab.worker()
    provider.then(Http(reply[1]))
    result = await (await lab.client()).request(ask(api=MESSAGES), api=MESSAGES)
    assert result.usage.cost_usd == pytest.approx(dollars)


@pytest.mark.parametrize("model", ["deepseek-r1:8b", "mistral-small-latest", "gpt-oss-120b"])
async def test_an_open_model_has_no_list_price_on_one_s_own_server(lab, provider, model):
    lab.configure(f'providers.home = {{ base_url = "{provider.openai_url}", models = ["*"] }}')
    await lab.worker()
    assert (await (await lab.client()).request(ask(model=model))).usage.cost_usd is None


async def test_max_cost_counts_the_reasoning(lab, worker, provider):
    provider.script = lambda _: Http(chat(REASONED)[1])
    lines = [json.dumps({"id": str(number), "body": ask(str(number))}) for number in range(100)]
    (lab.folder / "in.jsonl").write_text("\n".join(lines))
    ran = await lab.cli("batch", "in.jsonl", "-o", "out.jsonl", "--max-cost", "0.2", "--json")
    assert json.loads(ran.out)["stopped"] == "max_cost"
    assert provider.calls == 10


def first_short_and_then(usage, provider):
    """Slow answers, so that many calls could be in flight together."""

    async def script(_asked):
        first = provider.calls == 1
        await asyncio.sleep(0.05)
        return Http(chat({"prompt_tokens": 10, "completion_tokens": 1} if first else usage)[1])

    return script


@pytest.mark.parametrize("limit", [{"max_tokens": 10_000}, {}], ids=["max_tokens", "no limit"])
@pytest.mark.parametrize("cap", ["--max-cost", "a budget"])
async def test_a_cap_holds_though_the_first_answer_is_short(lab, provider, cap, limit):
    lab.configure("namespaces.default.budget_usd = 0.1" * (cap == "a budget"))
    await lab.worker()
    provider.script = first_short_and_then({"completion_tokens": 10_000}, provider)  # 2 cents
    bodies = (ask(str(number), model=MINI, **limit) for number in range(300))
    lines = [json.dumps({"id": str(number), "body": body}) for number, body in enumerate(bodies)]
    (lab.folder / "in.jsonl").write_text("\n".join(lines))
    options = ("--max-cost", "0.1") * (cap == "--max-cost")
    ran = await lab.cli("batch", "in.jsonl", "-o", "out.jsonl", "--json", *options)
    assert provider.calls == 6
    assert json.loads(ran.out)["answered"] == 6


async def test_a_job_s_cap_counts_a_lost_call_and_refuses_no_other_caller(lab, provider):
    lab.configure('providers.openai.prices."*".input = 50000')  # a dollar an answer
    await lab.worker()
    provider.then(Say("first"), Drop())
    lines = [json.dumps({"id": str(number), "body": ask(str(number))}) for number in range(5)]
    (lab.folder / "in.jsonl").write_text("\n".join(lines))
    options = ("--max-cost", "3", "--concurrency", "1")
    ran = await lab.cli("batch", "in.jsonl", "-o", "out.jsonl", "--json", *options)
    assert json.loads(ran.out)["stopped"] == "max_cost"
    assert provider.calls == 3
    assert (await (await lab.client()).request(ask("2"))).cache.outcome == "miss"
