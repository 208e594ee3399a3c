"""Under `resay run`, a call goes where it would have gone, with its own key and headers."""

import json
import sys

import pytest

from resay.testing import ScriptedProvider
from tests.support.project import ASK, counting

AZURE = "https://mine.openai.azure.com/openai/deployments/small"


def say_at(base, text="ping", **more):
    return f"print(say({text!r}, at={ {'base': base, **more}!r}))\n"


async def test_each_address_gets_its_own_call_once(project, internet):
    bases = [
        *("https://api.openai.com/v1", "https://api.groq.com/openai/v1", "https://api.x.ai/v1"),
        *("https://openrouter.ai/api/v1", "https://api.deepseek.com", "http://gpu.test:8000/v1"),
    ]
    code = "".join(map(say_at, bases)) + say_at(AZURE, route="/chat/completions?api-version=1")
    first, second = [await project.run(code, OPENAI_API_KEY="sk-of-resay") for _ in range(2)]
    assert first.out == second.out == "".join(f"answer {n}\n" for n in range(7)), first.err
    assert internet.urls == [
        *(f"{each.partition('://')[2]}/chat/completions" for each in bases),
        "mine.openai.azure.com/openai/deployments/small/chat/completions?api-version=1",
    ]
    assert {each.headers["authorization"] for each in internet.seen} == {"Bearer sk-of-the-program"}
    assert json.loads(internet.seen[-1].body)["model"] == "gpt-4o-mini"
    assert "api.groq.com (1), api.x.ai (1)" in second.err
    assert [each["host"] for each in (await project.shown())["steps"]][1] == "api.groq.com"


async def test_an_address_has_the_same_keys_in_a_variable_and_in_code(project):
    await project.run('say("ping")')
    in_code = await project.run(say_at(project.provider.openai_url), OPENAI_BASE_URL=None)
    assert (in_code.out, project.provider.calls) == ("answer 0\n", 1)


async def test_two_variables_each_keep_their_server_and_no_other_is_set(project):
    async with ScriptedProvider(counting()) as other:
        code = say_at("OPENAI_BASE_URL") + say_at("OPENAI_API_BASE")
        code += "print([name for name in os.environ if name.startswith('OPENAI_')])"
        ran = await project.run(code, OPENAI_API_BASE=other.openai_url)
    assert (project.provider.calls, other.calls) == (1, 1)
    assert ran.out.endswith("['OPENAI_BASE_URL', 'OPENAI_API_BASE']\n")


@pytest.mark.parametrize("how", ["--host", ".env", "settings", "variable"])
async def test_a_private_host_is_read_once_it_is_named(project, internet, how):
    code, options, env = say_at(base := "https://llm.test/v1"), (), {}
    unnamed = await project.run(code)
    assert "add it with --host: llm.test\n" in unnamed.err
    if how == "--host":
        options = ("--host", "llm.test")
    elif how == ".env":
        (project.folder / ".env").write_text(f'export OPENAI_BASE_URL="{base}"\r\n', "utf-8-sig")
    elif how == "settings":
        (project.folder / "resay.toml").write_text(f'providers.mine.base_url = "{base}"')
    else:
        env = {"AZURE_OPENAI_ENDPOINT": base}
    assert [(await project.run(code, *options, **env)).out for _ in "ab"] == ["answer 1\n"] * 2
    assert internet.urls == ["llm.test/v1/chat/completions"] * 2


async def test_an_address_in_the_settings_replaces_only_the_maker_s(project, internet):
    (project.folder / "key").write_text("sk-in-a-file")
    toml = '[providers.openai]\nbase_url = "https://corp.test/llm"\napi_key_file = "key"'
    (project.folder / "resay.toml").write_text(toml)
    code = "os.environ['PROGRAM_KEY'] = os.environ['OPENAI_API_KEY']\n"
    code += say_at("OPENAI_BASE_URL") + say_at("https://api.groq.com/openai/v1")
    code += "fetch('https://api.openai.com/v1/files?limit=1')"
    await project.run(code)
    assert [
        (each.host + each.path, each.headers.get("authorization")) for each in internet.seen
    ] == [
        ("corp.test/llm/chat/completions", "Bearer sk-in-a-file"),
        ("api.groq.com/openai/v1/chat/completions", None),
        ("corp.test/llm/files?limit=1", "Bearer sk-in-a-file"),
    ]


