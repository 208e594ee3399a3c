import pytest

from resay.provider.retry import FailedTry, classify, next_wait_s, pause_s, retry_after_s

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
        ({"retry-after": "Thu, 01 Jan 1970 00:00:01 GMT"}, 0),
        *[({"retry-after": junk}, None) for junk in ("", "soon", "nan", "inf", "-1")],
    ],
)
def test_retry_after_and_its_kin(headers, seconds):
    assert retry_after_s(headers, now=60) == seconds


FREE, BILLED = (
    FailedTry("provider_error", "", "free"),
    FailedTry("provider_unreachable", "", "billed"),
)


def test_waits_double_with_jitter_until_the_tries_run_out():
    assert [next_wait_s([FREE] * n, 5, 900, jitter=0) for n in range(1, 6)] == [0.5, 1, 2, 4, None]
    assert next_wait_s([FREE] * 3, 5, 900, jitter=1) == 1


def test_a_request_that_may_have_been_billed_is_tried_twice_at_most():
    assert next_wait_s([BILLED], 5, 900, 0) is not None
    assert next_wait_s([BILLED, FREE, BILLED], 5, 900, 0) is None


def test_a_wait_past_the_deadline_is_an_error_and_no_pause():
    soon, late = (FailedTry("rate_limited", "", "free", retry_after_s=s) for s in (2, 900_000))
    assert (next_wait_s([soon], 5, 900, 0), pause_s(soon, 900)) == (2, 2)
    assert (next_wait_s([late], 5, 900, 0), pause_s(late, 900)) == (None, 0)
