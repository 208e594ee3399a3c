"""LlamaIndex, with its requests sent straight to RabbitMQ."""

import asyncio

import httpx2
from llama_index.llms.openai import OpenAI

from resay.client.transport import AsyncTransport, Transport

# `complete` and `chat` use one client, and agents use the other.
llm = OpenAI(
    model="gpt-4o-mini",
    http_client=httpx2.Client(transport=Transport()),
    async_http_client=httpx2.AsyncClient(transport=AsyncTransport()),
)
print(llm.complete("Hello"))
print(asyncio.run(llm.acomplete("Hello again")))
