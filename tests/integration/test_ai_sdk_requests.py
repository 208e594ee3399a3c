"""`"api": "ai-sdk"` through the queue, as a publisher in another language sends it."""

from resay.testing import Http
from tests.support.bodies import PORT, completion, function_call, with_tool

TIDE = {"type": "function", "name": "get_tide", "description": "The next high tide"}
FLAT = {
    "model": "gpt-4o-mini",
    "prompt": [{"role": "user", "content": [{"type": "text", "text": "ping"}]}],
    "tools": [TIDE | {"inputSchema": PORT}],
    "toolChoice": {"type": "auto"},
}


async def test_the_flat_shape_and_chat_share_an_entry_and_each_gets_its_own_shape(client, provider):
    flat = await client.request(FLAT, api="ai-sdk")
    chat = await client.request(with_tool())
    again = await client.request(FLAT, api="ai-sdk")

    assert [each.cache.outcome for each in (flat, chat, again)] == ["miss", "hit", "hit"]
    assert [asked.body for asked in provider.requests] == [with_tool(tool_choice="auto")]
    assert chat.body["object"] == "chat.completion"
    assert flat.tool_calls.keys().isdisjoint(again.tool_calls)
    for result in (flat, again):
        assert [part["toolCallId"] for part in result.body["content"]] == list(result.tool_calls)
        assert result.body["finishReason"]["unified"] == "tool-calls"


async def test_the_provider_gets_its_own_id_and_signature_back(client, provider):
    signed = function_call(id="call_1", extra_content={"google": {"thought_signature": "s"}})
    provider.then(Http(completion({"tool_calls": [signed]})))
    (call,) = (await client.request(FLAT, api="ai-sdk")).body["content"]

    common = {name: call[name] for name in ("toolCallId", "toolName")}
    common["providerOptions"] = call["providerMetadata"]
    output = {"type": "text", "value": "14:10"}
    history = [
        {"role": "assistant", "content": [{"type": "tool-call", "input": {}, **common}]},
        {"role": "tool", "content": [{"type": "tool-result", "output": output, **common}]},
    ]
    last = await client.request(FLAT | {"prompt": FLAT["prompt"] + history}, api="ai-sdk")

    assert call["toolCallId"] != "call_1"
    assert provider.requests[-1].body["messages"][1]["tool_calls"] == [signed]
    assert last.body["content"] == [{"type": "text", "text": "The tool says: 14:10"}]


async def test_an_unknown_option_gets_an_error_and_no_call(lab, worker, provider):
    await lab.publish({"id": "1", "api": "ai-sdk", "body": FLAT | {"minP": 0.1}})
    error = (await lab.result())["error"]
    assert (error["code"], provider.calls) == ("invalid_request", 0)
    assert "minP" in error["message"]