@pytest.mark.parametrize(("key", "used"), [("sk-2", {"sk-1", "sk-2"}), ("sk-mine", {"sk-mine"})])
async def test_a_pool_applies_only_to_its_own_keys(project, key, used):
    (project.folder / "resay.toml").write_text(
        '[[providers.openai.endpoints]]\napi_key_env = "TWO"'
    )
    await project.run(
        "for n in range(16): say(str(n))", OPENAI_API_KEY="sk-1", TWO="sk-2", PROGRAM_KEY=key
    )
    assert {each.headers["authorization"][7:] for each in project.provider.requests} == used


async def test_a_key_in_a_query_stays_there(project, internet):
    path = "/v1beta/models/gemini-2.5-flash:streamGenerateContent?alt=sse&key=mine"
    body = json.dumps({"contents": [{"parts": [{"text": "ping"}]}]}).encode()
    code = f"fetch('https://generativelanguage.googleapis.com{path}', {body})"
    for _ in range(2):
        await project.run(code, GEMINI_API_KEY="of-resay")
    [seen] = internet.seen
    assert seen.path == path
    assert "x-goog-api-key" not in seen.headers


async def test_headers_are_sent_on_and_count_unless_they_are_harmless_or_secret(project):
    async def calls_after(*options, **headers):
        ran = await project.run(say_at("OPENAI_BASE_URL", **headers), *options)
        assert (
            headers.items() <= project.provider.requests[-1].headers.items() or "1 hit" in ran.err
        )
        return project.provider.calls, ran.err

    assert (await calls_after(**{"x-portkey-provider": "a", "helicone-auth": "one"}))[0] == 1
    assert (await calls_after(**{"x-portkey-provider": "b"}))[0] == 2
    assert (await calls_after(**{"x-portkey-provider": "a", "traceparent": "00", "cookie": "c"}))[
        0
    ] == 2
    await calls_after(**{"x-session-id": "1"})
    assert "--ignore-field headers.x-session-id" in (await calls_after(**{"x-session-id": "2"}))[1]
    rule = ("--ignore-field", "headers.x-session-id")
    assert [(await calls_after(*rule, **{"x-session-id": n}))[0] for n in "34"] == [5, 5]
    assert not any("sha256" in str(each.headers) for each in project.provider.requests)


async def test_what_resay_would_refuse_goes_to_the_provider(project):
    code = (
        "print(post({'model': 'o3', 'input': 'ping', 'background': True}, '/responses')['status'])"
    )
    ran = await project.run(code)
    assert ran.out == "completed\n"
    assert "1 request on other routes went by uncached" in ran.err


CLIENTS = {
    "httpx with a transport": """
import httpx2
client = httpx2.Client(transport=httpx2.HTTPTransport(), trust_env=False)
print(client.post(URL, json=BODY).text)
""",
    "asynchronous httpx": """
import asyncio, httpx2
print(asyncio.run(httpx2.AsyncClient().post(URL, json=BODY)).text)
""",
    "aiohttp": """
import aiohttp, asyncio
async def main():
    async with aiohttp.ClientSession() as session, session.post(URL, json=BODY) as reply:
        print(await reply.text())
asyncio.run(main())
""",
    "gzip": """
import gzip
print(fetch(URL, gzip.compress(json.dumps(BODY).encode()), **{"content-encoding": "gzip"}))
""",
    "a resay that is in the program": """
import resay
with resay.cached():
    print(fetch(URL, json.dumps(BODY).encode()))
""",
}
URL = "https://api.mistral.ai/v1/chat/completions"
BODY = {"model": "mistral-small", "messages": [{"role": "user", "content": "ping"}]}


@pytest.mark.parametrize("client", [*CLIENTS, "no hook"])
async def test_each_kind_of_client_is_caught(project, internet, client):
    code = f"URL, BODY = {URL!r}, {BODY}\n" + CLIENTS.get(client, CLIENTS["asynchronous httpx"])
    python = (sys.executable, *["-I"] * (client == "no hook"))
    for _ in range(2):
        ran = await project.resay("run", "--", *python, "-c", ASK + code)
        assert "answer 0" in ran.out, ran.err
    assert internet.urls == [URL.removeprefix("https://")]


async def test_a_program_s_own_sitecustomize_still_runs(project):
    (project.folder / "site").mkdir()
    (project.folder / "site/sitecustomize.py").write_text("NAME = 'mine'")
    ran = await project.run("import sitecustomize; print(sitecustomize.NAME)", PYTHONPATH="site")
    assert ran.out == "mine\n"
