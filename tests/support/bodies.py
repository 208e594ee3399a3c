"""Request bodies, and one tool loop for all the conversational APIs."""

import asyncio
import json
import re
import secrets

from resay.protocol.apis import APIS
from resay.protocol.apis.base import ToolOutput
from resay.testing import Say

CHAT, RESPONSES, MESSAGES = "openai.chat", "openai.responses", "anthropic.messages"
EMBEDDINGS, COMPLETIONS = "openai.embeddings", "openai.completions"
GEMINI, CONVERSE = "google.generate_content", "aws.converse"
GEMINI_EMBED, GEMINI_EMBEDS = "google.embed_content", "google.batch_embed_contents"
AT_BEDROCK = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
CONVERSATIONAL = [CHAT, RESPONSES, MESSAGES]
_ASKED_AS = {
    "anthropic.count_tokens": MESSAGES,
    "openai.input_tokens": RESPONSES,
    "openai.compact": RESPONSES,
    "google.count_tokens": GEMINI,
    "cohere.rerank": "vllm.rerank",
}

PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}


def tool(name="get_tide", description="The next high tide", api=CHAT):
    return APIS[api].tool_definition(name, description, PORT)


def ask(text="ping", api=CHAT, **more):
    messages = [{"role": "user", "content": text}]
    body = {
        CHAT: {"model": "gpt-4o-mini", "messages": messages},
        RESPONSES: {"model": "gpt-4o-mini", "input": messages},
        MESSAGES: {"model": "claude-sonnet-4-5", "max_tokens": 100, "messages": messages},
        EMBEDDINGS: {"model": "text-embedding-3-small", "input": text},
        GEMINI: {"model": "gemini-2.5-flash", "contents": [said_to_gemini(text)]},
        COMPLETIONS: {"model": "gpt-3.5-turbo-instruct", "prompt": text},
        CONVERSE: {
            "model": AT_BEDROCK,
            "messages": [{"role": "user", "content": [{"text": text}]}],
        },
        GEMINI_EMBED: {"model": "gemini-embedding-001", "content": said_to_gemini(text)},
        GEMINI_EMBEDS: {
            "model": "gemini-embedding-001",
            "requests": [{"content": said_to_gemini(text)}],
        },
        "openai.moderations": {"input": text},
        "vllm.rerank": {"model": "reranker", "query": text, "documents": ["ebb", "flood"]},
    }[_ASKED_AS.get(api, api)]
    return body | more


def said_to_gemini(text):
    return {"role": "user", "parts": [{"text": text}]}


def route_of(api, body=None):
    """At a gateway, or at the scripted provider."""
    route = APIS[api].route
    return APIS[api].url("", body or ask(api=api)) if "{" in route else route


def with_tool(text="ping", api=CHAT, **more):
    tools = {"tools": [tool(api=api)]}
    return ask(text, api, **({"toolConfig": tools} if api == CONVERSE else tools), **more)


def completion(message, finish_reason="stop", **more):
    """A chat answer with one choice."""
    choice = {"index": 0, "message": {"role": "assistant", **message}}
    return {
        "object": "chat.completion",
        "choices": [choice | {"finish_reason": finish_reason}],
    } | more


def function_call(name="get_tide", arguments="{}", **more):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **more}


def text_of(result):
    return result.text


def continued(body, result, output=lambda call: "14:10", reverse=False):
    """The next request of a tool loop."""
    api = APIS[result.api]
    outputs = [ToolOutput(id, output(call)) for id, call in result.tool_calls.items()]
    added = api.follow_up(result.body, outputs[::-1] if reverse else outputs)
    return body | {api.history_field: body[api.history_field] + added}


async def tool_loop(sender, body, api=CHAT, **how):
    """Run to the model's last word, and give every step's result."""
    results = [await sender.request(body, api=api)]
    while results[-1].tool_calls:
        body = continued(body, results[-1], **how)
        results.append(await sender.request(body, api=api))
    return results


def outcomes(results):
    return [result.cache.outcome for result in results]


def all_ids(results):
    return [id for result in results for id in result.tool_calls]


def with_first_ids(answer):
    """A hit without the tags by which the ids of a response and of its items are renewed."""
    return json.loads(re.sub(r"_ri-[A-Za-z0-9]{13}", "_", json.dumps(answer)))


async def ask_many(client, count, text="", **more):
    """The results of so many different requests, all sent at once."""
    bodies = (ask(f"{text}{number}", **more) for number in range(count))
    return await asyncio.gather(*(client.request(body, check=False) for body in bodies))


def bulky(size):
    """A script whose answers all differ, and hardly compress: each takes over `size` bytes."""
    return lambda _asked: Say(secrets.token_hex(size))
