"""What every Store must do. A backend joins by adding its name to the `store` fixture."""

import asyncio

import pytest

from resay.backends.store.base import Address, Turn, Write
from resay.backends.store.entries import etag_of
from resay.backends.store.records import DIGESTS_KEPT, MAX_ROWS, OTHER, Counts, Digest, ToolCounts
from resay.core.memory import SMALL, BytePool, ByteReservation
from resay.protocol.messages import RunRef
from tests.support.lab import eventually

KEY = "v1:" + "a" * 64
ODD = "a:b* {é}%2A"
ANSWER, RECEIPT = Address("answer", ODD, KEY), Address("receipt", ODD, KEY, ODD)
LEASE, CALL = Address("lease", ODD, KEY), Address("outcome", ODD, ODD)
OUTPUT = Address("tool", ODD, ODD, "f" * 64)
REPEATS, RUN = Address("repeats", ODD, KEY, ODD), Address("journal", ODD, ODD)
FIRST, SECOND = b"mark-1 first", b"mark-2 second"
LONG, BRIEF = 600, 0.05  # lifetimes


@pytest.fixture(params=["redis", "redis_cluster", "sqlite"])
def store(request, lab):
    if request.param == "redis_cluster":
        request.getfixturevalue("on_cluster")
    if request.param == "sqlite":
        lab.embed()
    return lab.store()


async def get(store, address):
    return (await store.values.get_many([address]))[0]


async def until_gone(store, address):
    async def gone():
        return await get(store, address) is None

    await eventually(gone)


async def test_a_new_store_is_usable_and_passes_its_checks(store):
    await store.check(rights=True)
    assert store.health.problems == {}
    assert store.health.usable.is_set()
    assert {finding.level for finding in await store.examine()} <= {"ok", "warn"}


async def test_values_come_back_in_order_and_each_address_has_its_own(store):
    addresses = [ANSWER, RECEIPT, OUTPUT, CALL, ANSWER._replace(namespace="a")]
    await store.values.put_many({each: repr(each).encode() for each in addresses}, LONG)
    absent = RECEIPT._replace(detail="a")
    found = await store.values.get_many([absent, *addresses])
    assert found == [None, *(repr(each).encode() for each in addresses)]


@pytest.mark.parametrize(("replace", "stored"), [(True, SECOND), (False, FIRST)])
async def test_a_value_is_replaced_only_on_request(store, replace, stored):
    await store.values.put_many({ANSWER: FIRST}, LONG)
    await store.values.put_many({ANSWER: SECOND}, LONG, replace=replace)
    assert await get(store, ANSWER) == stored


async def test_a_value_expires(store):
    await store.values.put_many({ANSWER: FIRST}, BRIEF)
    await until_gone(store, ANSWER)


async def test_a_large_value_is_read_within_a_hold(store):
    large = bytes(4 * SMALL)
    await store.values.put_many({ANSWER: large}, LONG)
    with ByteReservation(BytePool(1 << 30)) as hold:
        assert await store.values.get_many([ANSWER], hold) == [large]
        assert hold.size == len(large)


async def test_discard_removes_only_the_value_with_its_mark(store):
    await store.values.put_many({ANSWER: FIRST, RECEIPT: SECOND}, LONG)
    assert await store.values.discard(etag_of(FIRST), [ANSWER, RECEIPT]) == 1
    assert await store.values.get_many([ANSWER, RECEIPT]) == [None, SECOND]


async def test_of_many_twins_one_takes_the_lease(store):
    holders = await asyncio.gather(*(store.leases.take(LEASE, f"t{n}", LONG) for n in range(50)))
    assert len(set(holders)) == 1
    assert await store.leases.poll(LEASE, holders[0], ByteReservation()) == (True, None)


async def test_a_lease_of_one_request_is_not_that_of_its_key(store):
    await store.leases.take(LEASE, "first", LONG)
    assert await store.leases.take(LEASE._replace(detail=ODD), "second", LONG) == "second"


