"""The APIs beside chat, other clients' paths, and routes that are passed on uncached."""

import pytest
from aiohttp import web
from anthropic import AsyncAnthropic
from openai import AsyncAzureOpenAI, AsyncOpenAI, NotFoundError

from resay.core.telemetry import health
from resay.protocol.apis import APIS
from resay.testing import Events, Http
from tests.support.bodies import COMPLETIONS, MESSAGES, ask, continued, outcomes, with_tool


async def test_every_api_misses_once_and_then_hits(anywhere, provider):
    bedrock = f'providers.bedrock = {{ base_url = "{provider.url}", cloud = "bedrock" }}'
    gateway, client = await anywhere(bedrock)
    for calls, api in enumerate(APIS, 1):
        reply = await gateway.post(ask(api=api), api=api)
        result = await client.request(ask(api=api), api=api)
        assert (api, reply.headers["x-resay-cache"], result.cache.outcome) == (api, "miss", "hit")
        assert provider.calls == calls
        assert not APIS[api].free or result.usage.cost_usd == 0
    provider.script = lambda _asked: Http({})
    for api in ("anthropic.count_tokens", "openai.compact", "openai.moderations", "cohere.rerank"):
        provider.then(Http({}))
        assert (await client.request(ask("new", api), api=api)).cache.reason == "empty"


async def test_the_tokens_of_a_history_with_our_ids_are_counted_with_the_provider_s(
    client, provider
):
    body, counts = with_tool(api=MESSAGES), []
    for _ in range(2):
        later = continued(body, await client.request(body, api=MESSAGES))
        counts.append(await client.request(later, api="anthropic.count_tokens"))
    assert outcomes(counts) == ["miss", "hit"]
    assert provider.requests[-1].body["messages"][1]["content"][0]["id"].startswith("toolu_")


@pytest.mark.filterwarnings("ignore::DeprecationWarning:tests")  # the SDK's, of this API
async def test_completions_keep_each_prompt_s_text_and_logprobs_through_a_stream(gateway, provider):
    def chunk(index, text, reason=None):
        logprobs = {"tokens": [text], "top_logprobs": [{"index": -1}]}
        choice = {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}
        return {"object": "text_completion", "choices": [choice]}

    chunks = [chunk(0, "a"), chunk(1, "b", "stop"), chunk(0, "c", "length")]
    usage = {"prompt_tokens": 2, "completion_tokens": 3, "total_tokens": 5}
    provider.then(Events([*chunks, {"choices": [], "usage": usage}, b"data: [DONE]\n\n"]))
    body = ask(["one", "two"], COMPLETIONS, logprobs=1)
    async with AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="-") as sdk:
        live, again = [
            [
                each.choices[0].text
                async for each in await sdk.completions.create(**body, stream=True)
            ]
            for _ in range(2)
        ]
        plain = await sdk.completions.create(**body)
    assert (live, again) == (["a", "b", "c"], ["ac", "b"])
    assert [(each.text, each.finish_reason) for each in plain.choices] == [
        ("ac", "length"),
        ("b", "stop"),
    ]
    assert plain.choices[0].logprobs.top_logprobs == [{"index": -1}] * 2
    assert plain.usage.total_tokens == 5
    assert provider.calls == 1


async def test_at_azure_s_paths_the_deployment_is_the_model(lab, worker, provider):
    gateway = await lab.gateway(RESAY_GATEWAY_KEY="of-the-caller")
    where = {"azure_endpoint": gateway.url, "api_key": "of-the-caller", "api_version": "2025-01-01"}
    for deployment in ("small", "large", "small"):
        async with AsyncAzureOpenAI(**where, azure_deployment=deployment) as sdk:
            await sdk.chat.completions.create(**ask())
    async with AsyncAzureOpenAI(**where) as sdk:
        await sdk.responses.create(model="medium", input="ping")
    assert [each.body["model"] for each in provider.requests] == ["small", "large", "medium"]


async def test_a_model_is_described_unless_strict_routing_would_refuse_it(lab, worker):
    lab.configure('[providers.anthropic]\nmodels = ["org/claude-*"]', strict_routing=True)
    gateway = await lab.gateway()
    async with (
        AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="-") as openai,
        AsyncAnthropic(base_url=gateway.url, api_key="-") as anthropic,
    ):
        assert (await openai.models.retrieve("org/claude-1")).owned_by == "anthropic"
        assert (await anthropic.models.retrieve("org/claude-1")).display_name == "org/claude-1"
        with pytest.raises(NotFoundError, match="No provider lists"):
            await openai.models.retrieve("typo")


