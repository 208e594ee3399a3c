"""Unchanged programs pay nothing on a second `resay run`, and replay with no key."""

import json
import sys

import pytest

from resay.cli.servers.install import install
from resay.testing import Say, default_script

PING = "[{'role': 'user', 'content': 'ping'}]"
SAID = ".choices[0].message.content"
AZURE = {
    "AZURE_OPENAI_ENDPOINT": "https://mine.openai.azure.com",
    "OPENAI_API_VERSION": "2025-01-01",
}
AT_AZURE = "mine.openai.azure.com/openai/deployments/small/{}?api-version=2025-01-01"
QUIET = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_OFFLINE": "1"}

# Each with the variables of its keys, and the URLs that it calls.
PROGRAMS = {
    "groq": (
        f"""
from groq import Groq
print(Groq().chat.completions.create(model="llama-3.3-70b-versatile", messages={PING}){SAID})
""",
        ["GROQ_API_KEY"],
        ["api.groq.com/openai/v1/chat/completions"],
    ),
    "mistralai": (
        f"""
import os
from mistralai.client import Mistral
client = Mistral(api_key=os.environ["MISTRAL_API_KEY"])
print(client.chat.complete(model="mistral-small-latest", messages={PING}){SAID})
events = client.chat.stream(model="mistral-small-latest", messages={PING})
print("".join(each.data.choices[0].delta.content or "" for each in events))
""",
        ["MISTRAL_API_KEY"],
        ["api.mistral.ai/v1/chat/completions"] * 2,
    ),
    "AzureOpenAI": (
        f"""
from langchain_openai import AzureOpenAIEmbeddings
from openai import AzureOpenAI
print(AzureOpenAI().chat.completions.create(model="small", messages={PING}){SAID})
print(AzureOpenAIEmbeddings(model="small", check_embedding_ctx_length=False).embed_query("ping"))
""",
        ["AZURE_OPENAI_API_KEY"],
        [AT_AZURE.format("chat/completions"), AT_AZURE.format("embeddings")],
    ),
    "LiteLLM": (
        f"""
import asyncio, litellm
for model in ("gemini/gemini-2.5-flash", "openrouter/qwen/qwen3-8b"):
    print(litellm.completion(model, {PING}){SAID})
print(asyncio.run(litellm.acompletion("deepseek/deepseek-chat", {PING})){SAID})
""",
        ["GEMINI_API_KEY", "OPENROUTER_API_KEY", "DEEPSEEK_API_KEY"],
        [
            "generativelanguage.googleapis.com/v1beta/models/gemini-2.5-flash:generateContent",
            "openrouter.ai/api/v1/chat/completions",
            "api.deepseek.com/beta/chat/completions",
        ],
    ),
    "base URL in code": (
        f"""
import os, openai
key = os.environ["TOGETHER_API_KEY"]
client = openai.OpenAI(base_url="https://api.together.xyz/v1", api_key=key)
print(client.chat.completions.create(model="Qwen/Qwen3-8B", messages={PING}){SAID})
""",
        ["TOGETHER_API_KEY"],
        ["api.together.xyz/v1/chat/completions"],
    ),
}


async def pays_once_and_replays(project, internet, command, keys, urls, **env):
    async def run(*options, **more):
        ran = await project.resay("run", *options, "--", *command, **QUIET, **env, **more)
        assert ran.code == 0, ran.out + ran.err
        return ran.out

    own = {name: f"key-of-{name}" for name in keys}
    first = await run(**own)
    assert await run("--record", "run.json", **own) == first
    project.cache_file.unlink()
    (project.folder / ".env").unlink(missing_ok=True)
    assert await run("--replay", "run.json") == first
    assert "answer 0" in first
    assert internet.urls == urls
    assert all("key-of-" in str(each.headers) for each in internet.seen)
    recording = (project.folder / "run.json").read_text()
    assert "key-of-" not in recording
    # A header that a common SDK adds by itself is known to be harmless.
    keyed = {name for step in json.loads(recording)["steps"] for name in step.get("headers", ())}
    assert keyed <= {"query-api-version"}


@pytest.mark.parametrize("name", PROGRAMS)
async def test_a_python_program(project, internet, name):
    code, keys, urls = PROGRAMS[name]
    await pays_once_and_replays(
        project, internet, (sys.executable, "-c", code), keys, urls, **AZURE
    )


async def test_a_dotenv_project(project, internet):
    lines = "OPENAI_BASE_URL=https://llm.corp.test/v1\nOPENAI_API_KEY=key-of-the-project\n"
    (project.folder / ".env").write_text(lines)
    code = f"""
import dotenv, openai
dotenv.load_dotenv(".env")
print(openai.OpenAI().chat.completions.create(model="qwen3", messages={PING}){SAID})
"""
    urls = ["llm.corp.test/v1/chat/completions"]
    await pays_once_and_replays(project, internet, (sys.executable, "-c", code), [], urls)


SMOLAGENT = """
from smolagents import OpenAIServerModel, ToolCallingAgent, tool

@tool
def get_tide(port: str) -> str:
    \"""The next high tide.

    Args:
        port: Its name.
    \"""
    return "14:10"

agent = ToolCallingAgent([get_tide], OpenAIServerModel("gpt-4o-mini"), verbosity_level=-1)
print(agent.run("High tide in Brest?"))
"""


async def test_smolagents_tool_calling_agent(project, internet):
    project.provider.script = default_script
    project.provider.then(
        Say(calls=[("get_tide", {"port": "Brest"})]),
        Say(calls=[("final_answer", {"answer": "answer 0"})]),
    )
    (project.folder / "agent.py").write_text(SMOLAGENT)
    command, urls = (sys.executable, "agent.py"), ["api.openai.com/v1/chat/completions"] * 2
    await pays_once_and_replays(project, internet, command, ["OPENAI_API_KEY"], urls)


NODE = f"""
import https from "node:https";
import {{ AzureOpenAI }} from "openai";

const body = {{ model: "small", messages: {PING} }};
console.log((await new AzureOpenAI().chat.completions.create(body)){SAID});

const headers = {{ authorization: `Bearer ${{process.env.XAI_API_KEY}}` }};
const url = "https://api.x.ai/v1/chat/completions";
const request = new Request(url, {{ method: "POST", headers, body: JSON.stringify(body) }});
console.log((await (await fetch(request)).json()){SAID});
https.request(url, {{ method: "POST", headers }}, async (reply) => {{
  console.log(JSON.parse((await reply.toArray()).join("")){SAID});
}}).end(JSON.stringify(body));
"""


@pytest.mark.parametrize("version", [20, 22])
async def test_a_node_program(project, internet, agent_project, version):
    prefix = await install("node" if version == 22 else f"node{version}", f"nodejs {version}.*")
    (program := agent_project / "azure.mjs").write_text(NODE)
    urls = [AT_AZURE.format("chat/completions"), *["api.x.ai/v1/chat/completions"] * 2]
    keys = ["AZURE_OPENAI_API_KEY", "XAI_API_KEY"]
    await pays_once_and_replays(
        project, internet, (prefix / "bin/node", program), keys, urls, **AZURE
    )
