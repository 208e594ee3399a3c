"""A run as one HTML page, with no script and nothing to fetch. No I/O.

It is built as a tree of elements, so a prompt can only ever be text.
"""

import re
from collections.abc import Sequence
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import msgspec

from resay.core import jsontext
from resay.engine.explain import wording
from resay.engine.explain.causes import MissCause
from resay.engine.explain.runs import RunSummary
from resay.engine.explain.steps import StepView

MARK = '<!doctype html><html lang="en" data-made-by="resay">'
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_LONGEST_PART = 20_000
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\u202a-\u202e\u2066-\u2069]")
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem; margin: 0 }
h3 { font-size: .8rem; margin: .8rem 0 .2rem; opacity: .7 }
p { margin: .4rem 0 }
pre { margin: 0 0 .2rem; padding: .4rem .6rem; background: #8881; border-radius: 4px;
  white-space: pre-wrap; max-height: 24rem; overflow: auto; font-size: .85rem }
details { border-left: 4px solid #c80; margin: .6rem 0; padding: .2rem .8rem }
details.hit, details.shared { border-color: #2a6 }
details.error { border-color: #d33 }
summary { cursor: pointer }
small { opacity: .7; margin-left: .8rem }
del { background: #d334; text-decoration: none }
ins { background: #2a64; text-decoration: none }
"""


def page(summary: RunSummary, steps: Sequence[StepView]) -> str:
    head, body = Element("head"), Element("body")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", {"http-equiv": "Content-Security-Policy"}, content=_POLICY)
    SubElement(head, "meta", name="viewport", content="width=device-width")
    _add(head, "title", f"resay: {summary.run}")
    _add(head, "style", _STYLE)
    _add(body, "h1", summary.command or summary.run)
    began = f", begun at {summary.began_at:%Y-%m-%d %H:%M} UTC" if summary.began_at else ""
    _add(body, "p", f"The run {summary.run} of the namespace {summary.namespace}{began}.")
    _add(body, "p", f"{wording.totals(summary.counts)}.")
    body.extend(_step(step, summary.run) for step in steps)
    parts = (tostring(each, "unicode", method="html") for each in (head, body))
    return f"{MARK}{''.join(parts)}</html>\n"


def _step(step: StepView, run: str) -> Element:
    box = Element("details", {"class": step.outcome})
    if step.error or (step.why and step.why.cause):
        box.set("open", "")
    title = _add(box, "summary")
    _add(title, "b", f"{step.number}. {wording.outcome(step)}")
    _add(title, "small", f"{step.model}, {wording.cost(step)}")
    if step.tool_calls:
        _add(title, "small", "calls " + ", ".join(each.name for each in step.tool_calls))
    if step.why:
        _add(box, "p", wording.relation(step.why, run))
    if step.why and step.why.cause:
        _cause(box, step.why.cause)
    for part, value in step.asked.items():
        if part != "model":
            _part(box, part, value)
    _add(box, "h3", "Error" if step.error else "Answer")
    for text in filter(None, (step.text, *map(wording.call, step.tool_calls))):
        _add(box, "pre", text)
    _add(box, "h3", step.key)
    return box


def _cause(box: Element, cause: MissCause) -> None:
    for change in cause.changes:
        _add(box, "h3", change.path)
        for word, tag, text in (("was", "del", change.was), ("now", "ins", change.now)):
            line = _add(box, "pre", f"{word}: {change.before}")
            _add(line, tag, "(absent)" if text is None else text).tail = _visible(change.after)
    if cause.more:
        _add(box, "p", f"And in {cause.more:,} more.")
    if cause.suggestion:
        _add(box, "p", wording.SUGGESTION)
        _add(box, "pre", wording.flags(cause.suggestion))


def _part(box: Element, part: str, value: Any) -> None:
    turn = jsontext.as_object(value)
    if type(turn.get("content")) is str and turn.keys() <= {"role", "content", "tool_call_id"}:
        part, value = f"{part}, {turn.get('role')}", turn["content"]
    text = value if type(value) is str else msgspec.json.format(jsontext.encode(value)).decode()
    more = len(text) - _LONGEST_PART
    _add(box, "h3", part)
    _add(box, "pre", text[:_LONGEST_PART] + f"\n(and {more:,} more characters)" * (more > 0))


def _add(parent: Element, tag: str, text: str = "") -> Element:
    element = SubElement(parent, tag)
    element.text = _visible(text)
    return element


def _visible(text: str) -> str:
    """A browser would drop these characters, or let them reorder the text."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))
