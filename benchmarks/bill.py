"""What a job costs, by the scripted provider's own bill."""

import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.load import Bench
from benchmarks.table import Row
from resay.testing import Say, ScriptedProvider
from resay.testing.billing import PRICES
from tests.support.lab import run_program

TICKETS = 3000
_ROOT = Path(__file__).parents[1]
_PYTHONS = {"SDK": sys.executable, "autobatcher": _ROOT / ".venv-autobatcher/bin/python"}
_PREFIX, _TICKET, _ANSWER = 2800, 100, 30  # tokens, of four characters


class Job(NamedTuple):
    name: str
    model: str
    shares_prefix: bool
    is_rerun: bool = False

    @property
    def is_claude(self) -> bool:
        return "claude" in self.model


JOBS = [
    Job(name, model, *kind)
    for model in ("gpt-5", "claude-sonnet-4-5")
    for name, *kind in (
        ("A shared prefix", True),
        ("Unrelated prompts", False),
        ("A rerun with a tenth changed", True, True),
    )
]


def _text(start: str, tokens: int) -> str:
    return start.ljust(tokens * 4, ".")


def _write(job: Job, path: Path, *, changed: bool) -> None:
    with path.open("w") as file:
        for number in range(TICKETS):
            rules = _text(f"Rules for {job.name} {'' if job.shares_prefix else number}", _PREFIX)
            ticket = _text(f"Ticket {number} {changed and number % 10 == 0}", _TICKET)
            body = {"model": job.model, "messages": [{"role": "user", "content": ticket}]}
            if job.is_claude:
                line = {"params": body | {"system": rules, "max_tokens": 100}}
            else:
                body["messages"].insert(0, {"role": "system", "content": rules})
                line = {"body": body | {"max_completion_tokens": 100}}
            print(json.dumps({"custom_id": str(number)} | line), file=file)


def lowest(job: Job) -> float:
    """Only new requests, all at half price, and all but one reading any shared prefix."""
    per_input, per_output, of_read = PRICES[job.model]
    calls = TICKETS // 10 if job.is_rerun else TICKETS
    read = (calls - (not job.is_rerun)) * _PREFIX * job.shares_prefix
    paid = calls * (_PREFIX + _TICKET) - read * (1 - of_read)
    return (paid * per_input + calls * _ANSWER * per_output) / 2e6


async def _by_resay(lab: Bench, file: Path) -> tuple[float, float]:
    """The bill, and resay's own count."""
    before = lab.provider.bill.dollars
    ran = await lab.cli("batch", file, "-o", f"{file}.out", "--within", "12h", "--json")
    assert ran.code == 0, ran.err
    return lab.provider.bill.dollars - before, json.loads(ran.out)["dollars_spent"]


async def _by_peer(tool: str, job: Job, files: list[Path]) -> float:
    async with ScriptedProvider(lambda _: Say(_text("A label", _ANSWER))) as provider:
        provider.bill.counts_tokens = True
        url = provider.url if job.is_claude else provider.openai_url
        for file in files:
            before, script = provider.bill.dollars, _ROOT / "benchmarks/bill_peer.py"
            ran = await run_program(_PYTHONS[tool], script, tool, url, file, env=dict(os.environ))
            assert ran.code == 0, ran.err[-2000:]
        assert provider.calls == TICKETS * len(files)
        return provider.bill.dollars - before


async def bill(lab: Bench) -> list[Row]:
    lab.provider.script = lambda _: Say(_text("A label", _ANSWER))
    lab.provider.bill.counts_tokens, rows = True, []
    lab.configure("".join(f"[providers.{e}]\nbatch_poll_s = 1\n" for e in ("openai", "anthropic")))
    await lab.spawn(), await lab.spawn()
    for number, job in enumerate(JOBS):
        files = [lab.folder / f"bill-{number}-{run}.jsonl" for run in range(1 + job.is_rerun)]
        for run, file in enumerate(files):
            _write(job, file, changed=bool(run))
            ours, counted = await _by_resay(lab, file)
        sdk, peer = await _by_peer("SDK", job, files), ""
        if not (job.is_claude or "autobatcher" in lab.without):  # it has only OpenAI's API
            peer = f"${await _by_peer('autobatcher', job, files):.2f}"
        ratio, off = ours / lowest(job), abs(counted / ours - 1)
        rows.append(
            Row(
                f"{job.name}, {job.model}",
                f"${ours:.2f}",
                f"${sdk:.2f} | {peer} | ${lowest(job):.2f}",
                f"{ratio:.2f} times the lowest, and its count is off by {off:.1%}",
                "1.15 and 2%",
                ratio <= 1.15 and off <= 0.02,
            )
        )
    return rows
