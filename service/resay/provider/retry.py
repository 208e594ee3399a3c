"""The one retry policy: which failures are worth another try, and when. No I/O."""

import math
from collections.abc import Mapping, Sequence
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Literal

from msgspec import Struct

from resay.jsontext import Json, as_object, as_text

FAILURE_CODES = (
    *("provider_rejected", "out_of_quota", "rate_limited", "provider_error"),
    *("provider_unreachable", "provider_timeout", "stream_cut", "result_too_large"),
)
MAX_BILLED_TRIES = 2
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.5, 20

# These come as 429, but no wait will help.
_NO_MONEY = frozenset(
    {
        "insufficient_quota",
        "credit_balance_exhausted",
        "organization_spend_limit_exceeded",
        "project_spend_limit_exceeded",
        "organization_usage_limit_exceeded",
        "enforced_spend_limit_reached",
    }
)
# A proxy gave up waiting, while the model behind it may have gone on.
_MAYBE_BILLED = (504, 524)

Retry = Literal["no", "free", "billed"]


class FailedTry(Struct, frozen=True):
    """One try that gave no answer. `retry` says what another may cost, if it could help."""

    code: str
    message: str
    retry: Retry = "no"
    http_status: int | None = None
    body: Json | None = None
    retry_after_s: float | None = None


def classify(status: int, headers: Mapping[str, str], error: Json) -> tuple[str, Retry]:
    """The error code of a reply that is not a success, and whether to try again."""
    names = (
        error.get("type"),
        error.get("code"),
        as_object(error.get("details")).get("error_code"),
    )
    if status == 402 or any(as_text(name) in _NO_MONEY for name in names):
        return "out_of_quota", "no"
    worth_it = status in (408, 409, 429) or (status >= 500 and status != 501)
    worth_it = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), worth_it)
    retry: Retry = "no" if not worth_it else "billed" if status in _MAYBE_BILLED else "free"
    if status == 429:
        return "rate_limited", retry
    return "provider_rejected" if 400 <= status < 500 and not worth_it else "provider_error", retry


def retry_after_s(headers: Mapping[str, str], now: float) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        try:
            seconds = float(headers.get(name, "")) * unit
        except ValueError:
            continue
        if math.isfinite(seconds) and seconds >= 0:
            return seconds
    try:
        date = parsedate_to_datetime(headers.get("retry-after", ""))
        return max(0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now)
    except (ValueError, OverflowError):
        return None


def next_wait_s(
    failures: Sequence[FailedTry], max_tries: int, time_left_s: float, jitter: float
) -> float | None:
    """How long to wait before the next try, or None to give up. `jitter` is from 0 to 1."""
    last = failures[-1]
    billed = sum(failure.retry == "billed" for failure in failures)
    if last.retry == "no" or len(failures) >= max_tries or billed >= MAX_BILLED_TRIES:
        return None
    if last.retry_after_s is None:
        wait: float = min(_FIRST_WAIT_S * 2 ** (len(failures) - 1), _LONGEST_WAIT_S) * (
            1 - jitter / 2
        )
    else:
        wait = last.retry_after_s + jitter / 4
    return wait if wait < time_left_s else None


def pause_s(failure: FailedTry, deadline_s: float) -> float:
    """For how long all workers should leave the provider alone after a failure."""
    asked = failure.retry_after_s
    if failure.retry == "no" or (asked or 0) >= deadline_s:
        return 0  # a wait of days is reported to each caller, and does not stop the queue
    if asked is None:
        return 1 if failure.code == "rate_limited" else 0
    return asked
