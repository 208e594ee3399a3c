"""What a run has come to so far."""

from collections.abc import Callable
from dataclasses import dataclass, field

from resay.core.jsontext import Json
from resay.protocol.messages import Result

_LISTED = 100  # problems in the JSON report
_FAILURES_SHOWN = 10  # the rest are in the output


@dataclass
class Tally:
    """Counts are of requests, and of this run, unless they say otherwise."""

    lines: int
    samples: int
    say: Callable[[str], None]
    earlier: int = 0  # answered by an earlier run
    answered: int = 0
    hits: int = 0
    failed: int = 0
    fallbacks: int = 0  # answers that a fallback gave
    bad_lines: int = 0
    repeats: int = 0  # lines that repeat an earlier one, and get samples of their own
    unpriced: int = 0  # paid answers
    spent: float = 0
    saved: float = 0
    problems: list[Json] = field(default_factory=list)

    @property
    def total(self) -> int:
        return self.lines * self.samples

    @property
    def left(self) -> int:
        settled = self.earlier + self.answered + self.failed + self.bad_lines * self.samples
        return max(self.total - settled, 0)

    def bad_line(self, line: int, why: str) -> None:
        self.bad_lines += 1
        self._list(line, why)
        self.say(f"line {line}: {why}")

    def add(self, line: int, result: Result, *, paid: bool) -> None:
        if result.error:
            self._fail(line, f"{result.error.code}: {result.error.message}")
            return
        cost = result.usage.cost_usd if result.usage else None
        self.answered += 1
        self.hits += not paid
        self.fallbacks += result.fallback is not None
        if cost is None:
            self.unpriced += paid
            return
        if paid:
            self.spent += cost
        else:
            self.saved += cost

    def _fail(self, line: int, why: str) -> None:
        self.failed += 1
        self._list(line, why)
        if self.failed <= _FAILURES_SHOWN:
            self.say(f"line {line}: {why}")

    def _list(self, line: int, why: str) -> None:
        if len(self.problems) < _LISTED:
            self.problems.append({"line": line, "message": why})
