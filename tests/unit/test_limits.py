"""Configured limits, breakers, lanes and the shared state, on a clock that the test sets."""

import math
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from resay.backends.providers.allowances import Allowance, stated_in
from resay.engine.limits.learning import FIRST_FEW, RecentTraffic, TryReport, settle
from resay.engine.limits.schedule import MOST_LANES, WaitQueueKey, lane_of
from resay.engine.limits.state import MOST_PACES, AccountError, ProviderState, pack, unpack
from resay.engine.limits.tickets import EndpointRef, Tokens, cause_at, take, wait_at
from resay.engine.limits.views import views_of
from resay.protocol.messages import Error

NOW = 1.8e9
ONE = EndpointRef("1", "key")
REFUSED = AccountError("key_refused", Error("provider_rejected", "Bad key", False, 401), b"null")


def admit(state, now, target=ONE, tokens=0, model="m"):
    """A ticket, or else the wait."""
    asked = (state, now, target, model, lambda: Tokens(tokens))
    return wait_at(*asked) or take(*asked)


def goes(*asked, **more):
    return not hasattr(admit(*asked, **more), "reason")


def end(state, now, verdict, ticket=None, used=None, allowances=None, **more):
    ticket = ticket or take(ProviderState(), now, ONE, "m", Tokens)
    return settle(
        state, now, ticket, TryReport(verdict, used, allowances or {}, **more), RecentTraffic()
    )


@given(st.integers(12, 60_000), st.lists(st.floats(0, 0.5), max_size=200))
def test_calls_never_get_more_than_a_second_ahead_of_a_configured_limit(per_minute, gaps):
    state, now, admitted = ProviderState(), NOW, 0
    for gap in gaps:
        now += gap
        admitted += goes(state, now, ONE._replace(requests_per_minute=per_minute))
        assert (admitted - 1) * 60 / per_minute <= now - NOW + 1.001


@pytest.mark.parametrize("limit", [{"requests_per_minute": 20}, {"tokens_per_minute": 2000}])
def test_a_call_may_start_when_its_wait_is_over(limit):
    state, target = ProviderState(), ONE._replace(**limit)
    assert goes(state, NOW, target, 100)
    wait = admit(state, NOW, target, 100)
    assert wait == (pytest.approx(2, abs=0.01), "ceiling")
    assert goes(state, NOW + wait.seconds, target, 100)


def test_tokens_that_were_not_used_come_back():
    state, target = ProviderState(), ONE._replace(tokens_per_minute=60_000)
    end(state, NOW, "answered", admit(state, NOW, target, 60_000), Tokens(500))
    assert goes(state, NOW, target, 60_000)


def test_a_configured_limit_is_a_ceiling_on_a_stated_one():
    state, target = ProviderState(), ONE._replace(requests_per_minute=60)
    end(state, NOW, "answered", allowances={"requests": Allowance(6000, 5999)})
    assert [goes(state, NOW, target) for _ in range(2)] == [True, False]


def test_a_burst_that_the_provider_has_room_for_does_not_wait():
    state = ProviderState()
    end(state, NOW, "answered", allowances={"tokens": Allowance(30_000, 29_000)})
    assert [goes(state, NOW, tokens=4000) for _ in range(8)] == [True] * 7 + [False]


def test_with_no_limit_and_no_failure_there_is_nothing_to_store():
    end(state := ProviderState(), NOW, "answered", admit(state, NOW))
    assert pack(state) == b""


def test_a_pause_is_for_one_model_and_a_shorter_one_does_not_end_it():
    end(state := ProviderState(), NOW, "limited", pause_s=5)
    end(state, NOW, "limited", pause_s=1)
    assert admit(state, NOW + 1) == (4, "pace")
    assert goes(state, NOW + 1, model="another")


def in_an_outage():
    state = ProviderState()
    for _ in range(8):
        assert goes(state, NOW)
        end(state, NOW, "failing")
    assert admit(state, NOW) == (1, "outage")
    return state


def test_the_pauses_of_an_outage_double_up_to_ten_seconds():
    state, now, pauses = in_an_outage(), NOW, [1]
    for _ in range(5):
        end(state, now := now + pauses[-1], "failing")
        pauses.append(admit(state, now).seconds)
    assert pauses == [1, 2, 4, 8, 10, 10]


def test_one_call_probes_an_open_breaker_and_its_success_closes_it():
    state, later = in_an_outage(), NOW + 1
    assert [goes(state, later) for _ in range(2)] == [True, False]
    end(state, later, "answered")
    assert [goes(state, later) for _ in range(2)] == [True, True]


