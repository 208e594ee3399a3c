"""The one job that every agent does: two tool calls at once, then a third, then a last word."""

import asyncio
from typing import NamedTuple

import httpx2

from resay.testing import Say

GPT, REASONER, CLAUDE = "gpt-4o-mini", "gpt-5-mini", "claude-sonnet-5-5"
SYSTEM, QUESTION = "Be brief.", "When is high tide in Brest, in Oban, and then in Cork?"
KEY = "unused"


def script(asked):
    ports = {0: ["Brest", "Oban"], 2: ["Cork"]}.get(len(asked.results))
    if ports is None:
        return Say("; ".join(sorted(result.strip('"') for result in asked.results)))
    return Say("Let me look.", [("get_tide", {"port": port}) for port in ports])


class Job(NamedTuple):
    url: str  # without /v1
    tides: dict[str, str]
    slow: str  # the port whose tool call finishes last
    http: httpx2.AsyncClient | None = None

    @property
    def openai(self):
        return {"base_url": f"{self.url}/v1", "api_key": KEY}

    @property
    def anthropic(self):
        return {"base_url": self.url, "api_key": KEY}

    @property
    def tool(self):
        async def get_tide(port: str) -> str:
            """The next high tide in a port."""
            await asyncio.sleep(0.02 if port == self.slow else 0)
            return f"{port} {self.tides[port]}"

        return get_tide
