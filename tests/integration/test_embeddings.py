"""Embeddings are cached by input."""

import asyncio
import base64
import json
import random
import struct

import pytest

from resay.backends.store.base import Address
from resay.backends.store.entries import Entry, pack
from resay.testing import Http
from tests.support.bodies import EMBEDDINGS, ask, outcomes
from tests.support.lab import eventually


def embed(client, inputs, cache=None, **more):
    return client.request(ask(inputs, EMBEDDINGS, **more), api=EMBEDDINGS, cache=cache, check=False)


def vectors(result):
    assert [each["index"] for each in result.body["data"]] == list(range(len(result.body["data"])))
    return [each["embedding"] for each in result.body["data"]]


def sent(provider):
    return [each.body["input"] for each in provider.requests]


def listing(*embeddings, **more):
    return Http({"data": [{"index": n, "embedding": e} for n, e in enumerate(embeddings)], **more})


async def test_a_list_pays_once_for_each_new_text_and_comes_back_in_order(anywhere, provider):
    gateway, client = await anywhere()
    a, b = vectors(await embed(client, ["a", "b"]))
    mixed = await embed(client, ["c", "b", "c", "a", "d"])
    reply = await gateway.post(ask(["d", "a", "d"], EMBEDDINGS), api=EMBEDDINGS)

    assert sent(provider) == [["a", "b"], ["c", "d"]]
    c, *_, d = vectors(mixed)
    assert vectors(mixed) == [c, b, c, a, d]
    assert len({str(each) for each in (a, b, c, d)}) == 4
    assert (mixed.cache.outcome, mixed.cache.inputs_hit, mixed.cache.inputs) == ("miss", 2, 5)
    assert mixed.usage.input_tokens == mixed.body["usage"]["prompt_tokens"] == 20
    assert (reply.headers["x-resay-cache"], reply.headers["x-resay-inputs-hit"]) == ("hit", "3/3")
    assert [each["embedding"] for each in json.loads(reply.said)["data"]] == [d, a, d]
    assert json.loads(reply.said)["usage"] == {"prompt_tokens": 20, "total_tokens": 20}


async def test_what_the_inputs_that_hit_had_cost_counts_as_saved(lab, worker, client):
    await embed(client, ["a", "b"])
    await embed(client, ["a", "c"])
    await worker.until("resay_tokens_spent_total", 40)
    assert await worker.metric("resay_tokens_saved_total") == 10
    store = lab.store()

    async def saved():
        return [row.tokens_saved for row in (await store.stats.totals()).rows.values()] == [10]

    await eventually(saved)


async def test_floats_and_base64_share_vectors_and_lose_no_digit(client, provider):
    decimals = [-0.006929283, 0.1, *[0] * 6]
    provider.then(listing(decimals))
    assert vectors(await embed(client, "a")) == vectors(await embed(client, ["a"])) == [decimals]
    a, b = vectors(await embed(client, ["a", "b"], encoding_format="base64"))
    assert base64.b64decode(a) == struct.pack("<8f", *decimals)
    assert vectors(await embed(client, "b")) == [list(struct.unpack("<8f", base64.b64decode(b)))]
    assert sent(provider) == ["a", ["b"]]


@pytest.mark.parametrize(
    ("more", "embedding"),
    [
        ({"encoding_format": "base64"}, [0.1, 0.2]),  # from a server that has no base64
        ({"output_dtype": "int8"}, [1, -3]),
        ({"output_dtype": "int8", "encoding_format": "base64"}, "AQID"),
        ({}, "AQIDBA=="),
    ],
)
async def test_other_forms_hit_as_the_provider_wrote_them(client, provider, more, embedding):
    provider.then(listing(embedding))
    results = [await embed(client, "a", **more) for _ in range(2)]
    assert outcomes(results) == ["miss", "hit"]
    assert (
        json.dumps(vectors(results[0]))
        == json.dumps(vectors(results[1]))
        == json.dumps([embedding])
    )


async def test_token_ids_are_inputs_too(client, provider):
    [one] = vectors(await embed(client, [1, 2]))
    assert vectors(await embed(client, [[3], [1, 2]]))[1] == one
    assert sent(provider) == [[1, 2], [[3]]]


@pytest.mark.parametrize("other", [{"model": "other"}, {"dimensions": 4}, {"input_type": "query"}])
async def test_no_vector_is_shared_between_settings(client, other):
    await embed(client, ["a"])
    assert (await embed(client, ["a", "b"], **other)).cache.inputs_hit == 0


async def test_a_list_whose_vectors_may_depend_on_each_other_stays_whole(client, provider):
    results = [await embed(client, list(texts), late_chunking=True) for texts in ("ab", "ab", "ac")]
    assert outcomes(results) == ["miss", "hit", "miss"]
    assert sent(provider) == [["a", "b"], ["a", "c"]]


async def test_an_answer_that_lacks_an_embedding_is_never_joined(client, provider):
    await embed(client, "a")
    provider.then(listing([0.5]), listing([0.5]))
    assert (await embed(client, ["a", "b", "c"])).error.code == "provider_error"
    assert (await embed(client, ["b", "c"])).cache.reason == "incomplete"
    assert (await embed(client, ["b", "c"])).cache.inputs_hit == 0