async def test_a_lease_is_not_taken_where_a_value_has_come(store):
    await store.values.put_many({ANSWER: FIRST}, LONG)
    assert await store.leases.take(LEASE, "first", LONG, [RECEIPT, ANSWER]) == ""
    assert await store.leases.take(LEASE, "second", LONG, [RECEIPT]) == "second"


async def lose_lease(store, holder):
    async def lost():
        return not (await store.leases.poll(LEASE, holder, ByteReservation()))[0]

    await eventually(lost)


async def test_a_lease_that_ran_out_is_revived_once_and_then_passes_on(store):
    await store.leases.take(LEASE, "first", BRIEF)
    await lose_lease(store, "first")
    assert await store.leases.take(LEASE, "second", BRIEF) == "first"
    await lose_lease(store, "first")
    assert await store.leases.take(LEASE, "second", LONG) == "second"


async def test_only_the_holder_renews_a_lease_even_one_that_ran_out(store):
    await store.leases.take(LEASE, "first", BRIEF)
    await lose_lease(store, "first")
    await store.leases.renew(LEASE, "first", LONG)
    await store.leases.renew(LEASE, "second", LONG)
    assert await store.leases.poll(LEASE, "first", ByteReservation()) == (True, None)


@pytest.mark.parametrize(("share", "handed"), [(True, FIRST), (False, None)])
async def test_finishing_writes_shares_and_lets_go(store, share, handed):
    await store.leases.take(LEASE, "first", LONG)
    await store.leases.take(LEASE, "twin", LONG)
    writes = [Write(RECEIPT, LONG), Write(ANSWER, 0)]
    assert await store.leases.finish(LEASE, "first", FIRST, writes, share=share)
    assert await store.values.get_many([RECEIPT, ANSWER]) == [FIRST, None]
    assert await store.leases.poll(LEASE, "first", ByteReservation()) == (False, handed)
    assert await store.leases.take(LEASE, "twin", LONG) == "twin"


async def test_a_shared_outcome_can_be_withdrawn(store):
    await store.leases.take(LEASE, "first", LONG)
    await store.leases.take(LEASE, "twin", LONG)
    await store.leases.finish(LEASE, "first", FIRST, [], share=True)
    await store.leases.withdraw(LEASE, "first")
    assert await store.leases.poll(LEASE, "first", ByteReservation()) == (False, None)


async def test_finishing_does_nothing_over_a_value_that_was_not_seen(store):
    await store.leases.take(LEASE, "first", LONG)
    await store.values.put_many({ANSWER: SECOND}, LONG)
    blind = [Write(RECEIPT, LONG), Write(ANSWER, LONG)]
    assert not await store.leases.finish(LEASE, "first", FIRST, blind, share=True)
    assert await store.values.get_many([RECEIPT, ANSWER]) == [None, SECOND]
    assert await store.leases.poll(LEASE, "first", ByteReservation()) == (True, None)


async def test_finishing_replaces_what_was_seen_and_can_be_repeated(store):
    await store.values.put_many({ANSWER: SECOND}, LONG)
    writes = [Write(ANSWER, LONG, etag_of(SECOND))]
    assert await store.leases.finish(LEASE, "first", FIRST, writes, share=True)
    assert await store.leases.finish(LEASE, "first", FIRST, writes, share=True)
    assert await get(store, ANSWER) == FIRST


async def test_finishing_leaves_the_lease_of_another_holder(store):
    await store.leases.take(LEASE, "second", LONG)
    assert await store.leases.finish(LEASE, "first", FIRST, [], share=True)
    assert await store.leases.poll(LEASE, "second", ByteReservation()) == (True, None)


async def test_an_attempt_belongs_to_its_first_claimant(store):
    claim, run = store.claims.claim_attempt, RunRef(ODD, "turn", 1)
    assert await claim("a", run, FIRST, LONG) == FIRST
    assert await claim("a", run, SECOND, LONG) == FIRST
    assert await claim("b", run, SECOND, LONG) == SECOND
    assert await claim("a", RunRef(ODD, "turn", 2), SECOND, LONG) == SECOND


