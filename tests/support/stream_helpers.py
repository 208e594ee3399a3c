"""The official SDKs' stream helpers. Each gives the text of the deltas, and the whole answer."""

import anthropic
import openai

from tests.support.bodies import CHAT, MESSAGES, RESPONSES


async def chat_helper(url, body):
    async with (
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as sdk,
        sdk.chat.completions.stream(**body, stream_options={"include_usage": True}) as stream,
    ):
        text = "".join([event.delta async for event in stream if event.type == "content.delta"])
        return text, (await stream.get_final_completion()).to_dict()


async def responses_helper(url, body):
    async with (
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as sdk,
        sdk.responses.stream(**body) as stream,
    ):
        kind = "response.output_text.delta"
        text = "".join([event.delta async for event in stream if event.type == kind])
        return text, (await stream.get_final_response()).to_dict()


async def messages_helper(url, body):
    async with (
        anthropic.AsyncAnthropic(base_url=url, api_key="unused") as sdk,
        sdk.messages.stream(**body) as stream,
    ):
        text = "".join([piece async for piece in stream.text_stream])
        return text, (await stream.get_final_message()).to_dict()


HELPERS = {CHAT: chat_helper, RESPONSES: responses_helper, MESSAGES: messages_helper}
