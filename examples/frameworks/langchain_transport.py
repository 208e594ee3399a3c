"""LangChain, with its requests sent straight to RabbitMQ."""

import httpx2
from langchain_openai import ChatOpenAI

from resay.client.transport import AsyncTransport, Transport

# `invoke` uses one client, and `ainvoke` the other.
model = ChatOpenAI(
    model="gpt-4o-mini",
    http_client=httpx2.Client(transport=Transport()),
    http_async_client=httpx2.AsyncClient(transport=AsyncTransport()),
)
print(model.invoke("Hello").text)
