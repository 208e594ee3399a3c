"""A purge reaches every place, and a namespace bounds how long things are kept."""

import asyncio
import json

import pytest

from resay.backends.store import bucket
from resay.testing import Http
from tests.support.bodies import CHAT, EMBEDDINGS, MESSAGES, RESPONSES, ask, outcomes
from tests.support.lab import eventually

PLACES = ("answers", "vectors", "receipts", "kept_results", "journal_runs")
PLACES += ("bucket_objects", "dead_letters")


async def purge(lab, *options):
    ran = await lab.cli("purge", "--json", *options)
    assert ran.code == 0, ran.err
    return {place: count for place, count in json.loads(ran.out)["found"].items() if count}


async def leave_traces(lab, client, user, namespace):
    """In every place that there is. Gives the request that is answered."""
    said, where = ask(f"of {user}", user=user), {"namespace": namespace}
    await client.request(said, id=user, keep_result_s=600, run={"id": user}, **where)
    await client.request(ask(f"once {user}", user=user), cache="off", run={"id": user}, **where)
    vectors = ask([f"text of {user}"], EMBEDDINGS, user=user)
    await client.request(vectors, api=EMBEDDINGS, run={"id": user}, **where)
    lab.provider.then(Http({}, 501))
    await client.request(ask("fails", user=user), run={"id": user}, check=False, **where)
    before = await lab.depth("dead")
    await lab.publish({"id": "invalid", "body": said, "api": "nothing", **where})
    undelivered = {"id": "undelivered", "body": said, "run": {"id": user}, "cache": {"sample": 0}}
    await lab.publish(undelivered | where, reply_to="nobody")
    await lab.until_depth("dead", before + 2)
    return said


@pytest.mark.parametrize("selection", [("--user", "ann"), ("--namespace", "support")])
async def test_a_purge_reaches_every_place_and_spares_the_others(lab, selection):
    lab.configure("namespaces.'*'.journal = true", bucket_url=(lab.folder / "b").as_uri())
    worker, client = await lab.worker(), await lab.client()
    anns = await leave_traces(lab, client, "ann", "support")
    bobs = await leave_traces(lab, client, "bob", "sales")
    await worker.stop()  # which writes the journal
    spared = await purge(lab, "--user", "bob", "--dry-run")

    found = await purge(lab, *selection, "--yes")
    assert found.keys() >= set(PLACES)
    assert found["dead_letters"] == 3
    assert await purge(lab, "--user", "ann", "--dry-run") == {}
    left = {name.split(b":")[1] for name in await lab.keys("*") if b":support:" in name}
    assert left <= {b"repeats", b"recent", b"pin"}  # which hold no text
    assert list((lab.folder / "b").glob("support/*/*")) == []
    assert await purge(lab, "--user", "bob", "--dry-run") == spared

    await lab.worker()
    again = [
        await client.request(body, namespace=namespace)
        for body, namespace in ((anns, "support"), (bobs, "sales"))
    ]
    assert outcomes(again) == ["miss", "hit"]


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        (CHAT, {"safety_identifier": "é 7"}),
        (RESPONSES, {"safety_identifier": "é 7"}),
        (MESSAGES, {"metadata": {"user_id": "é 7"}}),
    ],
)
async def test_a_user_is_known_by_each_api_s_own_field_also_after_an_export(lab, api, fields):
    lab.embed()
    await (await lab.client()).request(ask(api=api, **fields), api=api)
    assert (await lab.cli("export", "-o", "a.jsonl")).code == 0
    assert await purge(lab, "--user", "é", "--yes") == {}
    assert await purge(lab, "--user", "é 7", "--yes") == {"answers": 1}
    assert (await lab.cli("import", "a.jsonl")).code == 0
    assert await purge(lab, "--user", "é 7", "--yes") == {"answers": 1}


async def test_a_call_under_way_does_not_undo_an_erasure(lab, provider):
    lab.configure(bucket_url=(lab.folder / "b").as_uri())
    await lab.worker()
    client = await lab.client()
    provider.hold()
    asking = asyncio.gather(*(client.request(ask(each, user=each)) for each in ("ann", "bob")))
    await provider.wait_for_calls(2)
    await purge(lab, "--user", "ann", "--yes")
    provider.release()
    assert [each.cache.reason for each in await asking] == ["purged", None]
    assert await purge(lab, "--user", "ann", "--dry-run") == {}


async def test_a_place_that_is_away_fails_the_purge_and_spares_no_other(lab, client):
    await client.request(ask())
    ran = await lab.cli("purge", "-n", "default", "-y", RESAY_AMQP_URL="amqp://127.0.0.1:1/")
    assert ran.code == 1
    assert "Dead letters were not reached" in ran.err
    assert await lab.keys("answer") == []


async def test_expired_objects_are_removed_on_request(lab):
    lab.embed()
    lab.configure(bucket_url=(folder := lab.folder / "b").as_uri())
    client = await lab.client()
    await client.request(ask("brief"), cache={"ttl_s": 0.001})
    key = (await client.request(ask("lasting"))).cache.key
    (foreign := folder / "default/answer/notes.txt").write_text("of someone else")
    assert await purge(lab, "--expired", "--yes") == {"bucket_objects": 1}
    assert {each.name for each in foreign.parent.iterdir()} == {key.replace(":", "-"), foreign.name}


async def test_max_ttl_s_caps_every_lifetime_that_is_asked_for(lab):
    toml = "[namespaces.default]\nmax_ttl_s = 4000\njournal = true"
    lab.configure(toml, bucket_url=(lab.folder / "b").as_uri())
    await lab.worker()
    client, years = await lab.client(), 300_000_000
    await client.request(ask(), cache={"ttl_s": years}, keep_result_s=years)
    await client.request(ask("by default"))
    await client.request(ask(), api="nothing", keep_result_s=years, check=False)
    await lab.cli("export", "-o", "a.jsonl")
    await eventually(lambda: lab.keys("journal"))

    async def longest():
        keys = [key for kind in ("answer", "result", "journal") for key in await lab.keys(kind)]
        assert len(keys) == 5
        now, files = (await lab.redis.time())[0], list((lab.folder / "b").glob("*/*/*"))
        names = (str(each.relative_to(lab.folder / "b")) for each in files)
        objects = map(bucket.unpack, names, (each.read_bytes() for each in files), [b""] * 2)
        return max(*[await lab.redis.ttl(key) for key in keys], *(e[1] - now for e in objects))

    assert 3900 < await longest() <= 4001
    assert (await lab.cli("import", "a.jsonl", "--ttl", years)).code == 0
    assert 3900 < await longest() <= 4001
