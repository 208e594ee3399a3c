"""What can change outside a request is cached only for a lifetime that the caller gives."""

import json

import pytest

from resay.testing import Http
from tests.support.bodies import CHAT, GEMINI, MESSAGES, RESPONSES, ask, completion, outcomes

URL = "https://example.org/chart.png"
HOUR = {"ttl_s": 3600}


def to_gemini(*parts):
    return GEMINI, ask(api=GEMINI, contents=[{"role": "user", "parts": list(parts)}])


def with_part(api, part):
    return api, ask([part], api)


REMOTE = {
    "chat image": with_part(CHAT, {"type": "image_url", "image_url": {"url": URL}}),
    "Mistral's document": with_part(CHAT, {"type": "document_url", "document_url": URL}),
    "OpenRouter's file": with_part(CHAT, {"type": "file", "file": {"file_data": URL}}),
    "Responses file": with_part(RESPONSES, {"type": "input_file", "file_url": URL}),
    "Messages image": with_part(MESSAGES, {"type": "image", "source": {"type": "url", "url": URL}}),
    "Gemini bucket": to_gemini({"file_data": {"file_uri": "gs://charts/brest.png"}}),
}
FIXED = {
    "a URL in the text": (CHAT, ask(URL)),
    "inline data": with_part(CHAT, {"type": "image_url", "image_url": {"url": "data:,a://b"}}),
    "an uploaded file": to_gemini(
        {"fileData": {"fileUri": "https://generativelanguage.googleapis.com/v1beta/files/a"}}
    ),
    "a schema's default": (CHAT, ask(response_format={"schema": {"default": {"image": URL}}})),
}


@pytest.mark.parametrize(("api", "body"), REMOTE.values(), ids=REMOTE)
async def test_content_behind_a_url_is_cached_only_with_a_lifetime(client, api, body):
    asked = (None, None, HOUR, HOUR, None)
    results = [await client.request(body, api=api, cache=cache) for cache in asked]
    assert outcomes(results) == ["bypass", "bypass", "miss", "hit", "bypass"]
    assert results[0].cache.reason == "remote_content"


async def test_a_url_with_escaped_slashes_is_found(lab, worker):
    message = json.dumps({"id": "1", "body": REMOTE["chat image"][1]}).replace("/", "\\/")
    await lab.publish(message.encode())
    assert (await lab.result())["cache"]["outcome"] == "bypass"


@pytest.mark.parametrize(("api", "body"), FIXED.values(), ids=FIXED)
async def test_a_url_that_nobody_fetches_is_cached(client, api, body):
    assert outcomes([await client.request(body, api=api) for _ in range(2)]) == ["miss", "hit"]


CITED = {"annotations": [{"type": "url_citation", "url": URL}]}
TEXT = {"type": "text", "text": "14:10"}
SAID = {"type": "message", "content": [TEXT | {"type": "output_text"}]}
GROUNDED = {"groundingMetadata": {"webSearchQueries": ["tide"]}}
SEARCHED = {
    "a citation": (CHAT, completion({"content": "14:10", **CITED})),
    "a list of sources": (CHAT, completion({"content": "14:10"}, citations=[URL])),
    "a search item": (RESPONSES, {"output": [{"type": "web_search_call"}, SAID]}),
    "a server's tool": (
        MESSAGES,
        {"content": [{"type": "server_tool_use"}, TEXT], "stop_reason": "end_turn"},
    ),
    "grounding": (
        GEMINI,
        {"candidates": [{"content": {"parts": [TEXT]}, "finishReason": "STOP", **GROUNDED}]},
    ),
}


@pytest.mark.parametrize(("api", "answer"), SEARCHED.values(), ids=SEARCHED)
async def test_an_answer_that_searched_is_cached_only_with_a_lifetime(
    client, provider, api, answer
):
    provider.script = lambda _: Http(answer)
    asked = (None, None, HOUR, HOUR, None)
    results = [await client.request(ask(api=api), api=api, cache=cache) for cache in asked]
    assert outcomes(results) == ["miss", "miss", "miss", "hit", "miss"]
    assert results[0].cache.reason == "provider_tools"


async def test_the_next_run_searches_again_and_a_recording_holds_the_answer(project):
    project.provider.script = lambda _: Http(SEARCHED["a citation"][1])
    program = f"print(say('Tide?'), say({REMOTE['chat image'][1]['messages'][0]['content']}))"
    await project.run(program)
    await project.run(program, "--record", "run.json")
    assert project.provider.calls == 4
    replayed = await project.run(program, "--replay", "run.json")
    assert (replayed.code, replayed.out) == (0, "14:10 14:10\n")
    assert project.provider.calls == 4
