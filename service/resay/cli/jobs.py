"""What `resay batch` and `resay map` share: their options, their progress and their quote."""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import datetime
from typing import Any, TypeVar, get_args

import click
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from resay.backends.store.records import Counts
from resay.cli.shell import (
    NumberOrAuto,
    checked_name,
    fallbacks_option,
    set_on_signals,
    within_option,
)
from resay.cli.stats_text import other_savings
from resay.client.batch.items import JobOptions, RunOptions
from resay.client.batch.quote import A_DAY_S, Quote
from resay.client.batch.run import Source
from resay.client.batch.tally import Tally
from resay.client.client import connect_with
from resay.core.errors import BrokerDown, ConfigError
from resay.core.jsontext import Json
from resay.core.tasks import Stopping
from resay.core.text import counted, dollars, duration, percent, printable, share
from resay.engine.channel.base import Channel
from resay.protocol.messages import Mode

_F = TypeVar("_F", bound=Callable[..., Any])

_DRAW_EVERY_S = 0.25
_LINE_EVERY_S = 10
_RATE_SAMPLES = 120  # half a minute

_FATES = {
    "cached": "cached",
    "would_call": "would be called",
    "twins": "would share the call of an identical request",
    "would_fail": "would fail without a call (mode `only`, a past deadline, or not supported)",
    "earlier": "in the output already",
}
STOPS = {
    "interrupted": "Interrupted. Run the same command to go on.",
    "cancelled": "Stopped, since the job was cancelled. Run the same command to go on.",
    "timeout": "Stopped, since a result did not come in time. Run the same command to go on.",
    "max_cost": "Stopped at --max-cost. Run it with a higher one to go on.",
    "unknown_price": "Stopped: --max-cost cannot be kept, since a model's price is unknown. "
    "Set it under [providers.<name>.prices] for the workers, or leave --max-cost out.",
}


class Progress:
    """Shows a job's progress: as a bar on a terminal, and else as a line now and then."""

    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._history: deque[tuple[float, int]] = deque(maxlen=_RATE_SAMPLES)

    def say(self, message: str) -> None:
        """Write a message above the bar."""
        if self._live.is_started:
            self._console.print(Text(printable(message)), soft_wrap=True)
        else:
            click.echo(printable(message), err=True)

    async def show(self, tally: Tally) -> None:
        """Keep showing the tally, until this is cancelled."""
        if not self._console.is_terminal:
            while True:
                self._status(tally)
                await asyncio.sleep(_LINE_EVERY_S)
                self.say(self._status(tally))
        with self._live:
            self._console.show_cursor()  # a kill must not leave the terminal without one
            while True:
                row = Table.grid(padding=(0, 1))
                bar = ProgressBar(tally.total, tally.total - tally.left, width=12)
                row.add_row(bar, Text(self._status(tally)))
                self._live.update(row, refresh=True)
                await asyncio.sleep(_DRAW_EVERY_S)

    def _status(self, tally: Tally) -> str:
        now, results = time.monotonic(), tally.answered + tally.counts.errors
        self._history.append((now, results))
        then, before = self._history[0]
        return status(tally, (results - before) / (now - then) if now > then else 0)


def status(tally: Tally, rate: float) -> str:
    parts = [f"{tally.total - tally.left:,}/{tally.total:,}"]
    if out := tally.batches:
        live_at = min(datetime.fromisoformat(each["live_at"]) for each in out).astimezone()
        day = "" if live_at.date() == datetime.now().astimezone().date() else " on %a"
        parts.append(f"{len(out):,} batch{'es' * (len(out) > 1)} out")
        if done := sum(each["done"] for each in out):
            parts.append(f"{done:,} done there")
        parts.append(f"the rest go live at {live_at:%H:%M{day}}")
    elif rate:
        parts += [f"{rate:,.{int(rate < 10)}f}/s", f"{duration(tally.left / rate)} left"]
    if tally.answered:
        parts.append(f"{percent(share(tally.counts.hits, tally.answered))} hits")
    parts.append(f"{dollars(tally.counts.dollars_spent)} spent")
    if tally.counts.errors:
        parts.append(f"{tally.counts.errors:,} failed")
    return ", ".join(parts)


def input_facts(tally: Tally) -> Json:
    counts = {"requests": tally.total, "earlier": tally.earlier, "bad_lines": tally.bad_lines}
    return counts | {"identical_lines": tally.repeats, "problems": tally.problems}


def dry_facts(tally: Tally, fates: Counter[str], quote: Quote) -> Json:
    return {name: fates[name] for name in _FATES} | quote.facts() | input_facts(tally)


