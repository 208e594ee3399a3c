"""How much of a limit that nobody has typed in is used, and how many requests fail for it."""

import asyncio
import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.load import Bench
from benchmarks.peers import LITELLM_BIN, LITELLM_QUIET
from benchmarks.table import Row
from resay.testing import Drop
from tests.support.bodies import ask
from tests.support.lab import Lab, run_program
from tests.support.limited import FixedWindow, LimitedScript, TokenBucket

REQUESTS, PER_SECOND, ANSWER_S = 3000, 80, 0.2
_TOKENS = 160  # the mean of a request's
_HALF_WAY_S = REQUESTS / PER_SECOND / 2
_HALVED_FOR_S = 15


class Scenario(NamedTuple):
    name: str
    says: str | None
    least_share: float
    most_429s: float | None
    change: str | None = None
    limiter: Callable[[float], object] = TokenBucket
    quirks: Mapping[str, float] = {}
    per_second: float = PER_SECOND
    requests: int | None = None


SCENARIOS = [
    Scenario("Headers for requests", "requests", 0.95, 0.05),
    Scenario("Headers for tokens", "tokens", 0.95, 0.05),
    Scenario("Bare 429s", None, 0.85, 0.15),
    Scenario("Bare 429s; the limit halves, and comes back", None, 0.85, 0.15, "halve"),
    Scenario("Two endpoints with headers; one is lost", "requests", 0.9, None, "lose"),
    Scenario(
        "Bare 429s, in windows of 5 s", None, 0.9, 0.15, limiter=partial(FixedWindow, window_s=5)
    ),
    Scenario(
        "`Retry-After` in whole seconds",
        None,
        0.9,
        0.15,
        limiter=partial(TokenBucket, burst_s=0.2),
        quirks={"whole_seconds": True},
    ),
    Scenario("Bare 429s, and a fifth more at random", None, 0.9, 0.15, quirks={"chance": 0.2}),
    Scenario("Bare 429s, at one request a second", None, 0.9, 0.15, per_second=1, requests=400),
]


class Goodput(NamedTuple):
    errors: int
    share: float
    refused: float

    def __str__(self) -> str:
        return f"{self.errors:,} errors, {self.share:.0%} of the limit, {self.refused:.1%} 429s"


class _Endpoint:
    """It changes half way through the time that the requests need, counted from the first call."""

    def __init__(self, scenario: Scenario, per_second: float, change: str | None) -> None:
        self._unit = _TOKENS if scenario.says == "tokens" else 1
        self._per_second, self._change = per_second, change
        limiter = scenario.limiter(per_second * self._unit)
        self.script = LimitedScript(limiter, scenario.says, ANSWER_S, **scenario.quirks)

    async def __call__(self, asked):
        if taken_at := self.script.taken_at:
            if not (rate := self._rate(time.monotonic() - taken_at[0])):
                return Drop()
            self.script.limiter.per_second = rate * self._unit
        return await self.script(asked)

    def capacity(self, seconds: float) -> float:
        """The requests that it would have taken in this time, its first burst included."""
        steps = range(round(seconds * 100))
        return self._per_second + sum(self._rate(step / 100) for step in steps) / 100

    def _rate(self, at: float) -> float:
        if self._change == "lose" and at > _HALF_WAY_S:
            return 0
        halved = self._change == "halve" and 0 < at - _HALF_WAY_S < _HALVED_FOR_S
        return self._per_second / 2 if halved else self._per_second


async def goodput(lab: Bench) -> list[Row]:
    # From 50 to 250 tokens, and 10 for the answer.
    every = [ask(f"{n:04}" * (50 + n * 37 % 201)) for n in range(REQUESTS)]
    rows = []
    for scenario in SCENARIOS:
        bodies = every[: scenario.requests]
        ours = await _measure(lab, scenario, _through_resay, bodies)
        peers = [
            "" if name in lab.without else str(await _measure(lab, scenario, send, bodies))
            for name, send in _PEERS.items()
        ]
        few_429s = scenario.most_429s is None or ours.refused < scenario.most_429s
        met = not ours.errors and ours.share >= scenario.least_share and few_429s
        target = f"no error, {scenario.least_share:.0%}"
        target += f", under {scenario.most_429s:.0%}" if scenario.most_429s else ""
        rows.append(Row(scenario.name, str(ours), *peers, target, met))
    return rows


async def _measure(outer: Lab, scenario: Scenario, send, bodies: list[dict]) -> Goodput:
    async with Lab(outer.env["RESAY_AMQP_URL"], outer.env["RESAY_REDIS_URL"], outer.folder) as lab:
        servers, changes = [lab.provider], [scenario.change]
        if scenario.change == "lose":
            servers, changes = [*servers, await lab.another_provider()], [*changes, None]
        endpoints = [
            _Endpoint(scenario, scenario.per_second / len(servers), each) for each in changes
        ]
        for server, endpoint in zip(servers, endpoints, strict=True):
            server.script = endpoint
        errors = await send(lab, [server.openai_url for server in servers], bodies)
    taken_at = [at for endpoint in endpoints for at in endpoint.script.taken_at]
    capacity = sum(endpoint.capacity(max(taken_at) - min(taken_at)) for endpoint in endpoints)
    refused = sum(endpoint.script.refused for endpoint in endpoints)
    return Goodput(errors, len(taken_at) / capacity, refused / len(bodies))


async def _through_resay(lab: Lab, urls: list[str], bodies: list[dict]) -> int:
    lab.configure(
        "".join(f'[[providers.openai.endpoints]]\nbase_url = "{url}"\n' for url in urls[1:])
    )
    await asyncio.gather(lab.spawn(), lab.spawn())
    client = await lab.client(timeout=600)
    results = client.map(bodies, concurrency=REQUESTS)
    return sum([result.error is not None async for result in results])


def _through_peer(python: Path | str, peer: str):
    async def send(_lab: Lab, urls: list[str], bodies: list[dict]) -> int:
        command = (python, Path(__file__).with_name("goodput_peer.py"), peer, *urls)
        sent = json.dumps(bodies).encode()
        ran = await run_program(*command, env=os.environ | LITELLM_QUIET, stdin=sent, timeout=900)
        assert ran.code == 0, ran.err
        return int(ran.out.split()[-1])

    return send


_PEERS = {
    "OpenAI SDK": _through_peer(sys.executable, "sdk"),
    "LiteLLM": _through_peer(LITELLM_BIN / "python", "router"),
}
