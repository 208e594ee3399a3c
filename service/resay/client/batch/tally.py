"""What a run has come to so far."""

from collections.abc import Callable
from dataclasses import dataclass, field

from resay.backends.store.records import Counts
from resay.core.jsontext import Json
from resay.protocol.messages import Result

_LISTED = 100  # problems in the JSON report
_FAILURES_SHOWN = 10  # the rest are in the output


@dataclass
class Tally:
    """The counts of one run of a job. They are of requests, unless they say otherwise."""

    lines: int
    samples: int
    say: Callable[[str], None]
    earlier: int = 0  # answered by an earlier run
    counts: Counts = field(default_factory=Counts)
    fallbacks: int = 0  # answers that a fallback gave
    bad_lines: int = 0
    repeats: int = 0  # lines that repeat an earlier one, and get samples of their own
    problems: list[Json] = field(default_factory=list)
    batches: list[Json] = field(default_factory=list)  # the job's open batches at providers

    @property
    def answered(self) -> int:
        return self.counts.requests - self.counts.errors

    @property
    def total(self) -> int:
        return self.lines * self.samples

    @property
    def left(self) -> int:
        settled = self.earlier + self.counts.requests + self.bad_lines * self.samples
        return max(self.total - settled, 0)

    def bad_line(self, line: int, why: str) -> None:
        self.bad_lines += 1
        self._list(line, why)
        self.say(f"line {line}: {why}")

    def add(self, line: int, result: Result, *, paid: bool) -> None:
        # A hit costs nothing, so one of unknown price must not be counted as unpriced.
        usage = result.usage if paid or (result.usage and result.usage.cost_usd) else None
        self.counts.add(usage, paid=paid, failed=result.error is not None)
        if result.error:
            self._fail(line, f"{result.error.code}: {result.error.message}")
        else:
            self.fallbacks += result.fallback is not None

    def _fail(self, line: int, why: str) -> None:
        self._list(line, why)
        if self.counts.errors <= _FAILURES_SHOWN:
            self.say(f"line {line}: {why}")

    def _list(self, line: int, why: str) -> None:
        if len(self.problems) < _LISTED:
            self.problems.append({"line": line, "message": why})
