"""Reads the journal: its runs, and the requests of their steps."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from resay.backends.store import journal, packing
from resay.backends.store.base import Address, Journal
from resay.backends.store.journal import JournalAnswer, JournalScope, JournalStep
from resay.backends.store.records import Counts
from resay.core.errors import ResayError
from resay.engine.explain.causes import Question

NO_RUN = (
    "The journal has no run. `resay run` writes to it, and so do namespaces with `journal = true`"
)


class RunSummary(Struct):
    """A run, as `resay log` lists it."""

    run: str
    namespace: str
    command: str | None
    began_at: datetime | None
    counts: Counts


class StepInRun(NamedTuple):
    """One step of one run."""

    run: "RunReader"
    number: int  # from 1
    step: JournalStep


class RunReader:
    """Reads one run from the journal, and fetches each stored piece only once."""

    def __init__(self, source: Journal, address: Address, steps: list[JournalStep]) -> None:
        self.address = address
        self.steps = steps
        self._source = source
        self._pieces: dict[str, Any] = {}

    @classmethod
    async def open(cls, source: Journal, address: Address) -> "RunReader":
        return cls(source, address, await journal.steps_of(source, address))

    @property
    def places(self) -> list[StepInRun]:
        return [StepInRun(self, number, step) for number, step in enumerate(self.steps, 1)]

    async def summary(self) -> RunSummary:
        counts = Counts()
        for step in self.steps:
            counts.add(step.usage, paid=step.paid, failed=step.error is not None)
        began_at = datetime.fromtimestamp(int(self.steps[0].at), UTC) if self.steps else None
        [command] = await self.pieces([journal.LABEL])
        return RunSummary(self.address.key, self.address.namespace, command, began_at, counts)

    async def pieces(self, names: Sequence[str]) -> list[Any]:
        """The stored values with these names, with None for any that is gone."""
        if new := list({name for name in names if name not in self._pieces}):
            records = await self._source.get(self.address, new)
            self._pieces.update(zip(new, (packing.unpack(r, object) for r in records), strict=True))
        return [self._pieces[name] for name in names]

    async def read_outlines(self) -> None:
        """Prefetch the outlines of all steps, which saves a round trip for each."""
        await self.pieces([b for step in self.steps if step.request for b in step.request.blocks])

    async def parts(self, step: JournalStep) -> dict[str, str]:
        """The name of the piece for each part of a step. It is empty if the step has no text."""
        if (outline := step.request) is None:
            return {}
        return journal.parts_of(outline, await self.pieces(outline.blocks), step.sample)

    async def question(self, step: JournalStep) -> Question | None:
        if (outline := step.request) is None:
            return None
        blocks = await self.pieces(outline.blocks)
        turns = await self.pieces([name for block in blocks for name in block or ()])
        [scope] = await self.pieces([outline.scope])
        values = await self.pieces([name or outline.scope for name in outline.members.values()])
        if scope is None or None in blocks or None in turns:
            return None
        fields = zip(outline.members.items(), values, strict=True)
        body = {field: value if name else turns for (field, name), value in fields}
        return Question(msgspec.convert(scope, JournalScope), step.sample, body)

    async def got(self, step: JournalStep) -> JournalAnswer:
        [got] = await self.pieces([step.got]) if step.got else [None]
        return msgspec.convert(got or {}, JournalAnswer)


async def latest_first(source: Journal, namespace: str | None) -> list[Address]:
    runs = sorted(await source.runs(), key=lambda each: -each.last_at)
    return [each.run for each in runs if namespace in (None, each.run.namespace)]


def chosen(runs: Iterable[Address], run_id: str | None) -> Address:
    """The latest run, or the latest of this id."""
    for run in runs:
        if run_id in (None, run.key):
            return run
    if run_id is None:
        raise ResayError(NO_RUN)
    raise ResayError(f"The journal has no run named {run_id}. `resay log` lists those that it has")
