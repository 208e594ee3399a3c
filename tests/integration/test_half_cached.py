"""Runs that begin with hits and then diverge, on the official SDKs and a strict provider."""

import anthropic
import openai
import pytest

from resay.testing import Say
from tests.support.bodies import MESSAGES, RESPONSES, with_tool

STEPS = 3  # of two calls each, before the last word
# Ways in which providers make ids; None is the scripted provider's own.
IDS = {
    "random": None,
    "repeated": lambda prefix, position: f"{prefix}{position}",
    "empty": lambda prefix, position: "",
}
REJECTED = (openai.BadRequestError, anthropic.BadRequestError)


def script(asked):
    if len(asked.results) == 2 * STEPS:
        return Say(" ".join(sorted(asked.results)))
    return Say(calls=[("get_tide", {"port": port}) for port in ("Brest", "Oban")])


class Chat:
    """A conversation as its SDK's users keep it. `spoil` changes an id or a signature."""

    def __init__(self, url, spoil=str):
        self.sdk = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused")
        self.body = with_tool()
        self.spoil = spoil

    async def step(self, output):
        """Ask once, answer each call with `output`, and give the text and the calls' ids."""
        said = (await self.sdk.chat.completions.create(**self.body)).choices[0].message
        ids = [call.id for call in said.tool_calls or []]
        results = [{"role": "tool", "tool_call_id": self.spoil(i), "content": output} for i in ids]
        self.body["messages"] += [said, *results]
        return said.content, ids


class Responses(Chat):
    def __init__(self, url, spoil=str):
        super().__init__(url, spoil)
        self.body = with_tool(api=RESPONSES, reasoning={"effort": "low"})

    async def step(self, output):
        said = await self.sdk.responses.create(**self.body)
        ids = [item.call_id for item in said.output if item.type == "function_call"]
        kind = "function_call_output"
        self.keep(said, [{"type": kind, "call_id": self.spoil(i), "output": output} for i in ids])
        return said.output_text, ids

    def keep(self, said, results):
        self.body["input"] += [*said.output, *results]


class PreviousResponse(Responses):
    def keep(self, said, results):
        self.body |= {"previous_response_id": said.id, "input": results}


class ItemReferences(Responses):
    def keep(self, said, results):
        references = [{"type": "item_reference", "id": item.id} for item in said.output]
        self.body["input"] += [*references, *results]


class SignedThinking:
    def __init__(self, url, spoil=str):
        self.sdk = anthropic.AsyncAnthropic(base_url=url, api_key="unused")
        self.body = with_tool(api=MESSAGES, thinking={"type": "adaptive"})
        self.spoil = spoil

    async def step(self, output):
        said = await self.sdk.messages.create(**self.body)
        ids = [block.id for block in said.content if block.type == "tool_use"]
        results = [
            {"type": "tool_result", "tool_use_id": self.spoil(i), "content": output} for i in ids
        ]
        self.body["messages"] += [
            {"role": "assistant", "content": said.content},
            {"role": "user", "content": results},
        ]
        return "".join(block.text for block in said.content if block.type == "text"), ids


WAYS = [Chat, Responses, PreviousResponse, ItemReferences, SignedThinking]


async def run(conversation, outputs):
    async with conversation.sdk:
        steps = [await conversation.step(output) for output in [*outputs, None]]
    return steps[-1][0], [id for _, ids in steps for id in ids]


@pytest.fixture(autouse=True)
def scripted(provider):
    provider.script = script


@pytest.mark.parametrize("ids", IDS)
async def test_a_run_that_diverges_after_two_hits_is_accepted(gateway, provider, ids):
    provider.make_id = IDS[ids] or provider.make_id
    for way in WAYS:
        url = f"{gateway.url}/ns/{way.__name__}"
        _, first_ids = await run(way(url), "abc")
        provider.calls = 0
        text, second_ids = await run(way(url), "axy")
        assert text == "a a x x y y"
        assert len({*first_ids, *second_ids}) == 4 * STEPS
        # Results for held calls whose ids are alike cannot be told apart, so they are bypassed.
        bypassed = ids == "empty" and way in (PreviousResponse, ItemReferences)
        assert provider.calls == (3 if bypassed else 2), way


@pytest.mark.parametrize("way", WAYS)
async def test_the_provider_rejects_a_result_with_another_id(provider, way):
    with pytest.raises(REJECTED, match="do not pair up"):
        await run(way(provider.url, spoil=lambda id: f"{id}x"), "abc")


@pytest.mark.parametrize("way", [PreviousResponse, ItemReferences])
async def test_the_provider_rejects_what_it_does_not_hold(provider, way):
    conversation = way(provider.url)
    conversation.body["store"] = False
    with pytest.raises(REJECTED, match="is not stored here"):
        await run(conversation, "abc")


async def test_the_provider_rejects_thinking_that_was_signed_over_other_ids(provider):
    conversation = SignedThinking(provider.url)
    for output in "ab":
        await conversation.step(output)
    _, said, results, *_ = conversation.body["messages"]
    said["content"][-1].id = results["content"][-1]["tool_use_id"] = "toolu_other"
    with pytest.raises(REJECTED, match="signature does not fit"):
        await run(conversation, "c")
