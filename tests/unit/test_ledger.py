"""Budgets and shares, as pure steps."""

from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resay.core.settings import Namespace
from resay.engine.limits import ledger
from resay.engine.limits.ledger import Ledger, Need, Reservation, WorkerEntry
from resay.engine.limits.schedule import Demand, Shares


def at(*date):
    return datetime(*date, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("period", "now", "end"),
    [
        ("day", at(2028, 2, 28, 23, 59), at(2028, 2, 29)),
        ("day", at(2028, 3, 1), at(2028, 3, 2)),
        ("month", at(2028, 1, 31, 12), at(2028, 2, 1)),
        ("month", at(2028, 12, 1), at(2029, 1, 1)),
    ],
)
def test_spending_stands_until_its_period_ends(period, now, end):
    its, rules = Ledger(), Namespace(budget_period=period)
    ledger.begin_period(its, rules, now)
    its.spent = 5
    ledger.begin_period(its, rules, end - 1)
    assert (its.spent, its.ends_at) == (5, end)
    ledger.begin_period(its, rules, end)
    assert its.spent == 0


@given(st.lists(st.integers(1, 9), min_size=1, max_size=40), st.integers(0, 30), st.integers(1, 60))
def test_all_but_the_last_reservation_fit_in_the_budget(prices, spent, budget):
    its = Ledger(spent=spent, dearest={"m": 1})
    waiting = {n: Need("m", 0, price) for n, price in enumerate(prices)}
    decided = ledger.admit(its, Namespace(budget_usd=budget), 0, waiting, [], [], 0)
    reserved = [each.dollars for each in decided.values() if isinstance(each, Reservation)]
    assert bool(reserved) == (spent < budget)
    assert not reserved or spent + sum(reserved[:-1]) < budget
    assert len(decided) == len(prices) or spent + sum(reserved) >= budget


def test_a_silent_worker_s_calls_count_as_spent_until_their_period_ends():
    rules, noon = Namespace(budget_usd=5), at(2028, 3, 1, 12)
    its = Ledger(at(2028, 3, 2), 1, {"w": WorkerEntry(reserved=2, most=9, until=noon)})
    assert its.total(noon - 1) == 1
    assert its.total(noon) == 3
    assert ledger.unpack(ledger.FORMAT.pack(its), noon + 7200).total(noon + 7200) == 3
    ledger.begin_period(its, rules, at(2028, 3, 2))
    assert its.total(at(2028, 3, 2)) == 0


def test_the_sample_of_a_ledger_opens():
    packed = bytes.fromhex((Path(__file__).parents[1] / "data/format-1/ledger.hex").read_text())
    its = ledger.unpack(packed, 100)
    assert (its.spent, its.ends_at, its.dearest) == (
        2.5,
        86400,
        {"openai's a": 0.5, "local's b": None},
    )
    assert (its.workers["w"].reserved, its.requests_due) == (1, 101)


def next_team(shares, teams, model="m"):
    team = min(teams, key=shares.lead_of)
    shares.charge([Demand(team, model)], [Demand(each, "m") for each in teams])
    return team


def test_a_team_saves_nothing_up_and_is_not_charged_for_what_nobody_else_wants():
    shares = Shares({"a": 3, "b": 1})
    for _ in range(100):
        next_team(shares, "a")
        shares.charge([Demand("a", "another model")], [Demand("b", "m")])
    assert Counter(next_team(shares, "ab") for _ in range(40)) == {"a": 30, "b": 10}