async def test_repeats_that_come_together_each_get_their_own_sample(store):
    takes = (store.claims.take_sample(REPEATS, f"{ODD}{n}", LONG) for n in range(30))
    assert sorted(await asyncio.gather(*takes)) == list(range(30))
    for other in (REPEATS._replace(detail="a"), REPEATS._replace(namespace="a")):
        assert await store.claims.take_sample(other, "count", LONG) == 0


async def test_a_request_keeps_its_sample_until_it_frees_it_for_the_next(store):
    async def take(ids):
        return [await store.claims.take_sample(REPEATS, each, LONG) for each in ids]

    assert await take("abcdefghijkla") == [*range(12), 0]
    for each in "kccz":
        await store.claims.free_sample(REPEATS, each)
    assert await take("xcy") == [2, 10, 12]


async def test_a_run_s_records_are_kept_once_and_found_by_name(store):
    journal = store.journal
    assert await journal.add(RUN, {"s1": FIRST, "p1": b"x"}, LONG) == len(FIRST) + 5
    size = await journal.add(RUN, {"s2": SECOND, "p1": b"y"}, LONG)
    assert size == len(FIRST + SECOND) + 7
    assert await journal.lacks(RUN, ["p2", "p1"]) == ["p2"]
    assert await journal.get(RUN, ["p1", "p2"]) == [b"x", None]
    assert sorted(await journal.starting_with(RUN, "s")) == [FIRST, SECOND]
    assert [(each.run, each.size) for each in await journal.runs()] == [(RUN, size)]


async def test_a_run_of_many_records_is_read_whole(store):
    records = {f"s{n}": b"%d" % n for n in range(1500)}
    await store.journal.add(RUN, records, LONG)
    assert await store.journal.get(RUN, list(records)) == list(records.values())
    assert await store.journal.lacks(RUN, [*records, "p"]) == ["p"]
    assert sorted(await store.journal.starting_with(RUN, "s")) == sorted(records.values())


async def test_a_run_ends_when_it_is_dropped_or_its_first_records_expire(store):
    dropped, kept = RUN._replace(key="a"), RUN._replace(namespace="a")
    for run, life_s in ((dropped, LONG), (kept, LONG), (RUN, 1), (RUN, LONG)):
        await store.journal.add(run, {f"s{life_s}": FIRST}, life_s)
    await store.journal.drop(dropped)

    async def one_left():
        return [each.run for each in await store.journal.runs()] == [kept]

    await eventually(one_left)
    assert await store.journal.starting_with(RUN, "s") == []
    assert await store.journal.starting_with(dropped, "s") == []


async def test_a_run_is_scanned_and_removed_as_one(store):
    await store.journal.add(RUN, {"s1": FIRST, "p1": SECOND}, LONG)
    [found] = [batch async for batch in store.contents.scan(ODD)]
    assert list(found.values()) == [RUN]
    assert await store.contents.remove(list(found)) == 1
    assert await store.journal.runs() == []


async def test_starts_are_counted_until_they_are_forgotten(store):
    assert [await store.claims.count_start(each, LONG) for each in "aab"] == [1, 2, 1]
    await store.claims.forget_starts("a")
    assert await store.claims.count_start("a", LONG) == 1


async def test_of_many_swaps_from_one_version_one_applies(store):
    seen = await store.limits.read("openai")
    states = [b"\x00\xff %d" % n for n in range(20)]
    swaps = [store.limits.swap("openai", seen.version, state, LONG) for state in states]
    replies = await asyncio.gather(*swaps)
    [winner] = [state for state, (swapped, _) in zip(states, replies, strict=True) if swapped]
    assert [after.state for _, after in replies] == [winner] * 20
    assert (await store.limits.read("other")).state == b""


