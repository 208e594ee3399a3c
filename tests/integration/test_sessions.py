"""Session state, on both stores."""

import os
from unittest import mock

import pytest

import resay
from tests.support.bodies import ask


@pytest.fixture
def opened(lab):
    async def open_sessions(**options):
        with mock.patch.dict(os.environ, lab.env):
            return await lab.stack.enter_async_context(resay.Sessions(**options))

    return open_sessions


@pytest.fixture(params=["redis", "sqlite"])
async def sessions(request, lab, opened):
    if request.param == "sqlite":
        lab.embed()
    return await opened()


async def test_fields_are_set_read_and_removed(sessions, opened):
    fields = {"plan": ["ebb", {"at": 1.5}], "nothing": None, "long": "é" * 100_000}
    await sessions.update("a", fields)
    await sessions.set("a", "gone", 1)
    await sessions.delete("a", "gone")
    other = await opened()
    assert await other.get_all("a") == fields
    assert await other.get("a", "nothing", "default") is None
    assert await other.get("a", "gone", "default") == "default"


async def test_no_thread_touches_another(sessions, opened):
    names = ["a", "a:b", "a*", "a}:names", "{a}", "a%3Ab", "A"]
    elsewhere = await opened(namespace="default:a")
    await elsewhere.set("a", "b:c", "elsewhere")
    for name in names:
        await sessions.set(name, "b:c", name)
    await sessions.clear("a")
    assert [await sessions.get_all(name) for name in names[1:]] == [{"b:c": n} for n in names[1:]]
    assert await sessions.threads() == sorted(names[1:])
    assert await elsewhere.get("a", "b:c") == "elsewhere"


async def test_a_purge_of_the_cache_leaves_sessions(lab, sessions):
    await sessions.set("a", "b", 1)
    assert (await lab.cli("purge", "--namespace", "default", "--yes")).code == 0
    assert await sessions.get("a", "b") == 1


async def test_what_cannot_be_stored_is_refused_whole(sessions):
    with pytest.raises(TypeError, match="when is a set"):
        await sessions.update("a", {"fine": 1, "when": {1}})
    with pytest.raises(ValueError, match="a thread is named ''"):
        await sessions.get("", "a")
    assert await sessions.threads() == []


async def test_an_expired_thread_leaves_no_row_in_the_file(lab, opened):
    lab.embed()
    await (await opened(ttl_s=0.001)).set("a", "b", 1)
    await (await lab.client()).request(ask())
    assert [
        at
        async for batch in lab.store().contents.scan(None)
        for at in batch.values()
        if at.kind == "field"
    ] == []


async def test_a_thread_has_no_lifetime_unless_the_program_gives_one(lab, opened):
    await (await opened(ttl_s=30 * 86400)).set("older", "b", 1)
    sessions = await opened()
    await sessions.set("new", "b", 1)
    assert await sessions.get("older", "b") == 1
    assert [await lab.redis.ttl(key) for key in await lab.keys("session")] == [-1] * 4


async def test_doctor_checks_the_redis_that_sessions_have_to_themselves(lab, worker, opened):
    own = await lab.start_redis("maxmemory 50mb", "maxmemory-policy volatile-lru")
    lab.configure(sessions_redis_url=own.url)
    await (await opened()).set("own", "b", 1)
    assert await (await opened(redis_url=own.url)).threads() == ["own"]
    _, [failure] = await lab.doctor()
    assert "noeviction" in failure
    await own.stop(0)
    _, [failure] = await lab.doctor()
    assert "RESAY_SESSIONS_REDIS_URL" in failure
