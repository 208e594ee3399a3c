"""Admission at one endpoint: whether a try may start, and what is reserved for it."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from resay.engine.limits.header_bucket import BucketCharge
from resay.engine.limits.state import (
    AccountError,
    Breaker,
    Pace,
    ProviderState,
    RefusedKey,
    ahead_s,
    due_after,
    refusal_name,
)

_HEAD_START_S = 0.25


class EndpointRef(NamedTuple):
    """An endpoint, as one worker has it."""

    name: str
    key: str = ""  # the fingerprint of its secrets
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None


class Tokens(NamedTuple):
    """A count of input and output tokens."""

    input: int = 0
    output: int = 0


Estimate = Callable[[], Tokens]  # it reads the whole request, so it is called only if needed


class Wait(NamedTuple):
    """How long a request must wait for admission.

    Its reason is an `outage`, a configured `ceiling`, or the `pace` of one model.
    """

    seconds: float
    reason: Literal["outage", "ceiling", "pace"]


class Ticket(NamedTuple):
    """The permission for one try."""

    target: EndpointRef
    model: str
    at: float
    estimate: Estimate
    tokens: int  # reserved under the configured limit
    charges: dict[str, BucketCharge]  # under the stated ones


def wait_at(
    state: ProviderState,
    now: float,
    to: EndpointRef,
    model: str,
    estimate: Estimate,
    *,
    again: bool = False,
) -> Wait | None:
    """Give the wait before a try may start at this endpoint, or None if it may start now.

    `again` says that the request has failed here. It may be at fault, so others get a trial first.
    """
    late_s = _HEAD_START_S * again
    waits = (each.wait_s(now - late_s * each.is_open) for each in breakers(state, to, model))
    if seconds := max(waits, default=0):
        return Wait(seconds, "outage")
    pace, endpoint = state.pace(to.name, model), state.endpoint(to.name)
    if pace and (seconds := _wait_for(pace, now, estimate)) > 1e-6:
        return Wait(seconds, "pace")
    seconds = ahead_s(now, endpoint.requests_due, endpoint.tokens_due)
    return Wait(seconds + 0.001, "ceiling") if seconds >= 0 else None


def take(
    state: ProviderState, now: float, to: EndpointRef, model: str, estimate: Estimate
) -> Ticket:
    for breaker in breakers(state, to, model):
        breaker.take(now)
    tokens = min(sum(estimate()), to.tokens_per_minute) if to.tokens_per_minute else 0
    use_ceiling(state, now, to, 1, tokens)
    charges = {}
    if pace := state.pace(to.name, model):
        pace.used_at = now
        for kind, bucket in pace.stated.items():
            charges[kind] = bucket.take(now, reserved(kind, estimate))
        if pace.found:
            requests = pace.stated.get("requests")
            pace.found.take(now, requests.per_second if requests else math.inf)
    return Ticket(to, model, now, estimate, tokens, charges)


def breakers(state: ProviderState, of: EndpointRef, model: str | None = None) -> list[Breaker]:
    """The circuit breakers that apply to a whole endpoint, and to this model there."""
    endpoint = state.endpoint(of.name)
    pace = None if model is None else state.pace(of.name, model)
    found = [endpoint.breaker if endpoint.unreachable else None, pace.breaker if pace else None]
    return [*filter(None, found), *(each.breaker for each in refusals(state, of, model))]


def refusals(state: ProviderState, of: EndpointRef, model: str | None) -> list[RefusedKey]:
    names = (of.key, refusal_name(of.key, model))
    return [each for name, each in state.endpoint(of.name).refusals.items() if name in names]


def cause_at(
    state: ProviderState, target: EndpointRef, model: str | None = None
) -> AccountError | None:
    """Why an endpoint refuses every call with this key, or every one for a model, if it does."""
    return next((r.cause for r in refusals(state, target, model) if r.breaker.is_open), None)


def use_ceiling(
    state: ProviderState, now: float, of: EndpointRef, requests: int, tokens: int
) -> None:
    """Count use against the configured limits. Negative `tokens` correct an estimate."""
    endpoint = state.endpoint(of.name)
    endpoint.requests_due = due_after(endpoint.requests_due, now, requests, of.requests_per_minute)
    endpoint.tokens_due = due_after(endpoint.tokens_due, now, tokens, of.tokens_per_minute)


def reserved(kind: str, estimate: Estimate) -> int:
    """OpenAI counts a request's output limit up front. Anthropic counts output as it is made."""
    return 0 if kind == "output_tokens" else count_of(kind, estimate)


def count_of(kind: str, tokens: Estimate) -> int:
    if kind == "requests":
        return 1
    input, output = tokens()
    return {"input_tokens": input, "output_tokens": output}.get(kind, input + output)


def _wait_for(pace: Pace, now: float, estimate: Estimate) -> float:
    waits = [each.wait_s(now, reserved(kind, estimate)) for kind, each in pace.stated.items()]
    return max(pace.paused_until - now, pace.found.wait_s(now) if pace.found else 0, *waits)
