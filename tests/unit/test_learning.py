"""Two workers learn a limit that they are not told. Time is simulated, so this is no benchmark."""

import math
import random

import pytest

from resay.engine.limits.learning import Ramp
from resay.engine.limits.probed_rate import ProbedRate
from tests.support.limited import FixedWindow, SlidingWindow, TokenBucket, openai_headers
from tests.support.simulation import Reply, Simulation

REQUESTS, RATE = 3000, 50
LIMITERS = [TokenBucket, FixedWindow, SlidingWindow]


def shares(simulation, capacity=lambda seconds: RATE * seconds):
    """Of the true limit that was used, and of 429s."""
    done = simulation.run(REQUESTS)
    return REQUESTS / capacity(done.taken_at[-1]), done.refused / REQUESTS


def stating(limiter, kind="requests", cost=1):
    def provider(now):
        wait_s = limiter.take(now, cost)
        return Reply(wait_s > 0, openai_headers(limiter, now, kind), wait_s)

    return provider


@pytest.mark.parametrize("limiter", LIMITERS)
@pytest.mark.parametrize(("kind", "cost"), [("requests", 1), ("tokens", 120)])
def test_a_stated_limit_is_used(limiter, kind, cost):
    used, refused = shares(Simulation(stating(limiter(RATE * cost), kind, cost)))
    assert used > 0.94
    assert refused < 0.05


@pytest.mark.parametrize(
    ("estimate", "cost"), [((100, 4000), 120), ((40, 0), 120), ((100, 900), 1000)]
)
def test_tokens_are_counted_as_the_provider_counts_them(estimate, cost):
    provider = stating(TokenBucket(RATE * cost), "tokens", cost)
    used, refused = shares(Simulation(provider, estimate=estimate))
    assert used > 0.95
    assert refused < 0.05


@pytest.mark.parametrize("limiter", LIMITERS)
@pytest.mark.parametrize("answer_s", [0.01, 1.5])
def test_a_limit_is_found_from_bare_429s(limiter, answer_s):
    true = limiter(RATE)
    used, refused = shares(Simulation(lambda now: Reply(true.take(now) > 0), answer_s=answer_s))
    assert used > 0.85
    assert refused < 0.15


def test_a_limit_that_halves_and_comes_back_is_followed():
    true = TokenBucket(RATE)

    def provider(now):
        true.per_second = RATE / 2 if 30 < now < 50 else RATE
        return Reply(true.take(now) > 0)

    used, refused = shares(Simulation(provider), lambda seconds: RATE * (seconds - 10))
    assert used > 0.9
    assert refused < 0.15


def test_headers_that_promise_too_much_are_not_believed():
    true, promised = TokenBucket(RATE), openai_headers(TokenBucket(10 * RATE, 60), 0)
    used, refused = shares(Simulation(lambda now: Reply(true.take(now) > 0, promised)))
    assert used > 0.9
    assert refused < 0.15


def test_429s_that_come_at_any_rate_do_not_stop_all():
    chance = random.Random(1)
    done = Simulation(lambda _: Reply(chance.random() < 0.2)).run(REQUESTS)
    assert REQUESTS / done.taken_at[-1] > 25


def bare(true, seconds=lambda _: 0, chance=0, seed=1):
    """A provider, and a list of the 429s that its limit has caused."""
    luck, needless = random.Random(seed), []

    def provider(now):
        if luck.random() < chance:
            return Reply(True)
        needless.extend([now] * ((wait_s := true.take(now)) > 0))
        return Reply(wait_s > 0, {}, seconds(wait_s))

    return provider, needless


@pytest.mark.parametrize(
    ("true", "requests", "how"),
    [
        (FixedWindow(80, 5), 6000, {}),
        (FixedWindow(10, 60), 3000, {}),
        (TokenBucket(80, 0.2), 3000, {"seconds": math.ceil}),
        *((TokenBucket(80), 6000, {"chance": chance}) for chance in (0.1, 0.2, 0.3)),
        (TokenBucket(1), 600, {}),
    ],
    ids=["5 s windows", "minutes", "whole seconds", "10%", "20%", "30%", "one a second"],
)
def test_limits_as_real_providers_have_them_are_found(true, requests, how):
    provider, needless = bare(true, **how)
    done = Simulation(provider).run(requests)
    assert requests / (true.per_second * done.taken_at[-1]) > 0.9
    assert len(needless) < 0.15 * requests


@pytest.mark.parametrize("lag_s", [0.1, 0.3])
@pytest.mark.parametrize(
    ("limiter", "requests"),
    [
        (lambda: TokenBucket(80), 3000),
        (lambda: FixedWindow(80, 5), 6000),
        (lambda: TokenBucket(1), 600),
    ],
    ids=["a bucket", "5 s windows", "one a second"],
)
def test_429s_that_are_slow_to_come_back_start_no_flood(limiter, requests, lag_s):
    provider, needless = bare(true := limiter())
    done = Simulation(provider, lag_s=lag_s).run(requests)
    assert requests / (true.per_second * done.taken_at[-1]) > 0.85
    assert len(needless) < 0.2 * requests


def test_only_a_refused_probe_lengthens_the_wait_for_a_windows_end():
    rate = ProbedRate.starting(0, 400, lag_s=0.01, guessed=True)
    for _ in range(12):  # one burst, which is admitted at one instant
        rate.take(1, math.inf)
    for _ in range(12):
        rate.refuse(1.01, admitted_at=1)
    first_s = rate.probe_s
    assert 0 < first_s < 0.2
    rate.take(1.2, math.inf)
    rate.refuse(1.21, admitted_at=1.2)
    assert rate.probe_s == 2 * first_s


@pytest.mark.parametrize("seed", range(8))
def test_a_slow_rate_does_not_swing_between_too_fast_and_half(seed):
    provider, _ = bare(TokenBucket(1))
    done = Simulation(provider, answer_s=0.2, lag_s=0.08, seed=seed).run(400)
    assert 400 / done.taken_at[-1] > 0.9


def test_a_first_span_with_no_call_known_to_be_taken_sets_no_rate():
    provider, _ = bare(TokenBucket(3))
    done = Simulation(provider, answer_s=0.2, lag_s=0.3, seed=0).run(600)
    assert 600 / (3 * done.taken_at[-1]) > 0.9


def test_429s_of_calls_that_were_never_paced_do_not_hide_the_rate():
    """A worker that has not yet heard of the limit admits its calls by itself."""
    true, rate, now = TokenBucket(1), ProbedRate.starting(0, 20, lag_s=0.01, guessed=True), 0.1
    for _ in range(12):
        rate.refuse(now, admitted_at=0.09)
    while (now := now + rate.wait_s(now) + 0.002) < 20:
        rate.take(now, math.inf)
        if true.take(now):
            rate.refuse(now + 0.001, admitted_at=now)
    assert 0.8 < rate.per_second < 1.1


def test_a_few_429s_in_a_short_span_cut_a_slow_rate_only_a_little():
    rate = ProbedRate.starting(0, 1.2, lag_s=0.01, guessed=False)
    for now, refused in ((0.01, True), (0.1, True), (0.9, False), (1.8, True)):
        rate.take(now, math.inf)
        if refused:
            rate.refuse(now + 0.01, admitted_at=now)
    assert 0.8 < rate.per_second < 1.2


def test_a_store_whose_clock_steps_back_does_not_stop_a_slow_start():
    ramp = Ramp()
    ramp.take(ramp.room(1000))
    assert ramp.room(1000) == 0
    assert ramp.room(1000 - 45) > 0
