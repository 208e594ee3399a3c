"""A job's progress: a bar on a terminal, and else a line now and then."""

import asyncio
import time
from collections import deque

import click
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from resay.client.batch.tally import Tally
from resay.core.text import dollars, duration, percent, printable, share

_DRAW_EVERY_S = 0.25
_LINE_EVERY_S = 10
_RATE_SAMPLES = 120  # half a minute


class Progress:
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
        """Runs until it is cancelled."""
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
        now, results = time.monotonic(), tally.answered + tally.failed
        self._history.append((now, results))
        then, before = self._history[0]
        return status(tally, (results - before) / (now - then) if now > then else 0)


def status(tally: Tally, rate: float) -> str:
    parts = [f"{tally.total - tally.left:,}/{tally.total:,}"]
    if rate:
        parts += [f"{rate:,.{int(rate < 10)}f}/s", f"{duration(tally.left / rate)} left"]
    if tally.answered:
        parts.append(f"{percent(share(tally.hits, tally.answered))} hits")
    parts.append(f"{dollars(tally.spent)} spent")
    if tally.failed:
        parts.append(f"{tally.failed:,} failed")
    return ", ".join(parts)
