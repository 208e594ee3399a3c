"""The official SDKs take the scripted provider's batch APIs for the real ones."""

import json

import anthropic
import openai
from google import genai

from tests.support.bodies import MESSAGES, ask
from tests.support.jobs import line
from tests.support.lab import eventually


async def ended(provider):
    await eventually(lambda: all(each.ended for each in provider.batches.made))


async def test_openai(provider):
    lines = "".join(json.dumps(line(name)) + "\n" for name in "abc").encode()
    provider.batches.stall_after = 2
    async with openai.AsyncOpenAI(base_url=provider.openai_url, api_key="k") as sdk:
        file = await sdk.files.create(file=("in.jsonl", lines), purpose="batch")
        made = await sdk.batches.create(
            input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
        )
        await eventually(lambda: provider.calls == 2)
        assert (await sdk.batches.cancel(made.id)).status == "cancelling"
        await ended(provider)
        [batch] = [each async for each in sdk.batches.list()]
        openai.types.Batch.model_validate(batch.to_dict())
        assert (batch.status, batch.request_counts.completed) == ("cancelled", 2)
        answers = (await sdk.files.content(batch.output_file_id)).text.splitlines()
        assert {json.loads(each)["custom_id"] for each in answers} == {"a", "b"}
        assert (await sdk.files.delete(file.id)).deleted


async def test_anthropic(provider):
    requests = [{"custom_id": name, "params": ask(name, MESSAGES)} for name in "ab"]
    async with anthropic.AsyncAnthropic(base_url=provider.url, api_key="k") as sdk:
        made = await sdk.messages.batches.create(requests=requests)
        await ended(provider)
        batch = await sdk.messages.batches.retrieve(made.id)
        anthropic.types.messages.MessageBatch.model_validate(batch.to_dict())
        results = await sdk.messages.batches.results(made.id)
        said = {each.custom_id: each.result.message.content[0].text async for each in results}
        assert said == {"a": "You said: a", "b": "You said: b"}
        await sdk.messages.batches.delete(made.id)
        assert [each async for each in sdk.messages.batches.list()] == []


async def test_gemini(provider):
    requests = [{"contents": name, "metadata": {"key": name}} for name in "ab"]
    options = {"base_url": provider.url, "api_version": "v1beta"}
    async with genai.Client(api_key="k", http_options=options).aio as sdk:
        made = await sdk.batches.create(model="gemini-2.5-flash", src=requests)
        await ended(provider)
        batch = await sdk.batches.get(name=made.name)
        said = {each.response.text for each in batch.dest.inlined_responses}
        assert (batch.state.name, said) == ("JOB_STATE_SUCCEEDED", {"You said: a", "You said: b"})
        await sdk.batches.delete(name=made.name)
    assert provider.batches.made[0].deleted
