"""What a provider's headers say of its rate limits. No I/O."""

import re
from collections.abc import Mapping
from typing import NamedTuple

_OPENAI = "x-ratelimit-{part}-{kind}"
_ANTHROPIC = "anthropic-ratelimit-{kind}-{part}"
_KINDS = (
    *((_OPENAI, kind) for kind in ("requests", "tokens")),
    *((_ANTHROPIC, kind) for kind in ("requests", "tokens", "input-tokens", "output-tokens")),
)
_NAMES = [
    (
        kind.replace("-", "_"),
        *(form.format(kind=kind, part=part) for part in ("limit", "remaining", "reset")),
    )
    for form, kind in _KINDS
]
_COUNT = re.compile(r"[0-9]{1,15}(\.[0-9]{1,20})?")  # Azure sends -1 for what it does not know
_DURATION = re.compile(r"(?:([0-9]{1,6})h)?(?:([0-9]{1,6})m)?(?:([0-9]{1,9}(?:\.[0-9]{1,9})?)s)?")
_DAY_S = 86400


class Allowance(NamedTuple):
    """One rate limit, as a reply's headers state it."""

    per_minute: float
    remaining: float | None


def stated_in(headers: Mapping[str, str]) -> dict[str, Allowance]:
    """Read the limits by kind: `requests`, `tokens`, `input_tokens` or `output_tokens`."""
    stated = {}
    for kind, limit_name, remaining_name, reset_name in _NAMES:
        if limit := _count(headers.get(limit_name, "")):
            remaining = _count(headers.get(remaining_name, ""))
            if not _is_daily(limit, remaining, _seconds(headers.get(reset_name, ""))):
                stated[kind] = Allowance(max(limit, 1), remaining and min(remaining, limit))
    if "input_tokens" in stated:  # Anthropic's `tokens` then only repeats the others
        stated.pop("tokens", None)
    return stated


def _count(text: str) -> float | None:
    return float(text) if _COUNT.fullmatch(text) else None


def _seconds(text: str) -> float:
    """Read a duration such as `2m59.56s`. One in milliseconds is too short to matter, and is 0."""
    parts = _DURATION.fullmatch(text)
    hours, minutes, seconds = (float(each or 0) for each in parts.groups()) if parts else (0, 0, 0)
    return hours * 3600 + minutes * 60 + seconds


def _is_daily(limit: float, remaining: float | None, reset_s: float) -> bool:
    """Groq gives a day's requests under the same name. Only the time to refill shows that."""
    used = limit - remaining if remaining is not None else 0
    return reset_s > 120 or (used > 0 and abs(reset_s * limit / used / _DAY_S - 1) < 0.02)