@pytest.mark.parametrize("state", [b"", b"1"])
async def test_a_swap_replaces_the_whole_state(store, state):
    seen = await store.limits.read("openai")
    assert seen.version
    _, seen = await store.limits.swap("openai", seen.version, b"before", LONG)
    swapped, _ = await store.limits.swap("openai", seen.version, state, LONG)
    assert swapped
    assert (await store.limits.read("openai")).state == state


async def test_the_state_of_limits_expires_and_the_clock_goes_on(store):
    before = await store.limits.read("openai")
    await store.limits.swap("openai", before.version, b"a", BRIEF)

    async def expired():
        return after if not (after := await store.limits.read("openai")).state else None

    assert (await eventually(expired)).now - before.now >= BRIEF - 0.001


async def test_one_runner_has_the_turn_and_the_first_outcome_stands(store):
    calls = store.tool_calls
    assert await calls.take(CALL, "first", LONG, LONG) is Turn.FIRST
    assert await calls.take(CALL, "first", LONG, LONG) is Turn.FIRST
    assert await calls.take(CALL, "second", LONG, LONG) is None
    assert await calls.record(CALL, FIRST, LONG) == FIRST
    assert await calls.record(CALL, SECOND, LONG) == FIRST
    assert await calls.take(CALL, "second", LONG, LONG) == FIRST
    assert await get(store, CALL) == FIRST


async def test_the_runner_after_one_that_died_is_told_so(store):
    await store.tool_calls.take(CALL, "first", LONG, LONG)
    await store.tool_calls.renew(CALL, "first", BRIEF, LONG)
    await store.tool_calls.renew(CALL, "second", LONG, LONG)
    turn = await eventually(lambda: store.tool_calls.take(CALL, "second", LONG, LONG))
    assert turn is Turn.AFTER_A_DEATH


async def test_a_repeated_write_of_counts_is_added_once(store):
    rows = {(ODD, ODD): Counts(requests=2, dollars_spent=0.25)}
    for writer, number in (("a", 1), ("a", 1), ("a", 2), ("b", 1)):
        assert await store.stats.add(writer, number, rows)
    totals = await store.stats.totals()
    assert totals.rows == {(ODD, ODD): Counts(requests=6, dollars_spent=0.75)}
    assert totals.since is not None


async def test_rows_past_the_limit_are_counted_together(store):
    await store.stats.add("a", 1, {("a", str(n)): Counts(requests=1) for n in range(MAX_ROWS + 5)})
    rows = (await store.stats.totals()).rows
    assert rows.pop(OTHER).requests == 5
    assert len(rows) == MAX_ROWS


async def test_tools_are_counted_by_namespace_until_a_reset(store):
    for more in (ToolCounts(0, 1), ToolCounts(1), ToolCounts(1, 0, 1.5)):
        await store.stats.count_tool(ODD, ODD, more)
    await store.stats.add("a", 1, {("a", "b"): Counts(requests=1)})
    assert await store.stats.tool_namespaces() == {ODD}
    assert await store.stats.tool_totals(ODD) == {ODD: ToolCounts(2, 1, 1.5)}
    await store.stats.reset()
    assert await store.stats.tool_totals(ODD) == {}
    assert await store.stats.totals() == (None, {})


async def test_only_the_latest_digests_are_kept_newest_first(store):
    digests = [Digest(str(n), n, {ODD: n}) for n in range(2 * DIGESTS_KEPT)]
    assert await store.digests.remember(ODD, digests[DIGESTS_KEPT:], LONG)
    assert await store.digests.remember(ODD, digests[:DIGESTS_KEPT], LONG)
    assert await store.digests.recall(ODD) == digests[: DIGESTS_KEPT - 1 : -1]
    assert await store.digests.recall("a") == []


async def test_digests_expire(store):
    await store.digests.remember(ODD, [Digest(KEY, 1, {})], BRIEF)

    async def expired():
        return not await store.digests.recall(ODD)

    await eventually(expired)


