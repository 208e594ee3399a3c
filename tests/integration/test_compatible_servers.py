"""Any compatible server can be configured, and what its clients send is read."""

import json
import re
from pathlib import Path

import pytest
import zstandard
from aiohttp import web

from resay import ConfigError
from resay.core.telemetry import health
from resay.testing import Http
from tests.support.bodies import CHAT, MESSAGES, ask, completion
from tests.support.keys import key_of

PAGE = (Path(__file__).parents[2] / "docs/how-to/providers.md").read_text()
DOCUMENTED = dict(re.findall(r"^## (.+)\n(?:(?!##).*\n)*?```toml\n([^`]+)```", PAGE, re.M))


@pytest.fixture
async def server(lab):
    """It answers any path, and keeps the requests in `seen`."""

    async def answer(request):
        runner.seen.append(request)
        await request.read()
        return web.json_response(completion({"content": "4"}))

    runner = Runner(web.Server(answer))
    await runner.setup()
    lab.stack.push_async_callback(runner.cleanup)
    runner.seen, runner.url = (
        [],
        f"http://127.0.0.1:{await health.listen(runner, '127.0.0.1', 0, '')}",
    )
    return runner


class Runner(web.ServerRunner):
    """Unlike its base, it can take attributes."""


async def sent_with(lab, server, settings, api=CHAT, headers=None, **env):
    lab.configure(f"[providers.other]\napi_key_env = 'KEY'\n{settings}".replace("URL", server.url))
    await lab.worker(KEY="the-key", **env)
    await (await lab.client()).request(ask(api=api), api=api, provider="other", headers=headers)
    return server.seen[0]


@pytest.mark.parametrize(
    ("settings", "path"),
    [
        (
            "base_url = 'URL/deployments/d?api-version=1'",
            "/deployments/d/chat/completions?api-version=1",
        ),
        (
            "base_url = 'URL/v1/?a=1'\nquery = { b = 'x&y é' }",
            "/v1/chat/completions?a=1&b=x%26y+%C3%A9",
        ),
    ],
)
async def test_the_path_goes_before_the_query(lab, server, settings, path):
    assert (await sent_with(lab, server, settings)).raw_path == path


@pytest.mark.parametrize(
    ("api", "header", "value", "absent"),
    [
        (CHAT, "api-key", "the-key", "authorization"),
        (MESSAGES, "Authorization", "Bearer the-key", "x-api-key"),
    ],
)
async def test_the_key_goes_in_the_header_that_is_named(lab, server, api, header, value, absent):
    sent = await sent_with(lab, server, f"base_url = 'URL'\nauth_header = '{header}'", api)
    assert sent.headers[header] == value
    assert absent not in sent.headers


async def test_headers_are_sent_and_beta_features_add_up(lab, server):
    settings = """base_url = 'URL'
    headers = { X-Title = 'evals', OpenAI-Beta = 'a' }
    headers_env = { X-Secret = 'SECRET' }"""
    sent = await sent_with(lab, server, settings, headers={"openai-beta": "b"}, SECRET="hush")
    assert sent.headers["x-title"] == "evals"
    assert sent.headers["x-secret"] == "hush"
    assert sent.headers["openai-beta"] == "a,b"


@pytest.mark.parametrize(
    ("setting", "in_key"),
    [
        ("query = { a = 'b' }", True),
        ("headers = { a = 'b' }", True),
        ("headers_env = { a = 'B' }", False),
        ("auth_header = 'a'", False),
    ],
)
def test_only_what_can_change_an_answer_is_in_the_key(lab, setting, in_key):
    before = key_of(ask(), settings=lab.settings())
    lab.configure(f"providers.openai.{setting}")
    assert (key_of(ask(), settings=lab.settings()) != before) == in_key


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ('headers = { a = "hush\\nb: c" }', "headers.a must be one line"),
        ("headers = { 'a b' = 'hush' }", "headers must name a header"),
        ("headers = { A = 'hush', a = 'hush' }", "one name twice"),
        ("headers = { Content-Length = 'hush' }", "resay sets itself"),
        ("headers = 'a: hush'", "a table of text"),
        ("query = { a = 1, b = 'hush' }", "a table of text"),
        ("headers_env = { a = 'sk-hush' }", "the name of a variable"),
        ("auth_header = 'Bearer hush'", "auth_header must name a header"),
    ],
)
def test_a_bad_setting_is_named_and_its_value_is_not(lab, setting, named):
    lab.configure(f"providers.openai.{setting}")
    with pytest.raises(ConfigError, match=named) as raised:
        lab.settings()
    assert "hush" not in str(raised.value)


