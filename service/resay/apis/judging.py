"""Whether an answer is fit to store, by the rules that all APIs share.

An application that gets a bad answer asks again, and must not then be given the same one.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from resay.apis import schemas
from resay.apis.base import Call
from resay.core import jsontext
from resay.core.jsontext import Json, as_object

_FENCE = re.compile(r"```[\w-]*\s(.*)```", re.S)


class Expected(NamedTuple):
    """What a request asks of a tool's arguments, or of structured output."""

    schema: Json
    strict: bool

    @classmethod
    def of(cls, definition: Json, member: str) -> "Expected":
        return cls(as_object(definition.get(member)), definition.get("strict") is True)

    def is_met_by(self, value: Any) -> bool:
        return not self.strict or schemas.fits(value, self.schema)


def flaw_of(
    texts: Sequence[str],
    calls: Sequence[Call],
    tools: Mapping[str, Expected] | None,
    output: Expected | None,
    *,
    cut: bool,
) -> str | None:
    """`tools` is None if the request does not list them, and `output` if it asks for plain text."""
    for call in calls:
        if flaw := _flaw_of_call(call, tools):
            return flaw
    if cut and (calls or output):
        return "truncated"
    if calls:
        return None
    if not any(text.strip() for text in texts):
        return "empty"
    return _flaw_of_json(texts, output) if output else None


def _flaw_of_call(call: Call, tools: Mapping[str, Expected] | None) -> str | None:
    expected = (tools or {}).get(call.name, Expected({}, strict=False))
    # Many servers write no arguments at all for a tool that needs none.
    none_needed = call.arguments in ("", None) and not expected.schema.get("required")
    if not (call.well_formed or none_needed):
        return "bad_arguments"
    if tools is not None and call.name not in tools:
        return "unknown_tool"
    return None if none_needed or expected.is_met_by(call.arguments) else "bad_arguments"


def _flaw_of_json(texts: Sequence[str], output: Expected) -> str | None:
    """A model that uses the provider's tools may remark on its work before its last text."""
    for text in dict.fromkeys(("".join(texts).strip(), texts[-1].strip())):
        fenced = _FENCE.fullmatch(text)
        try:
            value = jsontext.decode(fenced[1] if fenced else text)
        except jsontext.UNREADABLE:
            continue
        return None if output.is_met_by(value) else "schema_mismatch"
    # Some servers report a cut answer as complete.
    return "truncated" if text.startswith("{") else "bad_json"
