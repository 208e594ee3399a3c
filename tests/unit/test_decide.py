"""The one decision between a hit, a miss and a refusal."""

from datetime import UTC, datetime

import pytest

from resay.backends.store.entries import Entry, FailedCall
from resay.core.errors import Code
from resay.engine.decide import CacheLookup, Hit, Miss, Rejected, StoredValue, decide
from resay.protocol.messages import Error
from tests.support.bodies import ask
from tests.support.keys import plan_of

ARRIVED_AT, NOW = 1000, 1010
PASSED = datetime.fromtimestamp(NOW, UTC).isoformat()
OLD = Entry("old", "openai.chat", "m", b"{}", begun_at=900, stored_at=910)
NEW = Entry("new", "openai.chat", "m", b"{}", begun_at=1001, stored_at=1005)
FAILURE = FailedCall(Error.of(Code.PROVIDER_ERROR, "no"), begun_at=1001)
STORED, PAID = CacheLookup(answer=StoredValue(OLD)), CacheLookup(receipt=StoredValue(OLD))


def planned(body=None, deadline=None, api="openai.chat", **cache):
    return plan_of(body or ask(), api, deadline=deadline, cache=cache)


@pytest.mark.parametrize(
    ("asked", "seen", "decision"),
    [
        ({}, CacheLookup(), Miss("absent")),
        ({}, STORED, Hit(OLD)),
        ({}, CacheLookup(answer=StoredValue(unreadable="corrupt")), Miss("absent")),
        ({}, CacheLookup(answer=StoredValue(unreadable="unknown_format")), Miss("unknown_format")),
        ({}, CacheLookup(outage="away"), Miss("absent")),
        ({"max_age_s": 100}, STORED, Hit(OLD)),
        ({"max_age_s": 99}, STORED, Miss("too_old")),
        ({"mode": "off"}, STORED, Miss("mode_off")),
        ({"mode": "refresh"}, STORED, Miss("refresh")),
        ({"mode": "refresh"}, CacheLookup(answer=StoredValue(NEW)), Hit(NEW)),
        ({"mode": "off"}, PAID, Hit(OLD, repeat=True)),
        ({"deadline": PASSED}, PAID, Hit(OLD, repeat=True)),
        ({"max_age_s": 0}, CacheLookup(twin=OLD), Hit(OLD)),
        ({}, CacheLookup(twin=FAILURE), Hit(FAILURE)),
        ({"mode": "refresh"}, CacheLookup(twin=OLD), Miss("refresh")),
        ({"mode": "refresh"}, CacheLookup(twin=NEW), Hit(NEW)),
    ],
)
def test_hits_and_misses(asked, seen, decision):
    assert decide(planned(**asked), seen, ARRIVED_AT, NOW) == decision


@pytest.mark.parametrize(
    ("asked", "seen", "code"),
    [
        ({"mode": "only"}, CacheLookup(), "not_cached"),
        ({"mode": "only", "max_age_s": 1}, STORED, "not_cached"),
        ({"mode": "only"}, CacheLookup(outage="away"), "cache_down"),
        ({"deadline": PASSED}, STORED, "expired"),
        ({"deadline": PASSED, "mode": "only"}, CacheLookup(outage="away"), "expired"),
        ({"api": "openai.responses", "body": {"background": True}}, PAID, "unsupported"),
    ],
)
def test_refusals(asked, seen, code):
    decided = decide(planned(**asked), seen, ARRIVED_AT, NOW)
    assert isinstance(decided, Rejected)
    assert decided.error.code == code


def test_a_plan_holds_the_parameters_as_they_were_written_and_no_history():
    body = ask(stop="END", tools=[{"type": "function", "function": {"name": "a"}}], n=1)
    assert planned(body).parameters == {name: body[name] for name in body.keys() - {"messages"}}