async def test_only_a_worker_needs_a_secret_header_and_no_caller_sees_it(lab, provider):
    lab.configure("providers.openai.headers_env = { a = 'SECRET' }")
    gateway, ran = await lab.gateway(), await lab.cli("worker")
    assert ran.code == 2
    assert "headers_env.a names SECRET" in ran.err
    await lab.worker(SECRET="Bearer hush-hush-hush")
    provider.then(Http({"error": {"message": "hush-hush-hush is wrong"}}, 400))
    assert json.loads((await gateway.post(ask())).said)["error"]["message"] == "[key] is wrong"


@pytest.mark.parametrize("header", ["OpenAI-Organization", "OpenAI-Project"])
async def test_a_callers_account_header_gets_a_warning(lab, gateway, provider, header, caplog):
    reply = await gateway.post(ask(), {header: "org-1"})
    assert "providers.<name>.headers" in reply.headers["x-resay-warning"]
    assert header.lower() not in provider.requests[0].headers
    assert "header dropped" in caplog.text
    lab.configure(f"providers.openai.headers = {{ {header} = 'org-1' }}")
    reply = await (await lab.gateway()).post(ask(), {header: "org-1"})
    assert "x-resay-warning" not in reply.headers


@pytest.mark.parametrize(("size", "status"), [(10, 200), (500_000, 200), (50_000_000, 413)])
async def test_a_zstd_body_is_read_within_the_limit(lab, worker, size, status):
    gateway = await lab.gateway(RESAY_MAX_REQUEST_BYTES="1000000")
    packed = zstandard.compress(json.dumps(ask("a" * size)).encode())
    headers = {"content-type": "application/json", "content-encoding": "zstd"}
    async with lab.http.post(
        f"{gateway.url}/v1/chat/completions", data=packed, headers=headers
    ) as reply:
        assert reply.status == status
        assert reply.content_type == "application/json"


async def test_batch_lines_need_no_url_and_may_share_one_model(lab, worker, provider):
    bodies = [
        {"messages": ask()["messages"]},
        {"model": "mistral-embed", "input": "a"},
        {"model": "gpt-4o-mini", "input": "a"},
        {"model": "m", "prompt": "a"},
        {"model": "m", "question": "a"},
    ]
    lines = [json.dumps({"custom_id": str(n), "body": body}) for n, body in enumerate(bodies)]
    (lab.folder / "in.jsonl").write_text("\n".join(lines))
    ran = await lab.cli("batch", "in.jsonl", "-o", "out.jsonl", "--model", "mistral-small")
    assert "line 5: The request is not valid: it has no url" in ran.err
    assert {(asked.path, asked.body["model"]) for asked in provider.requests} == {
        ("/v1/chat/completions", "mistral-small"),
        ("/v1/embeddings", "mistral-embed"),
        ("/v1/responses", "gpt-4o-mini"),
        ("/v1/completions", "m"),
    }


@pytest.mark.parametrize(
    ("name", "path", "header"),
    [
        ("Azure", "/openai/v1/chat/completions", "api-key"),
        ("OpenRouter", "/api/v1/chat/completions", "authorization"),
        ("Gemini", "/v1beta/openai/chat/completions", "authorization"),
        ("Mistral", "/v1/chat/completions", "authorization"),
        ("Groq", "/openai/v1/chat/completions", "authorization"),
        ("vLLM", "/v1/chat/completions", "authorization"),
        ("Ollama", "/v1/chat/completions", "user-agent"),
    ],
)
async def test_the_manuals_settings_send_a_request_as_each_server_wants_it(
    lab, server, name, path, header
):
    lab.configure(re.sub(r'https?://[^/"]+', server.url, DOCUMENTED[name]))
    await lab.worker(**dict.fromkeys(re.findall(r'api_key_env = "(\w+)"', PAGE), "the-key"))
    provider = re.search(r"\[providers\.([\w-]+)\]", DOCUMENTED[name])[1]
    await (await lab.client()).request(ask(), provider=provider)
    assert server.seen[0].raw_path == path
    assert header in server.seen[0].headers