async def test_a_stored_whole_list_hits_until_it_is_refreshed(lab, client, provider):
    key = (await embed(client, ["a", "b"], "only")).cache.key
    whole = Entry("old", EMBEDDINGS, "m", json.dumps(listing([1.5], [2.5]).body).encode(), 1, 1)
    await lab.store().values.put_many({Address("answer", "default", key): pack(whole)}, 600)
    assert vectors(await embed(client, ["a", "b"])) == [[1.5], [2.5]]
    fresh = await embed(client, ["a", "b"], "refresh")
    assert vectors(await embed(client, ["a", "b"])) == vectors(fresh) != [[1.5], [2.5]]
    await embed(client, ["a", "c"], {"max_age_s": 0})
    await embed(client, ["c", "c"], "off")
    assert sent(provider) == [["a", "b"], ["a", "c"], ["c", "c"]]


async def test_twins_on_two_workers_share_one_call(lab, client, provider):
    await lab.worker()
    provider.hold()
    twins = asyncio.gather(*(embed(client, ["a", "b"]) for _ in range(6)))
    await provider.wait_for_calls(1)
    provider.release()
    assert len({str(vectors(each)) for each in await twins}) == provider.calls == 1


async def test_a_vector_that_goes_during_the_call_is_paid_for_too(lab, client, provider):
    [a] = vectors(await embed(client, "a"))
    provider.hold()
    asking = asyncio.create_task(embed(client, ["a", "b"]))
    await provider.wait_for_calls(2)
    await lab.redis.delete(*await lab.keys("vector"))
    provider.release()
    assert vectors(await asking)[0] == a
    assert (await asking).usage.input_tokens == 40


async def test_vectors_take_little_more_than_their_floats_and_few_round_trips(lab, provider, redis):
    await lab.worker()
    client, noise = await lab.client(), random.Random(1)
    texts = [str(number) for number in range(600)]
    floats = (struct.pack("<1024f", *(noise.gauss() for _ in range(1024))) for _ in texts)
    provider.then(listing(*(base64.b64encode(each).decode() for each in floats)))
    await embed(client, texts, encoding_format="base64")
    stored = [
        await lab.redis.strlen(key)
        for kind in ("vector", "answer", "receipt")
        for key in await lab.keys(kind)
    ]
    assert sum(stored) < 1.1 * 600 * 4096
    await lab.redis.config_resetstat()
    assert (await embed(client, texts[::-1], encoding_format="base64")).cache.outcome == "hit"
    assert (await lab.redis.info("commandstats"))["cmdstat_evalsha"]["calls"] < 10


async def test_many_repeats_of_a_large_vector_are_refused_before_they_are_written_out(lab):
    await lab.worker(RESAY_MAX_RESULT_BYTES="100000")
    result = await embed(await lab.client(), ["a"] * 1000, dimensions=100)
    assert result.error.code == "result_too_large"


async def test_vectors_are_explained_exported_imported_and_purged(lab, client, provider):
    first = await embed(client, ["a", "b"])
    await embed(client, ["b", "c"])
    assert json.loads((await lab.cli("explain", first.cache.key, "--json")).out)["hit"]
    await lab.cli("export", "-o", "all.jsonl")
    ran = await lab.cli("purge", "--key", first.cache.key, "--yes", "--json")
    assert json.loads(ran.out)["found"]["vectors"] == 2
    assert outcomes([await embed(client, text, "only") for text in "abc"]) == [
        "miss",
        "miss",
        "hit",
    ]
    await lab.cli("purge", "--model", "text-embedding-3-small", "--yes")
    assert await lab.keys("vector") == []
    await lab.cli("import", "all.jsonl")
    assert vectors(await embed(client, ["a", "b"], "only")) == vectors(first)


NOT_A_NUMBER = base64.b64encode(struct.pack("<2f", float("nan"), 1)).decode()


@pytest.mark.parametrize(
    ("bad", "more"),
    [([0.0, 0.0], {}), ([None, 1.0], {}), (NOT_A_NUMBER, {"encoding_format": "base64"})],
)
async def test_a_vector_that_is_of_no_use_is_asked_for_again(client, provider, bad, more):
    provider.then(listing([1.0, 2.0], bad, [5.0, 6.0]), listing([3.0, 4.0]))
    first = await embed(client, ["a", "b", "c"], **more)
    assert first.cache.reason == "bad_vector"
    assert vectors(await embed(client, ["a", "b", "c"])) == [[1, 2], [3, 4], [5, 6]]
    assert sent(provider) == [["a", "b", "c"], ["b"]]


async def test_a_list_that_is_cached_whole_is_not_stored_with_zeros(client, provider):
    provider.then(listing([0.0, 0.0]), listing([3.0, 4.0]))
    results = [await embed(client, "a", late_chunking=True) for _ in range(2)]
    assert vectors(results[1]) == [[3, 4]]


@pytest.mark.parametrize("third_is_stored", [False, True])
async def test_the_vectors_of_one_answer_have_one_size(client, provider, third_is_stored):
    provider.script = lambda asked: listing(*[[0.5] * 4] * len(asked.body["input"]))
    await embed(client, ["a", "b"])
    provider.script = lambda asked: listing(*[[0.5] * 8] * len(asked.body["input"]))
    if third_is_stored:
        await embed(client, ["c"])
    assert list(map(len, vectors(await embed(client, ["a", "c", "b"])))) == [8, 8, 8]
    assert sent(provider) == [["a", "b"], ["c"], ["a", "b"]]
    assert outcomes([await embed(client, ["a", "c", "b"])]) == ["hit"]
