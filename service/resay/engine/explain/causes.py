"""The text in which a request differs from an earlier one, and rules to ignore it. No I/O.

A plain number or word is never suggested: it may well be the question.
"""

import itertools
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import UNSET, Struct, field
from msgspec.structs import replace

from resay.backends.store.journal import JournalScope
from resay.core import jsontext
from resay.core.jsontext import Json
from resay.core.settings import OTHERS, Namespace, Provider, Settings
from resay.engine.explain.differences import Difference, Views, in_key, views_of
from resay.protocol.ignore_rules import IN_PLACE

_MONTH = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_TIME = r"\d\d?:\d\d(:\d\d(\.\d+)?)?"
# Each comes before those that would match a part of it.
_PATTERNS = (
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    rf"\d{{4}}-\d\d-\d\d[T ]{_TIME}",
    r"\d{4}-\d\d-\d\d",
    r"\d\d?[/.]\d\d?[/.]\d{4}",
    rf"{_TIME}( ?[AP]M)?",
    rf"\b\d\d? {_MONTH}",
    rf"{_MONTH} +\d\d?\b",
    r"\b(Mon|Tues?|Wed(nes)?|Thu(rs)?|Fri|Sat(ur)?|Sun)(day)?\b",
    r"\b1\d{9}(\d{3}){0,3}(\.\d+)?\b",
    r"\b[0-9a-f]{16,}\b",
    r"/tmp/[\w.-]+(/pytest-\d+)?",
)
_BOOKKEEPING = re.compile(r"(?i)(\b|_)(id|uuid|session|trace|nonce|timestamp|metadata)(\b|_)")
# These ids name what the provider holds, which is part of the question.
_HELD = re.compile(r"previous_response_id|conversation|container|file_id|vector_store|^prompt\b")
_HEADERS = "envelope.headers."
_NOT_IN_BODY = ("envelope.", "settings.", "(")

_CONTEXT = 30
_LONGEST = 200
_MOST_CHANGES = 20
_WORD_START, _WORD_END = re.compile(r"\w{0,20}\Z"), re.compile(r"\w{0,20}")


class Rules(Struct):
    """Ignore rules that are suggested to a user."""

    ignore_fields: list[str] = field(default_factory=list)
    ignore_text: list[str] = field(default_factory=list)


def rules_for(differences: Sequence[Difference]) -> Rules | None:
    fields, patterns = set[str](), set[str]()
    for each in differences:
        if each.path.startswith(_HEADERS) and _BOOKKEEPING.search(each.path):
            fields.add(each.path.removeprefix("envelope."))
        elif each.path.startswith(_NOT_IN_BODY) or _HELD.search(each.path):
            return None
        elif _BOOKKEEPING.search(each.path) and not each.path.startswith("tools["):
            fields.add(re.sub(r"\[\d+\]", "[]", each.path))
        elif type(each.a) is type(each.b) is str and (found := _patterns_for(each.a, each.b)):
            patterns.update(found)
        else:
            return None
    return Rules(sorted(fields), sorted(patterns, key=_PATTERNS.index)) if differences else None


def _patterns_for(a: str, b: str) -> list[str] | None:
    needed = []
    for pattern in _PATTERNS:
        in_a, in_b = ([each[0] for each in re.finditer(pattern, side)] for side in (a, b))
        if in_a != in_b:
            needed.append(pattern)
            a, b = (re.sub(pattern, "\0", side) for side in (a, b))
    return needed if a == b else None


class Question(NamedTuple):
    """Everything in a request's key, so that it can be keyed without the present settings."""

    scope: JournalScope
    sample: int
    body: Json


class TextChange(Struct):
    """One value's text, cut down to where it differs. A side that lacks the value is None."""

    path: str
    before: str
    was: str | None
    now: str | None
    after: str


class MissCause(Struct):
    """The text in which a request differs from an earlier one."""

    changes: list[TextChange]
    more: int = 0  # changes that are not listed
    suggestion: Rules | None = None  # with which the two would have had one key


def cause_of(earlier: Question, asked: Question, *, suggest: bool = True) -> MissCause:
    """Raises Refused for a request that this release cannot key."""
    found = in_key(_views(earlier), _views(asked))
    changes = [_change(each.path, each.a, each.b) for each in found[:_MOST_CHANGES]]
    rules = rules_for(found) if suggest else None
    if rules and _views(earlier, rules).plan.key != _views(asked, rules).plan.key:
        rules = None
    return MissCause(changes, len(found) - len(changes), rules)


def _views(question: Question, more: Rules | None = None) -> Views:
    scope, more = question.scope, more or Rules()
    provider = Provider(scope.base_url, account=scope.account)
    if scope.provider_checksum:
        provider = replace(provider, query={"checksum": str(scope.provider_checksum)})
    rules = Namespace(
        ignore_fields=(*scope.ignore_fields, *more.ignore_fields),
        ignore_text=(*scope.ignore_text, *more.ignore_text),
    )
    settings = Settings(
        max_request_bytes=1 << 40, providers={scope.provider: provider}, namespaces={OTHERS: rules}
    )
    message = {"id": "-", "api": scope.api, "provider": scope.provider, "headers": scope.headers}
    cache = {"sample": question.sample}
    return views_of(jsontext.encode(message | {"cache": cache, "body": question.body}), settings)


def _change(path: str, a: Any, b: Any) -> TextChange:
    as_text = type(a) is str and type(b) is str
    was, now = (_text(side, as_it_is=as_text) for side in (a, b))
    if was is None or now is None:
        return TextChange(path, "", was and _cut(was), now and _cut(now), "")
    start = common_start(was, now)
    start -= len(_first(_WORD_START, was[max(start - 20, 0) : start]))
    end = common_start(was[start:][::-1], now[start:][::-1])
    end -= len(_first(_WORD_END, was[len(was) - end :][:20]))
    before, after = was[:start], was[len(was) - end :]
    return TextChange(
        path,
        "..." * (start > _CONTEXT) + before[-_CONTEXT:],
        _cut(was[start : len(was) - end]),
        _cut(now[start : len(now) - end]),
        after[:_CONTEXT] + "..." * (end > _CONTEXT),
    )


def common_start(a: str, b: str) -> int:
    """How many characters two texts share at their start. difflib would take quadratic time."""
    return sum(itertools.takewhile(bool, map(operator.eq, a, b)))


def _first(pattern: re.Pattern[str], text: str) -> str:
    return found[0] if (found := pattern.search(text)) else ""


def _text(value: Any, *, as_it_is: bool) -> str | None:
    if value is UNSET:
        return None
    text: str = value if as_it_is else jsontext.encode(value).decode()
    return text.replace(IN_PLACE, "(ignored)")


def _cut(text: str) -> str:
    half = _LONGEST // 2
    return text if len(text) <= _LONGEST else f"{text[:half]} ... {text[-half:]}"
