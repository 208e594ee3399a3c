"""The one retry policy: how often to try, and how long to wait. No I/O."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, field

from resay.core.errors import Code
from resay.core.jsontext import Json
from resay.provider.allowances import Allowance

FAILURE_CODES = (
    *(Code.PROVIDER_REJECTED, Code.OUT_OF_QUOTA, Code.RATE_LIMITED, Code.PROVIDER_ERROR),
    *(Code.PROVIDER_UNREACHABLE, Code.PROVIDER_TIMEOUT, Code.STREAM_CUT, Code.RESULT_TOO_LARGE),
)
MAX_BILLED_TRIES = 2
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.5, 20

Retry = Literal["no", "free", "billed"]
AccountFault = Literal["key_refused", "out_of_quota"]  # no request can succeed while it lasts


class FailedTry(Struct, frozen=True):
    """One try that gave no answer. `retry` says what another may cost, if it could help."""

    code: Code
    message: str
    retry: Retry = "no"
    http_status: int | None = None
    body: Json | None = None
    retry_after_s: float | None = None
    request_id: str | None = None  # the provider's
    stalled: bool = False
    relayed: bool = False  # whether some of its events have gone out
    account_fault: AccountFault | None = None
    one_model: bool = False  # whether that fault leaves the account's other models working
    left_after_s: float = 0  # of silence, if it was given up for somewhere else
    allowances: dict[str, Allowance] = field(default_factory=dict)


def may_try_again(failures: Sequence[FailedTry], max_tries: int) -> bool:
    """`failures` are those that count as tries."""
    billed = sum(failure.retry == "billed" for failure in failures)
    return failures[-1].retry != "no" and len(failures) < max_tries and billed < MAX_BILLED_TRIES


def wait_s(failure: FailedTry, in_a_row: int, jitter: float) -> float:
    """How long to wait before the same endpoint is tried again. `jitter` is from 0 to 1."""
    if failure.retry_after_s is not None:
        return failure.retry_after_s + jitter / 4
    doubled: float = _FIRST_WAIT_S * 2 ** min(in_a_row - 1, 10)
    return min(doubled, _LONGEST_WAIT_S) * (1 - jitter / 2)


def pause_s(failure: FailedTry, deadline_s: float) -> float:
    """For how long all workers should obey the wait that a failure asks for."""
    asked = failure.retry_after_s or 0
    # A wait of days is reported to each caller, and does not stop the queue.
    return 0 if failure.retry == "no" or asked >= deadline_s else asked
