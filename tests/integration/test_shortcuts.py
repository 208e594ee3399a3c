"""A gateway that publishes straight to a dispatch queue, with its key, changes no result."""

import json

import pytest

from resay.backends.broker.headers import GATEWAY, KEYED, ON_BEHALF_OF
from resay.engine.plan import make_keyed_plan, with_checksums
from resay.testing import Http
from tests.support.bodies import ask
from tests.support.lab import eventually


@pytest.fixture(autouse=True)
def trusting(monkeypatch):
    """A slow machine must not run out of the time for which a route is trusted."""
    monkeypatch.setattr("resay.engine.channel.shortcuts._TRUSTED_S", 600)


@pytest.fixture
def keyings(monkeypatch):
    """The bodies that have been keyed in this process."""
    from resay.engine import plan

    keyed, key_body = [], plan.key_body
    monkeypatch.setattr(plan, "key_body", lambda *a, **k: keyed.append(a[0]) or key_body(*a, **k))
    return keyed


async def test_a_miss_is_keyed_once_and_is_found_under_that_key(lab, gateway, client, keyings):
    await gateway.post(ask("first"))
    keyings.clear()
    miss = await gateway.post(ask("second"))
    assert len(keyings) == 1
    hit = await client.request(ask("second"))
    assert (hit.cache.outcome, hit.cache.key) == ("hit", miss.headers["x-resay-key"])

    async def explained():
        return miss.headers["x-resay-key"] in str(await lab.store().digests.recall("default"))

    await eventually(explained)


async def test_the_workers_settings_decide_where_a_miss_goes(lab, provider):
    local = await lab.another_provider()
    gateway = await lab.gateway()
    lab.configure(f'providers.local = {{base_url = "{local.openai_url}", models = ["gpt-*"]}}')
    await lab.worker()
    for number in range(3):
        assert (await gateway.post(ask(str(number)))).status == 200
    assert (local.calls, provider.calls) == (3, 0)


async def test_callers_are_told_at_once_when_the_key_stops_working(gateway, provider):
    await gateway.post(ask("first"))
    provider.script = lambda _: Http({"error": {"code": "invalid_api_key"}}, 401)
    assert [(await gateway.post(ask(str(n)))).status for n in range(8)] == [401] * 8


@pytest.mark.parametrize(
    ("user", "gateways_settings", "taken"),
    [
        ("guest", {}, True),
        (None, {}, False),
        ("guest", {"RESAY_OPENAI_BASE_URL": "http://127.0.0.1:1/v1"}, False),
    ],
    ids=["a gateway's", "a publisher's", "under other settings"],
)
async def test_a_key_is_taken_only_from_a_gateway_with_the_same_settings(
    lab, worker, user, gateways_settings, taken
):
    other = json.dumps({"id": "1", "body": ask("another")}).encode()
    handed = with_checksums(*make_keyed_plan(other, lab.settings(**gateways_settings))).handover()
    headers = {KEYED: handed.as_header(), ON_BEHALF_OF: GATEWAY}
    await lab.publish({"id": "1", "body": ask()}, "dispatch.openai", headers=headers, user_id=user)
    assert ((await lab.result())["cache"]["key"] == handed.key) == taken