def test_a_refused_key_stops_only_the_workers_that_have_it():
    state = ProviderState()
    standings = [end(state, NOW, "refused", cause=REFUSED) for _ in range(5)]
    assert sum(each.among_first_few for each in standings) == FIRST_FEW
    assert cause_at(state, ONE) == REFUSED
    assert not goes(state, NOW)
    end(state, NOW, "answered", admit(state, NOW, ONE._replace(key="new")))
    assert not goes(state, NOW)
    assert views_of(state, NOW, "p", "1")[0].problem is None


def test_a_call_that_began_before_a_key_was_revoked_does_not_end_the_outage():
    long_call = admit(state := ProviderState(), NOW - 30)
    for _ in range(FIRST_FEW):
        end(state, NOW, "refused", cause=REFUSED)
    end(state, NOW, "answered", long_call)
    assert cause_at(state, ONE) == REFUSED


def test_the_state_stays_small_whatever_models_are_asked_for():
    state = ProviderState()
    for n in range(1000):
        line = WaitQueueKey.of(f"{'m' * 10_000}{n}", "1")
        end(state, NOW + n / 100, "limited", admit(state, NOW, model=line.model))
        assert 1 <= lane_of(state, NOW, line) <= MOST_LANES
    assert len(state.paces) == MOST_PACES
    assert len(pack(state)) < 40_000
    assert unpack(pack(state), NOW + 4000) == ProviderState(lanes_made=MOST_LANES)


def test_lines_have_lanes_of_their_own_while_there_are_enough():
    state, lines = ProviderState(), [WaitQueueKey.of(str(n), "1") for n in range(MOST_LANES)]
    assert [lane_of(state, NOW, line) for line in lines * 2] == [*range(1, MOST_LANES + 1)] * 2


@given(st.binary())
def test_a_damaged_state_is_an_empty_one(packed):
    assert goes(unpack(packed, NOW), NOW)


def test_a_state_of_format_1_opens():
    packed = bytes.fromhex((Path(__file__).parents[1] / "data/format-1/limits.hex").read_text())
    state = unpack(packed, NOW)
    [view] = views_of(state, NOW, "p", "1")
    assert (view.problem, view.detail) == ("key_refused", "Bad key")
    assert list(map(str, view.limits)) == [
        "m: 600 requests a minute",
        "m: about 600 requests a minute",
    ]
    assert lane_of(state, NOW, WaitQueueKey.of("other", "1")) == 2


def openai(limit, remaining, reset, kind="requests"):
    said = {"limit": limit, "remaining": remaining, "reset": reset}
    return {f"x-ratelimit-{part}-{kind}": str(value) for part, value in said.items()}


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        (openai(500, 499, "120ms"), {"requests": (500, 499)}),
        (openai(30000, 0, "1m0s", "tokens"), {"tokens": (30000, 0)}),
        ({"x-ratelimit-limit-requests": "60"}, {"requests": (60, None)}),
        (openai(-1, -1, 0, "tokens"), {}),
        (openai(14400, 14399, "6s"), {}),
        (openai(1000, 10, "23h45m36s"), {}),
        (
            {
                "anthropic-ratelimit-tokens-limit": "38000",
                "anthropic-ratelimit-input-tokens-limit": "30000",
                "anthropic-ratelimit-output-tokens-limit": "8000",
                "anthropic-ratelimit-output-tokens-remaining": "7000",
            },
            {"input_tokens": (30000, None), "output_tokens": (8000, 7000)},
        ),
    ],
)
def test_only_a_minutes_limits_are_read_from_headers(headers, expected):
    assert stated_in(headers) == expected


ODD = st.one_of(st.text(), st.integers(-5, 10**20), st.floats(), st.from_regex(r"[0-9hms.]{1,9}"))
COUNT = ODD | st.integers(0, 20)
REPLY = st.tuples(COUNT, COUNT, ODD, st.sampled_from(["answered", "limited"]))


@given(st.lists(REPLY, max_size=5), st.integers(0, 100_000))
@example([(1, "", "", "answered")] * 2, 10)
@example([(100, 0, "", "answered"), (100, "", "", "answered"), ("", "", "", "answered")], 5000)
def test_no_header_makes_a_call_wait_for_long(replies, used):
    state, now = ProviderState(), NOW
    for *said, verdict in replies:
        while hasattr(ticket := admit(state, now, tokens=10), "reason"):
            assert math.isfinite(ticket.seconds) and ticket.seconds <= 130
            now += ticket.seconds + 0.001
        end(state, now, verdict, ticket, Tokens(used), stated_in(openai(*said, "tokens")))
