"""What a provider's error means, and the one policy for retries. No I/O."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Literal

from msgspec import Struct, field

from resay.backends.providers.allowances import Allowance
from resay.core.errors import Code
from resay.core.jsontext import Json, as_object, as_text, objects

FAILURE_CODES = (
    *(Code.PROVIDER_REJECTED, Code.OUT_OF_QUOTA, Code.RATE_LIMITED, Code.PROVIDER_ERROR),
    *(Code.PROVIDER_UNREACHABLE, Code.PROVIDER_TIMEOUT, Code.STREAM_CUT, Code.RESULT_TOO_LARGE),
    Code.NO_API_KEY,
)
MAX_BILLED_TRIES = 2
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.5, 20

Retry = Literal["no", "free", "billed"]
AccountFault = Literal["key_refused", "out_of_quota"]  # no request can succeed while it lasts


# These come as 429, but no wait will help.
_NO_MONEY = frozenset(
    {
        "insufficient_quota",
        "credit_balance_exhausted",
        "organization_spend_limit_exceeded",
        "project_spend_limit_exceeded",
        "organization_usage_limit_exceeded",
        "enforced_spend_limit_reached",
        "billing_hard_limit_reached",
        "billing_not_active",
        "BILLING_DISABLED",
    }
)
# Whatever their status, these are about the key or its account. Google's are in capitals.
_NO_ACCESS = re.compile(
    r"API_KEY_\w+|CONSUMER_(SUSPENDED|INVALID)|SERVICE_DISABLED|ACCOUNT_STATE_INVALID"
    r"|invalid_api_key|account_deactivated|access_terminated|organization_restricted"
    r"|unsupported_country_region_territory"
    r"|(ExpiredToken|UnrecognizedClient|InvalidSignature|IncompleteSignature)Exception"
)
# Google, xAI and Anthropic report these with a 400, so only their words tell.
_KEY_REFUSED = re.compile(
    r"API key (not valid|expired)|Incorrect API key provided|Your API key was reported as leaked"
)
_ACCOUNT_EMPTY = re.compile(r"Your credit balance is too low|You have reached your specified")
# OpenAI's and Groq's words for a request that is larger than a whole minute's limit.
_NEVER_FITS = re.compile(r"Request too large for")
# A proxy gave up waiting, while the model behind it may have gone on.
_MAYBE_BILLED = (504, 524)
# The model never began.
_TURNED_AWAY = (429, 503, 529)

# An error inside a 200 has no status. These are the names by which OpenAI, Azure, Anthropic,
# Bedrock and Google give one there, under the status that it has when it comes alone.
_NAMES = {
    400: "invalid_request_error invalid_prompt context_length_exceeded content_filter "
    "invalid_argument validationexception",
    401: "authentication_error invalid_api_key",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error model_not_found",
    429: "rate_limit_error rate_limit_exceeded too_many_requests ratelimitreached "
    "resource_exhausted throttlingexception",
    500: "api_error server_error internal_error internalserverexception",
    503: "server_is_overloaded slow_down service_unavailable unavailable "
    "serviceunavailableexception",
    504: "timeout_error",
    529: "overloaded_error",
}
_STATUS_OF = {name: status for status, names in _NAMES.items() for name in names.split()}
_ERROR_STATUS = re.compile(r"[45][0-9][0-9]")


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
    blameless: bool = False  # whether it is certain that the request is not the cause
    left_after_s: float = 0  # of silence, if it was given up for somewhere else
    allowances: dict[str, Allowance] = field(default_factory=dict)

    @property
    def wait_is_rounded(self) -> bool:
        """`Retry-After` has whole seconds, so a 429's one second may stand for a millisecond."""
        return self.code is Code.RATE_LIMITED and self.retry_after_s == 1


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


