"""A run, step by step, with the nearest earlier request for each miss."""

from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal

from msgspec import Struct

from resay.backends.store.base import Journal
from resay.backends.store.journal import SAMPLE, SCOPE, JournalStep
from resay.core.errors import Code, Refused
from resay.core.jsontext import Json
from resay.engine.explain.causes import MissCause, cause_of
from resay.engine.explain.differences import changed_parts
from resay.engine.explain.nearest import Neighbours
from resay.engine.explain.runs import Place, RunReader, latest_first
from resay.protocol.messages import Usage

# The earlier runs in which the nearest request is looked for.
_MOST_RUNS, _MOST_STEPS = 50, 10_000

Relation = Literal["changed", "continues", "repeat", "same", "first", "no_text"]


class Why(Struct):
    """How a miss stands to the nearest earlier request, which `run` and `step` name."""

    kind: Relation
    run: str | None = None
    step: int | None = None
    cause: MissCause | None = None


class ToolCallView(Struct):
    """A tool call, as `resay show` reports it."""

    name: str
    arguments: Any


class StepView(Struct):
    """A step, as `resay show` reports it."""

    number: int
    id: str
    key: str
    model: str
    at: datetime
    seconds: float
    outcome: str
    paid: bool
    reason: str | None
    error: str | None
    sample: int
    ignored: list[str]
    usage: Usage | None
    asked: Json  # its last turn, and its parts that no earlier step of the run has
    text: str
    tool_calls: list[ToolCallView]
    why: Why | None


def missed(step: JournalStep) -> bool:
    return step.outcome == "miss" or step.error == Code.NOT_CACHED


async def views(
    source: Journal, run: RunReader, wanted: Callable[[JournalStep], bool] = lambda _: True
) -> AsyncGenerator[StepView]:
    needs_earlier = any(missed(step) and wanted(step) for step in run.steps)
    earlier = await _earlier(source, run) if needs_earlier else Neighbours()
    shown: set[tuple[str, str]] = set()
    await run.read_outlines()
    for place in run.places:
        its_parts = await run.parts(step := place.step)
        if wanted(step):
            why = await _why(place, its_parts, earlier) if missed(step) else None
            yield await _view(place, _to_show(its_parts, shown), why)
        if its_parts and needs_earlier and not step.error:
            earlier.add(its_parts, place)


async def _earlier(source: Journal, run: RunReader) -> Neighbours[Place]:
    """The answered steps of the namespace's latest runs from before this one began."""
    places: list[Place] = []
    others = await latest_first(source, run.address.namespace)
    read = 0
    for address in (each for each in others if each != run.address):
        other = await RunReader.open(source, address)
        if found := [each for each in other.places if each.step.at < run.steps[0].at]:
            await other.read_outlines()
            places, read = found + places, read + 1
        if read >= _MOST_RUNS or len(places) >= _MOST_STEPS:
            break
    neighbours: Neighbours[Place] = Neighbours()
    for place in places:
        if not place.step.error and (its_parts := await place.run.parts(place.step)):
            neighbours.add(its_parts, place)
    return neighbours


async def _why(place: Place, its_parts: dict[str, str], earlier: Neighbours[Place]) -> Why:
    if not its_parts:
        return Why("no_text")
    if (near := earlier.nearest(its_parts)) is None:
        return Why("first")
    changes = changed_parts(await near.run.parts(near.step), its_parts)
    where = (near.run.address.key, near.number)
    if near.step.key == place.step.key:
        return Why("same", *where)
    if not (others := [each for each in changes if each.part != SAMPLE]):
        return Why("repeat", *where)
    if all(each.how == "added" and each.part.endswith("]") for each in others):
        return Why("continues", *where)
    before, asked = await near.run.question(near.step), await place.run.question(place.step)
    with suppress(Refused):
        if before and asked:
            # Within one run, a date that differs is more likely the question than noise.
            cause = cause_of(before, asked, suggest=near.run is not place.run)
            return Why("changed", *where, cause)
    return Why("no_text")


def _to_show(its_parts: dict[str, str], shown: set[tuple[str, str]]) -> dict[str, str]:
    last_turn = next((part for part in reversed(its_parts) if part.endswith("]")), None)
    new = {
        part: name
        for part, name in its_parts.items()
        if part not in (SCOPE, SAMPLE) and (part == last_turn or (part, name) not in shown)
    }
    shown.update(new.items())
    return new


async def _view(place: Place, to_show: dict[str, str], why: Why | None) -> StepView:
    run, number, step = place
    got, values = await run.got(step), await run.pieces(list(to_show.values()))
    return StepView(
        number,
        step.id,
        step.key,
        step.model,
        datetime.fromtimestamp(step.at, UTC),
        round(step.seconds, 4),
        step.outcome,
        step.paid,
        step.reason,
        step.error,
        step.sample,
        step.ignored,
        step.usage,
        asked=dict(zip(to_show, values, strict=True)),
        text=got.text,
        tool_calls=[ToolCallView(*call) for call in got.calls],
        why=why,
    )
