"""OpenAI SDK, with its requests sent straight to RabbitMQ."""

import httpx2
from openai import OpenAI

from resay.client.transport import Transport

hello = [{"role": "user", "content": "Hello"}]
client = OpenAI(http_client=httpx2.Client(transport=Transport(namespace="evals")))
with client, client.chat.completions.stream(model="gpt-4o-mini", messages=hello) as stream:
    print(stream.get_final_completion().choices[0].message.content)
