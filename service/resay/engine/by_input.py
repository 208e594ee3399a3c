"""The answers of a list that is cached by input, as embeddings are.

Each input has an entry of its own, of the kind `vector`. Its `body` is the part's value, its `echo`
is the rest of the part, and its `payer` is the key of the list that paid for it.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from resay.backends.store.base import Address, ValueReader
from resay.backends.store.entries import Entry, as_entry, pack
from resay.core import jsontext
from resay.core.memory import ByteReservation
from resay.engine.plan import Plan
from resay.protocol.apis.splitting import Part, shared_out
from resay.protocol.messages import Usage

_READ_STEP = 512
_GROWTH = 6  # from a stored vector to the same as JSON, with both in memory


class Split(NamedTuple):
    """How a call for a list came by its answer."""

    paid: Mapping[str, Entry]  # by the input's key, and only those that are fit to store
    inputs_hit: int
    saved: Usage

    def values(self, plan: Plan, whole: Entry) -> dict[Address, bytes]:
        """What to store. The list itself leaves an entry with no body, for `resay explain`."""
        vectors = {_address(plan, key): pack(entry) for key, entry in self.paid.items()}
        listed = Address("listed", plan.namespace, plan.key)
        return vectors | {listed: pack(replace(whole, body=b""))}


async def read(
    values: ValueReader, plan: Plan, keys: Iterable[str], memory: ByteReservation
) -> dict[str, Entry]:
    """The entries that are stored, by their keys. Raises CacheDown."""
    wanted, found, size = list(dict.fromkeys(keys)), {}, 0
    for start in range(0, len(wanted), _READ_STEP):
        step = wanted[start : start + _READ_STEP]
        stored = await values.get_many([_address(plan, key) for key in step])
        for key, raw in zip(step, stored, strict=True):
            if raw and (entry := as_entry(raw)):
                found[key], size = entry, size + len(entry.body)
        await memory.cover(size * _GROWTH)
    return found


def sizes_of(plan: Plan, entries: Mapping[str, Entry]) -> dict[str, int]:
    assert plan.api.splitter
    size_of = plan.api.splitter.size_of
    return {key: size_of(plan.parameters, entry.body) for key, entry in entries.items()}


def of_one_size(plan: Plan, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """The usable entries that have the size of the newest. The others are of an earlier model."""
    sizes = {key: size for key, size in sizes_of(plan, entries).items() if size}
    newest = max(sizes, key=lambda key: entries[key].stored_at, default="")
    return {key: entries[key] for key, size in sizes.items() if size == sizes[newest]}


def take_apart(asked: Plan, whole: Entry) -> dict[str, Entry] | None:
    """The entries of the inputs that were `wanted`, or None if the answer lacks any."""
    splitter, body = asked.api.splitter, asked.upstream_body()
    assert splitter and asked.wanted
    if (parts := splitter.take_apart(body, jsontext.decode(whole.body))) is None:
        return None
    usages = shared_out(asdict(whole.usage or Usage()), splitter.weights(body))
    common = replace(whole, payer=asked.key, request_id=None, flaw=None)
    return {
        asked.input_keys[position]: replace(
            common, body=value, echo=jsontext.encode(rest), usage=msgspec.convert(usage, Usage)
        )
        for position, (value, rest), usage in zip(asked.wanted, parts, usages, strict=True)
    }


def join(plan: Plan, entries: Mapping[str, Entry], charged: Sequence[str]) -> Entry:
    """The whole list's answer. It is as old as its oldest part. Raises Refused."""
    assert plan.api.splitter
    parts = {key: Part(each.body, jsontext.decode(each.echo)) for key, each in entries.items()}
    in_order, billed = [parts[key] for key in plan.input_keys], [parts[key] for key in charged]
    return Entry(
        entries[plan.input_keys[0]].answer_id,
        plan.api.name,
        plan.model,
        body=plan.api.splitter.join(plan.parameters, in_order, billed, plan.max_result_bytes),
        begun_at=min(each.begun_at for each in entries.values()),
        stored_at=min(each.stored_at for each in entries.values()),
        usage=total_of(entries[key] for key in charged),
        users=plan.users,
    )


def total_of(entries: Iterable[Entry]) -> Usage:
    usages = [each.usage or Usage() for each in entries]
    costs = [each.cost_usd for each in usages]
    return Usage(
        sum(each.input_tokens for each in usages),
        sum(each.output_tokens for each in usages),
        None if None in costs else round(sum(filter(None, costs), 0.0), 15),
        usages[0].tier if usages else "standard",
        sum(each.saved_by_waiting_usd for each in usages),
    )


def _address(plan: Plan, key: str) -> Address:
    return Address("vector", plan.namespace, key)
