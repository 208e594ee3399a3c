"""An operator may leave a field or some text out of a namespace's keys."""

import json

import pytest

from resay.core.errors import ConfigError
from tests.support.bodies import RESPONSES, ask, outcomes

DATE = r"\d{4}-\d\d-\d\d"
RULES = f"""
[namespaces.default]
ignore_fields = ["client_metadata", "input[].id"]
ignore_text = ['{DATE}']
"""


def on(day, **more):
    turn = {"id": f"m{day}", "role": "user", "content": f"Today is 2026-05-0{day}."}
    return ask(api=RESPONSES, input=[turn], client_metadata={"session": day}, **more)


async def test_what_is_ignored_hits_and_the_provider_gets_it_as_written(lab, anywhere, provider):
    gateway, client = await anywhere(RULES)
    paid, hit = await client.request(on(1), api=RESPONSES), await gateway.post(on(2), api=RESPONSES)
    assert [each.body for each in provider.requests] == [on(1)]
    assert paid.cache.ignored == ["client_metadata", "input[].id", DATE]
    assert hit.headers["x-resay-cache"] == "hit"
    assert json.loads(hit.headers["x-resay-ignored"]) == paid.cache.ignored
    assert (await client.request(ask())).cache.ignored == []


async def test_rules_hold_in_their_namespace_and_are_in_its_keys(lab, client):
    plain = await client.request(ask())
    lab.configure(RULES)
    (lab.folder / "in.json").write_text(json.dumps({"id": "1", "body": ask()}))
    assert (await lab.cli("key", "in.json")).out.strip() != plain.cache.key


@pytest.mark.parametrize(
    "differing",
    [
        [{"model": "gpt-4o-2024-05-13"}, {"model": "gpt-4o-2024-08-06"}],
        [{"previous_response_id": f"resp_2026-05-0{day}"} for day in (1, 2)],
        [{"instructions": "It is 2026-05-01"}, {"instructions": "It is "}],
    ],
    ids=["a model's date", "an id", "no match at all"],
)
async def test_a_pattern_merges_no_names_and_no_text_without_a_match(lab, differing):
    lab.configure(RULES)
    await lab.worker()
    client = await lab.client()
    results = [
        await client.request(on(1, **more), api=RESPONSES, check=False) for more in differing
    ]
    assert results[0].cache.key != results[1].cache.key


async def test_other_namespaces_keep_all_in_their_keys(lab):
    lab.configure(RULES)
    await lab.worker()
    client = await lab.client()
    results = [await client.request(on(day), api=RESPONSES, namespace="other") for day in (1, 2)]
    assert outcomes(results) == ["miss", "miss"]


async def test_a_pattern_that_takes_too_long_costs_one_request(lab):
    lab.configure("namespaces.default.ignore_text = ['(a|aa)+$']")
    await lab.worker()
    client = await lab.client()
    refused = await client.request(ask("a" * 80 + "!"), check=False)
    assert "is too slow on this request" in refused.error.message
    assert outcomes([await client.request(ask())]) == ["miss"]


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("ignore_text = ['[']", "namespaces.a.ignore_text has '.', which is no pattern"),
        ("ignore_text = 'a'", "namespaces.a.ignore_text is 'a'; use a list"),
        ("ignore_fields = ['input[0].id']", "write a path"),
        ("ignore_fields = ['input[]']", "write a path"),
        ("ignore_fields = ['model']", "any answer would fit"),
    ],
)
def test_a_bad_rule_is_named(lab, rule, words):
    lab.configure(f"namespaces.a.{rule}")
    with pytest.raises(ConfigError, match=words):
        lab.settings()
