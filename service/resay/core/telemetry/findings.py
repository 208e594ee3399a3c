"""What a check of the set-up has found, as `resay doctor` reports it."""

from typing import Literal, Self

from msgspec import Struct

Level = Literal["ok", "warn", "fail"]


class Finding(Struct):
    """One line of `resay doctor`."""

    level: Level
    subject: str
    found: str
    fix: str | None = None

    @classmethod
    def of(cls, level: Level, subject: str, problem: str) -> Self:
        """Split an error message whose last sentence is the way out."""
        found, _, fix = problem.rpartition(". ")
        return cls(level, subject, found, f"{fix}.")
