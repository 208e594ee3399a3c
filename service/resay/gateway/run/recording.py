"""A run's requests with their answers, as a file that reads well in a diff.

Format 2: indented JSON. It holds no keys, so a replay computes them by its own rules. Steps are
sorted by their requests, so that concurrency does not reorder them. A field that is added needs a
default. Format 1 has no addresses and no `other_calls`, and its steps answer at any address.
"""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from resay.core import jsontext
from resay.core.errors import InputError, Refused
from resay.core.files import open_text
from resay.core.jsontext import Json
from resay.protocol import apis
from resay.protocol.messages import Usage

FORMAT, VERSION = "resay-recording", 2
_LINES = "resay:lines"  # a text of several lines is written as an object with a list of them


class RecordedStep(Struct, kw_only=True, omit_defaults=True):
    """One request in an API that resay speaks, with its answer."""

    api: str
    base_url: str = ""  # unless it is where the API's SDK goes by itself
    provider: str | None = None  # if the request named one
    namespace: str = "default"
    headers: dict[str, str] = field(default_factory=dict)
    sample: int = 0  # one that it asked for
    repeat: int | None = None  # how many identical requests came before it
    request: Json | None = None
    new_turns: list[Any] | None = None  # in place of a request: the one before, with these added
    status: int = 200
    answer: Json | None
    usage: Usage | None = None
    habit: str | None = None

    @property
    def answer_id(self) -> str:
        return hashlib.sha256(jsontext.encode(self.answer)).hexdigest()[:24]


class RecordedCall(Struct, kw_only=True, omit_defaults=True):
    """One request on a route that resay does not cache, with the bytes of its reply."""

    method: str
    url: str  # without its query, which `headers` has digests of
    headers: dict[str, str] = field(default_factory=dict)
    request: Any = None  # its JSON, or else a digest
    status: int = 200
    reply_headers: dict[str, str] = field(default_factory=dict)
    text: str = ""
    binary: bytes = b""  # a reply that is not UTF-8


class _File(Struct, kw_only=True, omit_defaults=True):
    """The contents of a recording's file."""

    format: str
    version: int
    ignore_fields: tuple[str, ...] = ()
    ignore_text: tuple[str, ...] = ()
    steps: list[RecordedStep]
    other_calls: list[RecordedCall] = field(default_factory=list)


class Turn:
    """One turn of a history. Requests share theirs, so memory grows only as the file does."""

    __slots__ = ("before", "next", "text")

    def __init__(self, before: "Turn | None" = None, text: bytes = b"") -> None:
        self.before, self.text = before, text
        self.next: dict[bytes, Turn] = {}

    def then(self, turns: Iterable[Any]) -> "Turn":
        turn = self
        for text in map(jsontext.encode, turns):
            turn = turn.next.get(text) or turn.next.setdefault(text, Turn(turn, text))
        return turn

    def since(self, earlier: "Turn | None") -> list[Any] | None:
        """The turns after `earlier`, or all if it is None. None if this history lacks `earlier`."""
        turn, texts = self, []
        while turn is not earlier and turn.before:
            texts.append(turn.text)
            turn = turn.before
        return list(map(jsontext.decode, reversed(texts))) if earlier in (turn, None) else None


class HeldRequest(NamedTuple):
    """A request's body in memory."""

    rest: bytes  # its JSON, with null in the place of a history that is a list
    last: Turn | None  # of that history


class Step(NamedTuple):
    """A step in memory. `recorded` has no request."""

    recorded: RecordedStep
    request: HeldRequest

    def body(self) -> Json:
        body: Json = jsontext.decode(self.request.rest)
        if self.request.last:
            body[_history_field(self.recorded.api)] = self.request.last.since(None)
        return body


