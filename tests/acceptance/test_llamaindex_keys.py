"""`prepare_params` on LlamaIndex's real messages and tools."""

import sys

import pytest
from llama_index.core.base.llms import types
from llama_index.core.llms import ChatMessage
from llama_index.core.tools import FunctionTool
from llama_index.llms.openai.utils import from_openai_message, to_openai_message_dicts
from openai.types.chat import ChatCompletionMessage

from resay.adapters.llamaindex import prepare_params
from tests.support.bodies import ask, function_call, text_of
from tests.support.keys import key_of
from tests.support.lab import run_program

PING = ChatMessage(role="user", content="ping")
PNG = b"\x89PNG\r\n\x1a\n" + bytes(16)


def make(name="get_tide", description="The next high tide", kind=str, time="14:10"):
    def look_up(port: kind):
        return time

    return FunctionTool.from_defaults(look_up, name=name, description=description)


def body(*messages, **params):
    return prepare_params(messages or [PING], model="gpt-4o-mini", **params)


def key(**params):
    return key_of(body(**params))


def test_what_the_model_would_see_moves_the_key():
    keys = [
        key(),
        key(tools=[make()]),
        key(tools=[make("get_wind")]),
        key(tools=[make(description="The next low tide")]),
        key(tools=[make(kind=int)]),
        key(tools=[make()], tool_choice="required"),
        key(seed=1),
        key(stop=["END"]),
        key(response_format={"type": "json_object"}),
        key(max_completion_tokens=50),
    ]
    assert len(set(keys)) == len(keys)


def test_tool_order_and_closures_do_not():
    assert key(tools=[make(), make("get_wind")]) == key(tools=[make("get_wind"), make()])
    assert key(tools=[make(time="14:10")]) == key(tools=[make(time=object())])


def test_without_tools_the_key_is_that_of_the_messages():
    assert key() == key(tools=[]) == key_of(ask())


def test_a_tools_function_is_never_read():
    class Guarded(FunctionTool):
        def __getattribute__(self, name):
            assert name in ("metadata", "_metadata", "__class__"), name
            return super().__getattribute__(name)

    tool = make()
    tool.__class__ = Guarded
    assert body(tools=[tool])["tools"] == [make().metadata.to_openai_tool()]


async def test_a_tool_loop_shares_its_entries_with_plain_chat(client, provider):
    tool = make()
    first = await client.request(body(tools=[tool]))
    chat = await client.request(ask(tools=[tool.metadata.to_openai_tool()]))
    assert (chat.cache.outcome, chat.cache.key) == ("hit", first.cache.key)

    for result in (first, chat):
        reply = ChatCompletionMessage(**result.body["choices"][0]["message"])
        ((id, call),) = result.tool_calls.items()
        output = str(tool(**call.arguments))
        answer = ChatMessage(role="tool", content=output, additional_kwargs={"tool_call_id": id})
        history = (PING, from_openai_message(reply, ["text"]), answer)
        assert text_of(await client.request(body(*history, tools=[tool]))) == "The tool says: 14:10"
    assert provider.calls == 2


def test_messages_are_what_llamaindex_itself_sends():
    text, call = types.TextBlock, types.ToolCallBlock
    media = [
        text(text="look"),
        types.ImageBlock(url="https://example.com/a.png", detail="low"),
        types.ImageBlock(image=PNG),
        types.AudioBlock(audio=b"\xff\xfb\x90\x00", format="mp3"),
        types.DocumentBlock(data=b"%PDF-1.4", document_mimetype="application/pdf", title="a"),
    ]
    calling = [
        types.ThinkingBlock(content="hm"),
        call(tool_call_id="c1", tool_name="get_tide", tool_kwargs={"port": "Å"}),
    ]
    messages = [
        ChatMessage(role="system", blocks=[text(text="a"), text(text="b")]),
        ChatMessage(role="user", blocks=media, additional_kwargs={"note": object()}),
        ChatMessage(role="assistant", blocks=calling),
        ChatMessage(role="tool", content="14:10", additional_kwargs={"tool_call_id": "c1"}),
        ChatMessage(role="assistant", additional_kwargs={"tool_calls": [function_call(id="c2")]}),
    ]
    assert body(*messages)["messages"] == to_openai_message_dicts(messages)


def test_calls_kept_as_the_sdks_objects_become_json():
    reply = ChatCompletionMessage(role="assistant", tool_calls=[function_call(id="c1")])
    message = ChatMessage(role="assistant", additional_kwargs={"tool_calls": reply.tool_calls})
    assert body(message)["messages"][0]["tool_calls"] == [function_call(id="c1")]


@pytest.mark.parametrize(
    ("messages", "params", "why"),
    [
        ([PING], {"seed": lambda: 1}, "body.seed is a function"),
        ([PING], {"tools": [print]}, r"tools\[0\] is a builtin"),
        (["ping"], {}, "give a ChatMessage"),
        ([ChatMessage(blocks=[types.VideoBlock(video=b"\0\1")])], {}, "VideoBlock"),
        ([ChatMessage(blocks=[types.ImageBlock(path=__file__)])], {}, "without its bytes"),
    ],
)
def test_what_cannot_be_sent_raises(messages, params, why):
    with pytest.raises((TypeError, ValueError), match=why):
        body(*messages, **params)


async def test_the_adapter_does_not_import_llamaindex():
    check = "import sys, resay.adapters.llamaindex; print('llama_index' in sys.modules)"
    assert (await run_program(sys.executable, "-c", check)).out == "False\n"
