"""A run's requests with their answers, as a file that reads well in a diff.

Format 1: indented JSON. It holds no keys, so a replay computes them by its own settings and
rules. Steps are sorted by their requests, so that concurrency does not reorder them. A field that
is added needs a default.
"""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from resay.core import jsontext
from resay.core.errors import Code, InputError, Refused
from resay.core.files import open_text, replacing, write_errors
from resay.core.jsontext import Json
from resay.core.settings import OTHERS, Settings
from resay.engine.events import Settled
from resay.engine.plan import Plan, make_plan
from resay.protocol import apis, redaction
from resay.protocol.messages import Usage
from resay.protocol.redaction import KnownSecrets

FORMAT, VERSION = "resay-recording", 1
_LINES = "resay:lines"  # a text of several lines is written as an object with a list of them


_ABOUT_THE_KEY = (401, 403)


class RecordedStep(Struct, kw_only=True, omit_defaults=True):
    """One request of a recording, with its answer."""

    api: str
    namespace: str = "default"
    headers: dict[str, str] = field(default_factory=dict)
    sample: int = 0  # one that it asked for
    repeat: int | None = None  # how many identical requests came before it, if it was numbered
    request: Json | None = None
    new_turns: list[Any] | None = None  # in place of a request: the one before, with these added
    status: int = 200
    answer: Json | None
    usage: Usage | None = None
    habit: str | None = None

    @property
    def answer_id(self) -> str:
        return hashlib.sha256(jsontext.encode(self.answer)).hexdigest()[:24]


class Recording(Struct, kw_only=True, omit_defaults=True):
    """The contents of a recording's file."""

    format: str
    version: int
    ignore_fields: tuple[str, ...] = ()
    ignore_text: tuple[str, ...] = ()
    steps: list[RecordedStep]


def recording_of(
    steps: Iterable[RecordedStep] = (), fields: tuple[str, ...] = (), text: tuple[str, ...] = ()
) -> Recording:
    steps = sorted(steps, key=_order)
    return Recording(
        format=FORMAT, version=VERSION, ignore_fields=fields, ignore_text=text, steps=steps
    )


def encode(recording: Recording) -> bytes:
    short = replace(recording, steps=list(_shortened(recording.steps)))
    return msgspec.json.format(jsontext.encode(_in_lines(msgspec.to_builtins(short)))) + b"\n"


def read(path: Path) -> Recording:
    """With each step's whole request. Raises InputError."""
    with open_text(path) as file:
        raw = file.read().rstrip("\x1a").encode(errors="surrogateescape")
    try:
        recording = msgspec.convert(_joined(_of_this_format(jsontext.decode(raw))), Recording)
        return replace(recording, steps=list(_whole(recording.steps)))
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
    if (version := document.get("version")) != VERSION:
        raise InputError(
            f"it has version {version!r}, and this resay reads {VERSION}. Upgrade resay"
        )
    return document


def _split(step: RecordedStep) -> tuple[str, list[Any], Json]:
    """The name of its history, its turns, and the rest of its request."""
    history, request = apis.find(step.api)[0].history_field, step.request or {}
    if type(turns := request.get(history)) is not list:
        return history, [], request
    return history, turns, request | {history: None}


def _order(step: RecordedStep) -> tuple[Any, ...]:
    _, turns, rest = _split(step)
    asked = (list(map(jsontext.encode, turns)), jsontext.encode((rest, step.headers)))
    return step.namespace, step.api, *asked, step.sample, step.repeat or 0


def _shortened(steps: list[RecordedStep]) -> Iterator[RecordedStep]:
    before: tuple[list[Any], Json] = ([], {})
    for step in steps:
        _, turns, rest = _split(step)
        kept = len(before[0])
        goes_on = kept and jsontext.encode(before) == jsontext.encode((turns[:kept], rest))
        yield replace(step, request=None, new_turns=turns[kept:]) if goes_on else step
        before = (turns, rest)


def _whole(steps: list[RecordedStep]) -> Iterator[RecordedStep]:
    before = None
    for number, step in enumerate(steps, 1):
        if step.request is None:
            if before is None or step.new_turns is None:
                raise InputError(f"step {number} has no request. Record it again")
            history, turns, rest = _split(before)
            step = replace(step, request=rest | {history: turns + step.new_turns}, new_turns=None)
        yield (before := step)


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


class Recorder:
    """Gathers a run's results for its recording."""

    def __init__(self, settings: Settings, known: KnownSecrets) -> None:
        self._settings = settings
        self._known = known
        self._steps: dict[tuple[str, str], list[RecordedStep]] = {}

    def __bool__(self) -> bool:
        return bool(self._steps)

    def note(self, event: Settled) -> None:
        """One key may have several outcomes, as when a request bypasses the cache."""
        plan, entry, error = event.plan, event.entry, event.result.error
        if plan and entry:
            step = self._step(plan, redaction.unmask(entry.body, entry.masks, plan.raw))
            step.usage, step.habit = entry.usage, entry.habit
        elif plan and error and error.code == Code.PROVIDER_REJECTED:
            step = self._step(plan, jsontext.encode(event.result.body))
            step.status = max(error.http_status or 0, 400)
        else:
            return
        if step.status not in _ABOUT_THE_KEY:
            earlier = self._steps.setdefault((plan.key, plan.end_user), [])
            if not earlier or plan.bypass or earlier[-1].answer != step.answer:
                earlier.append(step)

    def write(self, path: Path) -> None:
        """Raises InputError."""
        rules = self._settings.namespace(OTHERS)
        made = recording_of(
            itertools.chain(*self._steps.values()), rules.ignore_fields, rules.ignore_text
        )
        require_replaceable(path)
        with write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(redaction.replace_tokens(encode(made), self._known.tokens))

    def _step(self, plan: Plan, answer: bytes) -> RecordedStep:
        named = redaction.placeholders(jsontext.decode(plan.raw)["body"], self._known.tokens)
        answer = redaction.replace_each(answer, {secret: name for name, secret in named.items()})
        request, secrets = self._request(plan), self._known.tokens
        asked = jsontext.encode(redaction.without_secret_fields(request))
        asked = redaction.redact(asked, (*secrets, *redaction.in_fields(request)))
        return RecordedStep(
            api=plan.api.name,
            namespace=plan.namespace,
            headers=plan.headers,
            sample=plan.keyed_sample if plan.sample is None else 0,
            repeat=plan.sample,
            request=jsontext.decode(asked),
            answer=jsontext.decode(answer),
        )

    def _request(self, plan: Plan) -> Json:
        """With the provider's ids, which are the same in every run, if that keeps its key."""
        message, upstream = jsontext.decode(plan.raw), plan.upstream_body()
        again = jsontext.encode(message | {"body": upstream})
        same = make_plan(again, self._settings, plan.provider, plan.sample).key == plan.key
        return upstream if same else dict(message["body"])