def dry_words(facts: Json, within_s: float | None) -> Iterator[str]:
    yield f"{counted(facts['requests'], 'request')}:"
    for name, words in _FATES.items():
        if facts[name] or name in ("cached", "would_call"):
            yield f"  {facts[name]:,} {words}"
    if facts["bad_lines"]:
        yield f"  {counted(facts['bad_lines'], 'bad line')}"
    if facts["input_tokens"]:
        tokens = (
            f"{facts['input_tokens']:,} tokens in, and up to {facts['most_output_tokens']:,} out"
        )
        yield f"The calls have about {tokens}."
    if facts["dollars_now"][1]:
        now, later = (" to ".join(map(dollars, facts[f"dollars_{e}"])) for e in ("now", "within"))
        yield f"They would cost {now} now, and {later} within {duration(within_s or A_DAY_S)}."
    if count := facts["unpriced"]:
        yield f"The price of {counted(count, 'call')} is unknown."


def cost_facts(counts: Counts) -> Json:
    names = ["hits", "dollars_spent", "dollars_saved", "unpriced"]
    names += ["dollars_saved_by_waiting", "dollars_saved_by_prompt_cache"]
    return {name: getattr(counts, name) for name in names}


def cost_words(facts: Json, answers: int) -> Iterator[str]:
    if answers:
        spent, saved = dollars(facts["dollars_spent"]), dollars(facts["dollars_saved"])
        hits = percent(share(facts["hits"], answers))
        yield f"This run: {hits} hits, {spent} spent, {saved} saved."
        yield from other_savings(facts)
    if count := facts["unpriced"]:
        yield f"That leaves out {counted(count, 'answer')} of unknown price."


def exit_code(facts: Json) -> int:
    if facts.get("stopped") == "interrupted":
        return 130
    return int(any(facts.get(name) for name in ("bad_lines", "failed", "would_fail", "stopped")))


@asynccontextmanager
async def connected(source: Source, progress: Progress) -> AsyncIterator[tuple[Channel, Stopping]]:
    stopping = Stopping(progress.say)
    async with AsyncExitStack() as stack:
        try:
            connecting = connect_with(source.settings, source.this_run.timeout_s, 5, stopping)
            channel = (await stack.enter_async_context(connecting)).channel
        except BrokerDown as down:
            raise ConfigError(str(down)) from None
        set_on_signals(stopping.asked, stopping.now)
        yield channel, stopping


def _finite(_ctx: click.Context, _option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter("it is not a number")
    return value


_OPTIONS = [
    click.option("--dry-run", is_flag=True, help="Count what is cached, and quote the rest."),
    click.option(
        "--samples",
        type=NumberOrAuto(1, 10_000),
        default=1,
        metavar="N",
        help="Get N separately cached answers for each line.",
    ),
    click.option(
        "--sample",
        type=click.IntRange(0, 2**31),
        metavar="N",
        help="Give every line this sample, so that identical lines share one answer.",
    ),
    click.option(
        "--max-cost",
        type=click.FloatRange(0, min_open=True),
        metavar="DOLLARS",
        callback=_finite,
        help="Stop once the job, over all its runs, has spent this much.",
    ),
    click.option(
        "--namespace", "-n", callback=checked_name, help="Put every line in this namespace."
    ),
    click.option("--provider", callback=checked_name, help="Send every line to this provider."),
    click.option(
        "--cache", "mode", type=click.Choice(get_args(Mode)), help="The cache mode of every line."
    ),
    fallbacks_option,
    within_option,
    click.option(
        "--concurrency",
        type=click.IntRange(1, 10_000),
        default=256,
        metavar="N",
        help="Requests in flight.  [default: 256]",
    ),
    click.option(
        "--timeout",
        "timeout_s",
        type=click.FloatRange(0, min_open=True),
        default=3600,
        metavar="SECONDS",
        callback=_finite,
        help="Stop if one result takes longer, beyond --within.  [default: 3600]",
    ),
    click.option("--json", "as_json", is_flag=True, help="Report as JSON."),
]


def job_options(command: _F) -> _F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def options_in(given: Json, model: str | None = None) -> tuple[JobOptions, RunOptions]:
    shared = JobOptions(
        **{name: given[name] for name in ("namespace", "provider", "samples", "sample")},
        model=model,
        fallbacks=given["fallbacks"] is not False,
        other_models=bool(given["fallbacks"]),
    )
    return shared, RunOptions(**{name: given[name] for name in RunOptions._fields})