async def test_the_latest_purges_are_found_for_as_long_as_is_asked(store):
    for selection in (b"1", b"2", b"3"):
        await store.purges.record(selection, 2, LONG)
    assert await store.purges.within(LONG) == [b"2", b"3"]

    async def too_old():
        return not await store.purges.within(BRIEF)

    await eventually(too_old)


@pytest.mark.parametrize("namespace", [ODD, None])
async def test_a_scan_finds_each_address_by_the_name_that_removes_it(store, namespace):
    await store.values.put_many(dict.fromkeys((ANSWER, RECEIPT, OUTPUT, CALL), FIRST), LONG)
    await store.digests.remember(ODD, [Digest(KEY, 1, {})], LONG)
    found = {
        name: at async for batch in store.contents.scan(namespace) for name, at in batch.items()
    }
    assert set(found.values()) == {ANSWER, RECEIPT, OUTPUT, CALL, Address("recent", ODD)}
    assert [store.contents.name_of(address) for address in found.values()] == list(found)
    assert await store.contents.remove(list(found)) == 5
    assert [batch async for batch in store.contents.scan(namespace) if batch] == []


async def test_a_tool_s_expiries_are_those_of_its_latest_lifetime(store):
    for cache_s in (60, 60, 0.5):
        await store.stats.count_tool(ODD, ODD, ToolCounts(0, 1, 0, cache_s, 1, 1))
    assert await store.stats.tool_totals(ODD) == {ODD: ToolCounts(0, 3, 0, 0.5, 1, 1)}


THREAD = Address("session", ODD, ODD)


async def test_a_thread_s_values_are_written_kept_and_removed(store):
    await store.threads.write(THREAD, {ODD: FIRST, "gone": FIRST}, LONG)
    await store.threads.write(THREAD, {ODD: SECOND, "new": SECOND}, LONG, replace=False)
    await store.threads.write(THREAD, {"gone": None}, LONG)
    assert await store.threads.read(THREAD, [ODD, "gone", "new"], LONG) == [FIRST, None, SECOND]
    assert await store.threads.names(THREAD, "", LONG) == ["new", ODD]
    await store.threads.drop(THREAD)
    assert await store.threads.read(THREAD, [ODD], LONG) == [None]
    assert await store.threads.names(THREAD, "", LONG) == []


async def test_a_thread_s_names_come_by_their_start_from_the_last(store):
    await store.threads.write(
        THREAD, dict.fromkeys(["a", "a/1", "a/2", "a/\U0010ffff", "a0"], FIRST), LONG
    )
    assert await store.threads.names(THREAD, "a/", LONG) == ["a/\U0010ffff", "a/2", "a/1"]
    assert await store.threads.names(THREAD, "a/", LONG, 1) == ["a/\U0010ffff"]


async def test_a_read_sets_the_lifetime_of_a_whole_thread(store):
    kept = THREAD._replace(key="kept")
    await store.threads.write(kept, {"a": FIRST, "b": FIRST}, 1)
    await store.threads.read(kept, ["a"], LONG)
    await store.threads.write(THREAD, {"a": FIRST, "b": FIRST}, LONG)
    await store.threads.read(THREAD, ["a"], 1)
    await store.values.put_many({ANSWER: FIRST}, 1.1)
    await until_gone(store, ANSWER)
    await store.threads.write(THREAD, {"c": FIRST}, LONG)
    assert await store.threads.names(THREAD, "", LONG) == ["c"]
    assert await store.threads.read(kept, ["b"], LONG) == [FIRST]


async def test_each_note_on_a_board_has_its_own_lifetime(store):
    boards = store.boards
    assert await boards.post("a", {ODD: FIRST, "empty": b"", "removed": SECOND}, LONG)
    await boards.post("a", {"brief": SECOND}, BRIEF)
    await boards.post("a", {"removed": b""}, 0)
    await boards.post("b", {"other": SECOND}, LONG)

    async def expired():
        return await boards.read("a") == {ODD: FIRST, "empty": b""}

    await eventually(expired)
