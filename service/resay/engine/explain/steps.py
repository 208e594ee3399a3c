"""A run, step by step, with the nearest earlier request for each miss."""

import bisect
import re
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal
from urllib.parse import urlsplit

from msgspec import Struct

from resay.backends.store.base import Journal
from resay.backends.store.journal import SAMPLE, SCOPE, JournalStep
from resay.core.errors import Code, Refused
from resay.core.jsontext import Json
from resay.engine.explain.causes import MissCause, cause_of
from resay.engine.explain.differences import changed_parts
from resay.engine.explain.nearest import Neighbours, most_alike
from resay.engine.explain.runs import RunReader, StepInRun, latest_first
from resay.protocol import apis
from resay.protocol.messages import Usage

# The earlier runs in which the nearest request is looked for.
_MOST_RUNS, _MOST_STEPS = 50, 10_000
_AROUND = 16  # steps on each side of a miss's own place in those runs
_MOST_READ = 4  # parts whose words decide between requests that are equally near
_LONGEST_START = 200
_LABEL = re.compile(r"role|name|status|data|cache_control|(.*_)?(id|url)|.*([Ss]ignature|[Tt]ype)")

Relation = Literal["changed", "continues", "repeat", "same", "first", "no_text"]


class Why(Struct):
    """How a miss relates to the nearest earlier request, which `run` and `step` name."""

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
    host: str
    last_message: str  # only its first words
    asked: Json  # its last turn, and its parts that no earlier step of the run has
    text: str
    tool_calls: list[ToolCallView]
    why: Why | None


def missed(step: JournalStep) -> bool:
    return step.outcome == "miss" or step.error == Code.NOT_CACHED


async def views(
    source: Journal, run: RunReader, wanted: Callable[[JournalStep], bool] = lambda _: True
) -> AsyncGenerator[StepView]:
    earlier, shown = _EarlierSteps(), set[tuple[str, str]]()
    if needs_earlier := any(missed(step) and wanted(step) for step in run.steps):
        await earlier.add_runs_before(source, run)
    await run.read_outlines()
    for place in run.places:
        its_parts = await run.parts(step := place.step)
        if wanted(step):
            why = await _why(place, its_parts, earlier) if missed(step) else None
            yield await _view(place, its_parts, _to_show(its_parts, shown), why)
        if needs_earlier:
            earlier.add(place, its_parts)


class _EarlierSteps:
    """The answered steps that a run's misses are compared with."""

    def __init__(self) -> None:
        self._places: list[StepInRun] = []
        self._neighbours = Neighbours()
        # A prompt that was edited is among those that this run no longer asks.
        self._not_asked_again: list[int] = []

    def add(self, place: StepInRun, its_parts: dict[str, str]) -> None:
        if its_parts and not place.step.error:
            self._neighbours.add(its_parts)
            self._places.append(place)

    async def add_runs_before(self, source: Journal, run: RunReader) -> None:
        """Add the steps of the namespace's latest runs, up to the time when this run began."""
        places: list[StepInRun] = []
        others = await latest_first(source, run.address.namespace)
        read = 0
        for address in (each for each in others if each != run.address):
            other = await RunReader.open(source, address)
            if found := [each for each in other.places if each.step.at < run.steps[0].at]:
                await other.read_outlines()
                places, read = found + places, read + 1
            if read >= _MOST_RUNS or len(places) >= _MOST_STEPS:
                break
        for place in places:
            self.add(place, await place.run.parts(place.step))
        asked = {step.key for step in run.steps}
        left = [index for index, each in enumerate(self._places) if each.step.key not in asked]
        self._not_asked_again = sorted(left, key=self._number_of)

    async def nearest(self, place: StepInRun, its_parts: dict[str, str]) -> StepInRun | None:
        at = bisect.bisect(self._not_asked_again, place.number, key=self._number_of)
        likely = self._not_asked_again[max(at - _AROUND, 0) : at + _AROUND]
        tied = [self._places[index] for index in self._neighbours.nearest(its_parts, likely)]
        if len(tied) < 2:
            return next(iter(tied), None)
        theirs = [await each.run.parts(each.step) for each in tied]
        parts = [
            part
            for part, name in its_parts.items()
            if part != SAMPLE and any(each.get(part) != name for each in theirs)
        ][-_MOST_READ:]
        texts = [
            await each.run.pieces([names[part] for part in parts if part in names])
            for each, names in zip(tied, theirs, strict=True)
        ]
        return tied[most_alike(await place.run.pieces([its_parts[p] for p in parts]), texts)]

    def _number_of(self, index: int) -> int:
        return self._places[index].number


async def _why(place: StepInRun, its_parts: dict[str, str], earlier: _EarlierSteps) -> Why:
    if not its_parts:
        return Why("no_text")
    if (near := await earlier.nearest(place, its_parts)) is None:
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


async def _host_and_last_message(run: RunReader, its_parts: dict[str, str]) -> tuple[str, str]:
    [scope] = await run.pieces([its_parts[SCOPE]]) if its_parts else [None]
    if scope is None:
        return "", ""
    history = apis.find(scope["api"])[0].history_field
    names = [name for part, name in its_parts.items() if part.partition("[")[0] == history]
    return urlsplit(scope["base_url"]).netloc, start_of(await run.pieces(names[-1:]))


def start_of(turns: Any) -> str:
    """The first words of some turns, in any API."""
    return " ".join(_texts_in(turns))[:_LONGEST_START]


def _texts_in(turn: Any) -> Iterator[str]:
    if type(turn) is str:
        yield turn[:_LONGEST_START]
    elif type(turn) is list:
        yield from (text for each in turn[:_LONGEST_START] for text in _texts_in(each))
    elif type(turn) is dict:
        yield from _texts_in([value for name, value in turn.items() if not _LABEL.fullmatch(name)])


async def _view(
    place: StepInRun, its_parts: dict[str, str], to_show: dict[str, str], why: Why | None
) -> StepView:
    run, number, step = place
    host, last_message = await _host_and_last_message(run, its_parts)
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
        host=host,
        last_message=last_message,
        asked=dict(zip(to_show, values, strict=True)),
        text=got.text,
        tool_calls=[ToolCallView(*call) for call in got.calls],
        why=why,
    )
