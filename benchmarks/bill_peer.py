"""Sends a file's requests as a user of another tool would. It runs in that tool's environment."""

import asyncio
import json
import sys
from pathlib import Path


async def main(tool: str, base_url: str, file: str) -> None:
    lines = [json.loads(each) for each in Path(file).read_text().splitlines()]
    options = {"base_url": base_url, "api_key": "benchmark-only"}
    slots = asyncio.Semaphore(len(lines) if tool == "autobatcher" else 128)
    if tool == "autobatcher":
        from autobatcher import BatchOpenAI

        times = {"batch_window_seconds": 2, "poll_interval_seconds": 0.5}
        client = BatchOpenAI(**options, **times, completion_window="24h")
    elif "params" in lines[0]:
        from anthropic import AsyncAnthropic

        client = AsyncAnthropic(**options)
    else:
        from openai import AsyncOpenAI

        client = AsyncOpenAI(**options)

    async def ask(line: dict) -> None:
        async with slots:
            if "params" in line:
                await client.messages.create(**line["params"])
            else:
                await client.chat.completions.create(**line["body"])

    async with client:
        await asyncio.gather(*map(ask, lines))


asyncio.run(main(*sys.argv[1:]))
