import itertools

import pytest

from resay.backends.providers.failures import (
    FailedTry,
    account_fault,
    classify,
    classify_inside,
    pause_s,
    retry_after_s,
)
from resay.core.errors import Code
from resay.engine.retries import RetryState

SPEND_LIMIT = {"details": {"error_code": "enforced_spend_limit_reached"}}


@pytest.mark.parametrize(
    ("status", "headers", "error", "expected"),
    [
        (400, {}, {}, ("provider_rejected", "no")),
        (400, {"x-should-retry": "true"}, {}, ("provider_error", "free")),
        (402, {}, {}, ("out_of_quota", "no")),
        (408, {}, {}, ("provider_error", "free")),
        (429, {}, {"code": ["odd"]}, ("rate_limited", "free")),
        (429, {}, {"type": "insufficient_quota"}, ("out_of_quota", "no")),
        (429, {}, {"code": "project_spend_limit_exceeded"}, ("out_of_quota", "no")),
        (429, {}, SPEND_LIMIT, ("out_of_quota", "no")),
        (500, {"x-should-retry": "false"}, {}, ("provider_error", "no")),
        (504, {}, {}, ("provider_error", "billed")),
        (529, {}, {}, ("provider_error", "free")),
        (307, {}, {}, ("provider_error", "no")),
    ],
)
def test_which_failures_are_worth_another_try(status, headers, error, expected):
    assert classify(status, headers, error) == expected


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after-ms": "250", "retry-after": "9"}, 0.25),
        ({"retry-after": "1.5"}, 1.5),
        ({"retry-after": "Thu, 01 Jan 1970 00:01:40 GMT"}, 40),
        ({"retry-after": "Thu, 01 Jan 1970 00:00:01 GMT"}, None),
        ({"retry-after-ms": "0", "retry-after": "1"}, 1),
        ({"retry-after-ms": "-5", "retry-after": "1"}, 1),
        *[({"retry-after": junk}, None) for junk in ("", "soon", "nan", "inf", "-1", "0")],
    ],
)
def test_retry_after_and_its_kin(headers, seconds):
    assert retry_after_s(headers, {}, now=60) == seconds


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ({"type": "overloaded_error"}, ("provider_error", "free")),
        ({"type": "api_error"}, ("provider_error", "billed")),
        (
            {"type": "invalid_request_error", "code": "rate_limit_exceeded"},
            ("rate_limited", "free"),
        ),
        ({"code": 429}, ("rate_limited", "free")),
        ({"code": "tool_use_failed", "status_code": 400}, ("provider_rejected", "no")),
        ({"code": 8, "status": "RESOURCE_EXHAUSTED"}, ("rate_limited", "free")),
        ({"type": "insufficient_quota"}, ("out_of_quota", "no")),
        ({"code": ["odd"]}, ("provider_error", "billed")),
    ],
)
def test_an_error_inside_a_200_is_classified_by_its_own_words(error, expected):
    assert classify_inside(error) == expected


@pytest.mark.parametrize(
    ("status", "error", "fault"),
    [
        (401, {}, "key_refused"),
        (400, {"message": "API key not valid. Please pass a valid API key."}, "key_refused"),
        (200, {"type": "authentication_error"}, "key_refused"),
        (402, {}, "out_of_quota"),
        (429, {"type": "insufficient_quota"}, "out_of_quota"),
        (400, {"message": "Your credit balance is too low to access the API"}, "out_of_quota"),
        (400, {"message": "Unknown tool 'API key not valid'"}, None),
        (403, {"code": "model_not_found"}, None),
        (429, {}, None),
    ],
)
def test_an_error_that_is_about_the_account_is_told_from_the_others(status, error, fault):
    assert account_fault(status, error) == fault


FREE = FailedTry(Code.PROVIDER_ERROR, "", "free")
BILLED = FailedTry(Code.PROVIDER_UNREACHABLE, "", "billed")
LIMITED = FailedTry(Code.RATE_LIMITED, "", "free")


def waits(*failures, endpoints="1", jitter=0, others_get_through=False):
    """What follows each failure, if each try goes to the next endpoint."""
    tries, facts = RetryState(endpoints, 5), {"any_up": bool, "left_s": 900, "jitter": jitter}
    return [
        tries.after(failure, at, others_get_through=others_get_through, **facts)
        for failure, at in zip(failures, itertools.cycle(endpoints))
    ]


def test_waits_double_with_jitter_until_the_tries_run_out():
    assert waits(*[FREE] * 5) == [0.5, 1, 2, 4, None]
    assert waits(*[FREE] * 3, jitter=1)[-1] == 1


def test_another_endpoint_is_tried_with_no_wait():
    assert waits(FREE, FREE, FREE, endpoints="12") == [0, 1, 2]


def test_a_request_that_may_have_been_billed_is_tried_twice_at_most():
    assert waits(BILLED, FREE, BILLED) == [0.5, 1, None]


def test_a_429_uses_up_no_try_while_others_get_through():
    assert waits(*[LIMITED] * 5)[-1] is None
    assert waits(*[LIMITED] * 7, others_get_through=True) == [0, 0, 0, 0.5, 1, 2, 4]


def test_a_wait_past_the_deadline_is_an_error_and_no_pause():
    soon, late = (FailedTry(Code.PROVIDER_ERROR, "", "free", retry_after_s=s) for s in (2, 900_000))
    assert (waits(soon), pause_s(soon, 900)) == ([2], 2)
    assert (waits(late), pause_s(late, 900)) == ([None], 0)