class Recording:
    """A recording in memory."""

    def __init__(self) -> None:
        self.version = VERSION
        self.ignore_fields: tuple[str, ...] = ()
        self.ignore_text: tuple[str, ...] = ()
        self.steps: list[Step] = []
        self.other_calls: list[RecordedCall] = []
        self._start = Turn()
        self._rests: dict[bytes, bytes] = {}

    def urls(self) -> set[str]:
        steps = {each.recorded.base_url for each in self.steps}
        return (steps | {each.url for each in self.other_calls}) - {""}

    def hold(self, api: str, body: Json) -> HeldRequest:
        history = _history_field(api)
        last = self._start.then(body[history]) if type(body.get(history)) is list else None
        rest = jsontext.encode(body | {history: None} if last else body)
        return HeldRequest(self._rests.setdefault(rest, rest), last)

    def encode(self) -> bytes:
        ranks = {turn: rank for rank, turn in enumerate(self._turns_in_order())}

        def order(step: Step) -> tuple[Any, ...]:
            said, (rest, last) = step
            asked = (ranks[last or self._start], rest, jsontext.encode(said.headers))
            where = (said.base_url, said.provider or "")
            return said.namespace, said.api, *asked, *where, said.sample, said.repeat or 0

        file = _File(
            format=FORMAT,
            version=VERSION,
            ignore_fields=self.ignore_fields,
            ignore_text=self.ignore_text,
            steps=list(_shortened(sorted(self.steps, key=order))),
            other_calls=self.other_calls,
        )
        return msgspec.json.format(jsontext.encode(_in_lines(msgspec.to_builtins(file)))) + b"\n"

    def _turns_in_order(self) -> Iterator[Turn]:
        left = [self._start]
        while left:
            yield (turn := left.pop())
            left += (turn.next[text] for text in sorted(turn.next, reverse=True))


def read(path: Path) -> Recording:
    """Raises InputError."""
    with open_text(path) as file:
        raw = file.read().rstrip("\x1a").encode(errors="surrogateescape")
    try:
        return _in_memory(msgspec.convert(_joined(_of_this_format(jsontext.decode(raw))), _File))
    except (InputError, Refused) as error:
        raise InputError(f"{path} cannot be replayed: {error}") from None
    except jsontext.UNREADABLE as error:
        why = jsontext.why_unreadable(error, raw)
        raise InputError(f"{path} cannot be replayed: {why}. Record it again") from None


def require_replaceable(path: Path) -> None:
    """A recording may replace an earlier one, even a damaged one, and nothing else."""
    if path.is_file():
        with open_text(path) as file:
            if not (start := file.read(1024)) or f'"{FORMAT}"' in start:
                return
    if path.exists():
        raise InputError(f"{path} exists and is not a recording. Choose another file")


def _of_this_format(document: Any) -> Any:
    if jsontext.as_object(document).get("format") != FORMAT:
        raise InputError("it is not a recording. Make one with `resay run --record`")
    if (version := document.get("version")) not in range(1, VERSION + 1):
        why = f"it has version {version!r}, and this resay reads up to {VERSION}"
        raise InputError(f"{why}. Upgrade resay")
    return document


def _history_field(api: str) -> str:
    return apis.find(api)[0].history_field


def _shortened(steps: list[Step]) -> Iterator[RecordedStep]:
    before, api = HeldRequest(b"", None), ""
    for step in steps:
        (rest, last), added = step.request, None
        if (
            last
            and before.last
            and before.last.before
            and (rest, step.recorded.api) == (before.rest, api)
        ):
            added = last.since(before.last)
        yield replace(
            step.recorded, request=step.body() if added is None else None, new_turns=added
        )
        before, api = step.request, step.recorded.api


def _in_memory(file: _File) -> Recording:
    recording, held = Recording(), HeldRequest(b"", None)
    recording.version, recording.other_calls = file.version, file.other_calls
    recording.ignore_fields, recording.ignore_text = file.ignore_fields, file.ignore_text
    for number, step in enumerate(file.steps, 1):
        if step.request is not None:
            held = recording.hold(step.api, step.request)
        elif held.last and step.new_turns is not None:
            held = HeldRequest(held.rest, held.last.then(step.new_turns))
        else:
            raise InputError(f"step {number} has no request. Record it again")
        recording.steps.append(Step(replace(step, request=None, new_turns=None), held))
    return recording


def _in_lines(value: Any) -> Any:
    if type(value) is str and "\n" in value:
        return {_LINES: value.split("\n")}
    if type(value) is dict:
        return {name: _in_lines(each) for name, each in value.items()}
    return list(map(_in_lines, value)) if type(value) is list else value


def _joined(value: Any) -> Any:
    if type(value) is not dict:
        return list(map(_joined, value)) if type(value) is list else value
    if value.keys() == {_LINES}:
        return "\n".join(msgspec.convert(value[_LINES], list[str]))
    return {name: _joined(each) for name, each in value.items()}
