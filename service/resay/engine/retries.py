"""The tries of one call so far, and what is to follow each that fails. No I/O."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from resay.backends.providers import failures
from resay.backends.providers.allowances import Allowance
from resay.backends.providers.failures import FailedTry
from resay.backends.store.entries import FailedCall
from resay.core import jsontext
from resay.core.errors import Code
from resay.engine.limits.learning import TryFeedback, TryReport, Verdict
from resay.engine.limits.state import AccountError
from resay.engine.limits.tickets import Estimate, Tokens, reserved
from resay.protocol.messages import Error, Usage

_WINDOW_S = 65  # a minute's limit that is used up lets nothing through for this long
_AT_ONCE = 3  # free 429s of one request, before it makes way for others
_LONGEST_CAUSE = 2048
_KEEPS_SLOT_S = 2
_SAYS_SOMETHING = 2  # failures of one request that are held against its model
_NOT_HERE = (403, 404)  # another key or region may have the model


class RetryState:
    """The tries of one call so far."""

    def __init__(self, allowed: Iterable[str], max_tries: int) -> None:
        self.allowed = list(allowed)  # less those that have refused this request for good
        self.failed: frozenset[str] = frozenset()
        self.made = 0
        self.billed = 0  # those that gave no answer, and may have been paid for
        self.last: FailedTry | None = None
        self._max_tries = max_tries
        self._counted: list[FailedTry] = []

    @property
    def only_limited(self) -> bool:
        """Whether to begin again elsewhere would cost nothing."""
        return all(each.code is Code.RATE_LIMITED for each in self._counted)

    @property
    def keeps_failing(self) -> bool:
        return len(self._counted) >= _SAYS_SOMETHING

    def others_than(self, endpoint: str) -> set[str]:
        """Where it could go next if a try that may be billed were given up here."""
        lost = FailedTry(Code.PROVIDER_TIMEOUT, "", "billed")
        if not failures.may_try_again([*self._counted, lost], self._max_tries):
            return set()
        return set(self.allowed) - self.failed - {endpoint}

    def after(
        self,
        failure: FailedTry,
        endpoint: str,
        *,
        others_get_through: bool,
        any_up: Callable[[Iterable[str]], bool],
        left_s: float,
        jitter: float,
    ) -> float | None:
        """How long to wait before asking for the next try, or None if there is to be none."""
        self.made, self.last = self.made + 1, failure
        self.billed += (
            failure.retry == "billed" or failure.relayed or failure.code is Code.PROVIDER_TIMEOUT
        )
        limited, others = failure.code is Code.RATE_LIMITED, set(self.allowed) - {endpoint}
        if failure.relayed:
            return None
        too_long = (failure.retry_after_s or 0) >= left_s
        refused = failure.account_fault or (
            failure.http_status in _NOT_HERE and failure.retry == "no"
        )
        if refused or (limited and (failure.retry == "no" or too_long)):
            self.allowed.remove(endpoint)
            return 0 if any_up(others) else None
        if limited and others_get_through:
            in_a_row = self.made - len(self._counted) - _AT_ONCE
        else:
            self._counted.append(failure)
            self.failed |= {endpoint}
            if not failures.may_try_again(self._counted, self._max_tries):
                return None
            in_a_row = 0 if any_up(others - self.failed) else len(self._counted)
        asked_s = 0 if too_long else failure.retry_after_s or 0
        if asked_s and failure.wait_is_rounded:  # admission may not have that wait
            return failures.wait_s(failure, 1, jitter)
        if in_a_row <= 0 or asked_s > (0 if limited else _KEEPS_SLOT_S):  # admission has that wait
            return 0
        return wait_s if (wait_s := failures.wait_s(failure, in_a_row, jitter)) < left_s else None

    def given_up(self, begun_at: float) -> FailedCall:
        last = self.last
        assert last is not None
        notes = [f"{self.made} tries"] if self.made > 1 else []
        if last.retry_after_s:
            notes.append(f"it asks for a wait of {last.retry_after_s:g} s")
        message = f"{last.message} ({'; '.join(notes)})" if notes else last.message
        error = Error.of(last.code, message, last.http_status, last.retry_after_s)
        body, refused = jsontext.encode(last.body), last.account_fault is not None
        return FailedCall(error, begun_at, body, last.request_id, last.stalled, refused)


def others_get_through(standing: TryFeedback, waited_s: float) -> bool:
    """Whether a call has been answered lately, and since this request arrived."""
    return standing.answered_ago_s < min(waited_s, _WINDOW_S)


def judged_by_size(failure: FailedTry, estimate: Estimate) -> FailedTry:
    """A request can never fit if it is over a limit, and was refused with all of that left."""
    if failure.code is Code.RATE_LIMITED:
        for kind, (limit, remaining) in failure.allowances.items():
            if (remaining or 0) >= 0.95 * limit and reserved(kind, estimate) > limit:
                return replace(failure, retry="no")
    return failure


def report_of_answer(
    usage: Usage | None, unmetered: int, allowances: dict[str, Allowance]
) -> TryReport:
    used = (
        Tokens(max(usage.input_tokens - unmetered, 0), usage.output_tokens) if usage else Tokens()
    )
    return TryReport("answered", used if any(used) else None, allowances)


def report_of_failure(failure: FailedTry, deadline_s: float, *, repeated: bool) -> TryReport:
    verdict = _verdict(failure)
    # A provider that turned the request away counted none of its tokens.
    turned_away = failure.retry == "free" or verdict in ("rejected", "refused")
    return TryReport(
        verdict,
        used=Tokens() if turned_away else None,
        allowances=failure.allowances,
        pause_s=failures.pause_s(failure, deadline_s),
        cause=cause_of(failure),
        repeated=repeated and verdict == "failing",
        hung_s=failure.left_after_s,
        pause_is_rounded=failure.wait_is_rounded,
    )


def cause_of(failure: FailedTry) -> AccountError | None:
    if failure.account_fault is None:
        return None
    error, body = Error.of(failure.code, failure.message, failure.http_status), failure.body
    encoded = jsontext.encode(body)
    kept = encoded if len(encoded) < _LONGEST_CAUSE else b"null"
    return AccountError(failure.account_fault, error, kept, failure.one_model)


def _verdict(failed: FailedTry) -> Verdict:
    if failed.account_fault:
        return "refused"
    if failed.code is Code.RATE_LIMITED and failed.retry != "no":
        return "limited"
    if failed.code in (Code.PROVIDER_REJECTED, Code.RATE_LIMITED):
        return "rejected"
    if failed.code is Code.PROVIDER_UNREACHABLE and failed.retry == "free":
        return "unreachable"
    return "failing" if failed.retry != "no" or failed.code is Code.PROVIDER_TIMEOUT else "unknown"
