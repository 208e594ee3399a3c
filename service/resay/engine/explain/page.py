"""A run as one HTML page, with no script and nothing to fetch.

The template escapes every value, so a prompt can only ever be text.
"""

import re
from collections.abc import Iterator, Sequence
from importlib import resources

import jinja2
import msgspec

from resay.core import jsontext
from resay.engine.explain import wording
from resay.engine.explain.runs import RunSummary
from resay.engine.explain.steps import StepView

FIRST_LINE = '<!doctype html><html lang="en" data-made-by="resay">'
_LONGEST_PART = 20_000
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\u202a-\u202e\u2066-\u2069]")


def page(summary: RunSummary, steps: Sequence[StepView]) -> str:
    source = resources.files("resay.engine.explain").joinpath("page.html").read_text()
    jinja = jinja2.Environment(autoescape=True, finalize=_visible, trim_blocks=True)
    template = jinja.from_string(source)
    return template.render(summary=summary, steps=steps, wording=wording, parts_of=_parts_of)


def _parts_of(step: StepView) -> Iterator[tuple[str, str]]:
    """The title and the text of each part of a request that is shown."""
    for part, value in step.asked.items():
        if part == "model":
            continue
        turn = jsontext.as_object(value)
        if type(turn.get("content")) is str and turn.keys() <= {"role", "content", "tool_call_id"}:
            part, value = f"{part}, {turn.get('role')}", turn["content"]
        text = value if type(value) is str else msgspec.json.format(jsontext.encode(value)).decode()
        more = len(text) - _LONGEST_PART
        yield part, text[:_LONGEST_PART] + f"\n(and {more:,} more characters)" * (more > 0)


def _visible(value: object) -> str:
    """Escape the characters that a browser would drop, or would let reorder the text."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], str(value).replace("\r\n", "\n"))
