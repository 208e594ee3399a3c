"""Anthropic SDK, with its requests sent straight to RabbitMQ."""

import httpx2
from anthropic import Anthropic

from resay.client.transport import Transport

hello = [{"role": "user", "content": "Hello"}]
client = Anthropic(http_client=httpx2.Client(transport=Transport()))
with (
    client,
    client.messages.stream(model="claude-sonnet-5-5", max_tokens=99, messages=hello) as stream,
):
    print("".join(stream.text_stream))
