"""The one decision between a hit, a miss and a refusal."""

from datetime import UTC, datetime

import pytest

from resay.backends.store.entries import Entry, FailedCall
from resay.core.errors import Code
from resay.engine.decide import Found, Hit, Miss, Refusal, Seen, decide
from resay.protocol.messages import Error
from tests.support.bodies import ask
from tests.support.keys import plan_of

ARRIVED_AT, NOW = 1000, 1010
PASSED = datetime.fromtimestamp(NOW, UTC).isoformat()
OLD = Entry("old", "openai.chat", "m", b"{}", begun_at=900, stored_at=910)
NEW = Entry("new", "openai.chat", "m", b"{}", begun_at=1001, stored_at=1005)
FAILURE = FailedCall(Error.of(Code.PROVIDER_ERROR, "no"), begun_at=1001)
STORED, PAID = Seen(answer=Found(OLD)), Seen(receipt=Found(OLD))


def planned(body=None, deadline=None, api="openai.chat", **cache):
    return plan_of(body or ask(), api, deadline=deadline, cache=cache)


@pytest.mark.parametrize(
    ("asked", "seen", "decision"),
    [
        ({}, Seen(), Miss("absent")),
        ({}, STORED, Hit(OLD)),
        ({}, Seen(answer=Found(unreadable="corrupt")), Miss("absent")),
        ({}, Seen(answer=Found(unreadable="unknown_format")), Miss("unknown_format")),
        ({}, Seen(outage="away"), Miss("absent")),
        ({"max_age_s": 100}, STORED, Hit(OLD)),
        ({"max_age_s": 99}, STORED, Miss("too_old")),
        ({"mode": "off"}, STORED, Miss("mode_off")),
        ({"mode": "refresh"}, STORED, Miss("refresh")),
        ({"mode": "refresh"}, Seen(answer=Found(NEW)), Hit(NEW)),
        ({"mode": "off"}, PAID, Hit(OLD, repeat=True)),
        ({"deadline": PASSED}, PAID, Hit(OLD, repeat=True)),
        ({"max_age_s": 0}, Seen(twin=OLD), Hit(OLD)),
        ({}, Seen(twin=FAILURE), Hit(FAILURE)),
        ({"mode": "refresh"}, Seen(twin=OLD), Miss("refresh")),
        ({"mode": "refresh"}, Seen(twin=NEW), Hit(NEW)),
    ],
)
def test_hits_and_misses(asked, seen, decision):
    assert decide(planned(**asked), seen, ARRIVED_AT, NOW) == decision


@pytest.mark.parametrize(
    ("asked", "seen", "code"),
    [
        ({"mode": "only"}, Seen(), "not_cached"),
        ({"mode": "only", "max_age_s": 1}, STORED, "not_cached"),
        ({"mode": "only"}, Seen(outage="away"), "cache_down"),
        ({"deadline": PASSED}, STORED, "expired"),
        ({"deadline": PASSED, "mode": "only"}, Seen(outage="away"), "expired"),
        ({"api": "openai.responses", "body": {"background": True}}, PAID, "unsupported"),
    ],
)
def test_refusals(asked, seen, code):
    decided = decide(planned(**asked), seen, ARRIVED_AT, NOW)
    assert isinstance(decided, Refusal)
    assert decided.error.code == code


def test_a_plan_holds_the_parameters_as_they_were_written_and_no_history():
    body = ask(stop="END", tools=[{"type": "function", "function": {"name": "a"}}], n=1)
    assert planned(body).parameters == {name: body[name] for name in body.keys() - {"messages"}}