@pytest.fixture
async def account():
    """A server that answers any route with what it was sent."""

    async def echo(request):
        seen = {"method": request.method, "path": request.raw_path, "id": "file-1"}
        headers = {name.lower(): value for name, value in request.headers.items()}
        seen |= {"size": len(await request.content.read()), "headers": headers}
        server.seen.append(seen)
        return web.json_response(seen, status=401 if "refused" in request.path else 201)

    runner = web.ServerRunner(server := web.Server(echo))
    await runner.setup()
    server.seen, server.url = (
        [],
        f"http://127.0.0.1:{await health.listen(runner, '127.0.0.1', 0, '')}",
    )
    yield server
    await runner.cleanup()


async def test_a_shared_gateway_passes_nothing_on_unless_it_is_told_to(lab, account):
    gateway = await lab.gateway(RESAY_OPENAI_BASE_URL=f"{account.url}/v1")
    async with AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="-") as sdk:
        with pytest.raises(NotFoundError, match=r"does not support POST '/v1/files'.*pass_through"):
            await sdk.files.create(file=b"text", purpose="batch")
    assert account.seen == []


async def test_pass_through_uses_the_provider_s_key_and_its_own_ids(lab, account):
    lab.configure("[providers.openai]\npass_through = true")
    keys = {"OPENAI_API_KEY": "sk-of-the-provider", "RESAY_GATEWAY_KEY": "of-the-caller"}
    gateway = await lab.gateway(RESAY_OPENAI_BASE_URL=f"{account.url}/v1", **keys)
    async with AsyncOpenAI(base_url=f"{gateway.url}/ns/a/v1", api_key="of-the-caller") as sdk:
        assert (await sdk.files.create(file=bytes(3_000_000), purpose="batch")).id == "file-1"
        await sdk.responses.retrieve("resp_ri-AAAAAAAAAAAAAfirst", starting_after=3)
    upload, stored = account.seen
    assert upload["size"] > 3_000_000
    assert upload["headers"]["authorization"] == "Bearer sk-of-the-provider"
    assert (stored["method"], stored["path"]) == (
        "GET",
        "/v1/responses/resp_first?starting_after=3",
    )

    async def get(path, key="of-the-caller", **headers):
        async with lab.http.get(gateway.url + path, headers={"api-key": key, **headers}) as reply:
            return reply.status, await reply.text()

    assert "sk-of-the-provider" not in (await get("/v1/refused"))[1]
    assert (await get("/v1/files", key="wrong"))[0] == 401
    assert (await get("/mode/only/v1/files"))[0] == 404
    assert (await get("/v1/files/..%2F..%2Fadmin"))[0] == 400
    assert (await get("/v1/files", **{"anthropic-version": "1"}))[0] == 404
    assert len(account.seen) == 3


async def serve(lab, handle):
    await (runner := web.ServerRunner(web.Server(handle))).setup()
    lab.stack.push_async_callback(runner.cleanup)
    return f"http://127.0.0.1:{await health.listen(runner, '127.0.0.1', 0, '')}"


@pytest.mark.parametrize("kept", ["at the provider", "under another path", "at another host"])
async def test_a_batch_s_results_come_through_the_gateway(lab, kept):
    keys_seen, line = [], {"custom_id": "a", "result": {"type": "expired"}}

    async def storage(request):
        keys_seen.append(request.headers.get("x-api-key", request.headers.get("authorization")))
        return web.json_response(line)

    async def anthropic(request):
        if not request.path.endswith(("/results", "/moved")):
            url = f"{request.url.origin()}/api/v1/messages/batches/b/results"
            return web.json_response({"id": "b", "results_url": url})
        if kept == "at the provider" or request.path.endswith("/moved"):
            return await storage(request)
        to = "moved" if kept == "under another path" else await serve(lab, storage)
        return web.Response(status=307, headers={"location": to})

    lab.configure("[providers.anthropic]\npass_through = true")
    keys = {"ANTHROPIC_API_KEY": "of-the-provider", "RESAY_GATEWAY_KEY": "of-the-caller"}
    gateway = await lab.gateway(
        RESAY_ANTHROPIC_BASE_URL=f"{await serve(lab, anthropic)}/api", **keys
    )
    caller = {"api_key": "of-the-caller", "default_headers": {"x-api-key": "of-the-caller"}}
    async with AsyncAnthropic(base_url=f"{gateway.url}/ns/a", **caller) as sdk:
        assert [each.custom_id async for each in await sdk.messages.batches.results("b")] == ["a"]
    assert keys_seen == [None if kept == "at another host" else "of-the-provider"]


async def test_under_resay_run_any_route_goes_on_with_the_program_s_key(project, account):
    code = "for _ in 'ab': print(post({}, '/images/generations')['headers']['authorization'])"
    ran = await project.run(code, OPENAI_BASE_URL=f"{account.url}/v1")
    assert ran.out == "Bearer sk-of-the-program\n" * 2, ran.err
    assert [each["path"] for each in account.seen] == ["/v1/images/generations"] * 2
    assert "2 requests on other routes went by uncached" in ran.err