def classify(status: int, headers: Mapping[str, str], error: Json) -> tuple[Code, Retry]:
    """The error code of a reply that is not a success, and whether to try again."""
    status = 429 if _is_a_wait(status, error) else status
    if _has_no_money(status, error) or is_daily_quota(error):
        return Code.OUT_OF_QUOTA, "no"
    if _has_no_access(error):
        return Code.PROVIDER_REJECTED, "no"
    if status == 429 and _NEVER_FITS.match(as_text(error.get("message"))):
        return Code.RATE_LIMITED, "no"
    worth_it = status in (408, 409, 429) or (status >= 500 and status != 501)
    worth_it = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), worth_it)
    retry: Retry = "no" if not worth_it else "billed" if status in _MAYBE_BILLED else "free"
    if status == 429:
        return Code.RATE_LIMITED, retry
    rejected = 400 <= status < 500 and not worth_it
    return Code.PROVIDER_REJECTED if rejected else Code.PROVIDER_ERROR, retry


def _has_no_money(status: int, error: Json) -> bool:
    must_pay = status == 402 and not _is_a_wait(status, error)
    return must_pay or not _NO_MONEY.isdisjoint(_reasons(error))


def _has_no_access(error: Json) -> bool:
    return any(map(_NO_ACCESS.fullmatch, _reasons(error)))


def _is_a_wait(status: int, error: Json) -> bool:
    """Groq's flex tier has no room, or OpenRouter holds the credit for other calls in flight."""
    return status == 498 or "in_flight_budget_exhausted" in _reasons(error)


def _reasons(error: Json) -> list[str]:
    """The machine-readable names of an error, wherever its provider puts them."""
    holders = (*objects(error.get("details")), as_object(error.get("metadata")))
    names = (
        error.get("type"),
        error.get("code"),
        as_object(error.get("details")).get("error_code"),
    )
    return [as_text(name) for name in (*names, *(each.get("reason") for each in holders))]


def is_daily_quota(error: Json) -> bool:
    """Whether Google says that one model's daily quota is spent. Its `retryDelay` will not help."""
    details = objects(error.get("details"))
    violations = (each for detail in details for each in objects(detail.get("violations")))
    return any("PerDay" in as_text(each.get("quotaId")) for each in violations)


def account_fault(status: int, error: Json) -> AccountFault | None:
    """The fault of the key or the account that an error shows, if it shows one.

    A 403 with no reason does not count, since it is often about one model, region or prompt.
    Words count only at the start of a message, because the rest may quote a request.
    """
    status = status if status >= 300 else _implied_status(error)
    said = as_text(error.get("message"))
    if _has_no_money(status, error) or _ACCOUNT_EMPTY.match(said) or is_daily_quota(error):
        return "out_of_quota"
    refused = status == 401 or _has_no_access(error) or _KEY_REFUSED.match(said)
    return "key_refused" if refused else None


def classify_inside(error: Json) -> tuple[Code, Retry]:
    """Classify an error inside a 200, where the model may already have run."""
    status = _implied_status(error)
    code, retry = classify(status, {}, error)
    turned_away = status in _TURNED_AWAY or _is_a_wait(status, error)
    return code, retry if retry == "no" or turned_away else "billed"


def stated_status(error: Json) -> int | None:
    """The status that an error inside a 200 gives as a number, as Google's do."""
    return code if type(code := error.get("code")) is int and 400 <= code < 600 else None


def _implied_status(error: Json) -> int:
    """A code is more exact than a type: OpenAI's rate limit can be an `invalid_request_error`."""
    for name in ("status_code", "code", "status", "type"):
        said = str(error.get(name)).lower()
        if _ERROR_STATUS.fullmatch(said):
            return int(said)
        if said in _STATUS_OF:
            return _STATUS_OF[said]
    return 502


def retry_after_s(headers: Mapping[str, str], error: Json, now: float) -> float | None:
    """The first hint that asks for a wait. As in the official SDKs, a wait of 0 is no hint."""
    return next((each for each in _hints(headers, error, now) if 0 < each < math.inf), None)


def _hints(headers: Mapping[str, str], error: Json, now: float) -> Iterator[float]:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(ValueError):
            yield float(headers.get(name, "")) / per_second
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(headers.get("retry-after", ""))
        yield date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now
    for detail in () if is_daily_quota(error) else objects(error.get("details")):  # RetryInfo
        with suppress(ValueError):
            yield float(as_text(detail.get("retryDelay")).removesuffix("s"))
