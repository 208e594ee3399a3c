"""A run's facts in words, which the terminal, the HTML page and a failed test share. No I/O."""

import shlex
from collections.abc import Callable, Iterator

from resay.backends.store.records import Counts
from resay.core import jsontext
from resay.core.text import counted, dollars
from resay.engine.explain.causes import MissCause, Rules, TextChange
from resay.engine.explain.steps import StepView, ToolCallView, Why

_KINDS = {
    "changed": "It differs from {near} in:",
    "continues": "It adds new turns to {near}.",
    "repeat": "It is another sample of {near}.",
    "same": "It is the same as {near}, whose answer was not stored or is gone.",
    "first": "There is no earlier request to compare it with.",
    "no_text": "The journal has no text to compare it by.",
}
_MOST_CHANGES = 5
SUGGESTION = "If that cannot change the answer, this leaves it out of the key:"


def totals(counts: Counts) -> str:
    said = [counted(counts.requests, "request"), counted(counts.hits, "hit")]
    if counts.errors:
        said.append(counted(counts.errors, "error"))
    said += [f"{dollars(counts.dollars_spent)} spent", f"{dollars(counts.dollars_saved)} saved"]
    unpriced = f", not counting {counted(counts.unpriced, 'answer')} of unknown price"
    return ", ".join(said) + unpriced * bool(counts.unpriced)


def outcome(step: StepView) -> str:
    notes = [step.error or step.reason, step.sample and f"sample {step.sample}"]
    notes += [f"ignoring {rule}" for rule in step.ignored]
    said = ", ".join(str(each) for each in notes if each)
    return step.outcome + (f" ({said})" if said else "")


def model(step: StepView) -> str:
    return f"{step.model} at {step.host}" if step.host else step.model


def cost(step: StepView) -> str:
    if step.usage is None:
        return f"{step.seconds:.2f} s"
    usage, verb = step.usage, "spent" if step.paid else "saved"
    price = "price unknown" if usage.cost_usd is None else f"{dollars(usage.cost_usd)} {verb}"
    tokens = f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
    return f"{tokens}, {price}, {step.seconds:.2f} s"


def call(made: ToolCallView) -> str:
    return f"{made.name}({jsontext.encode(made.arguments).decode()})"


def relation(why: Why, run: str) -> str:
    near = f"step {why.step}" + f" of the run {why.run}" * (why.run != run)
    return _KINDS[why.kind].format(near=near)


def why_lines(why: Why, run: str) -> Iterator[str]:
    yield relation(why, run)
    if why.cause:
        yield from cause_lines(why.cause, flags)


def cause_lines(cause: MissCause, spell: Callable[[Rules], str]) -> Iterator[str]:
    for change in cause.changes[:_MOST_CHANGES]:
        yield f"  {change.path}"
        yield f"    was: {_side(change, change.was)}"
        yield f"    now: {_side(change, change.now)}"
    if more := cause.more + len(cause.changes[_MOST_CHANGES:]):
        yield f"  and {counted(more, 'more place')}"
    if cause.suggestion:
        yield SUGGESTION
        yield f"  {spell(cause.suggestion)}"


def flags(rules: Rules) -> str:
    fields = [f"--ignore-field {shlex.quote(each)}" for each in rules.ignore_fields]
    return " ".join(fields + [f"--ignore-text {shlex.quote(each)}" for each in rules.ignore_text])


def _side(change: TextChange, text: str | None) -> str:
    return "(absent)" if text is None else f"{change.before}{text}{change.after}"
