"""What a run says at its end: the facts, and the same in words."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from resay.client.batch.job import set_aside_path
from resay.client.batch.runner import BatchRunner
from resay.client.batch.tally import Tally
from resay.core.jsontext import Json
from resay.core.text import counted, dollars, percent, share

_FATES = {
    "cached": "cached",
    "would_call": "would be called",
    "twins": "would share the call of an identical request",
    "would_fail": "would fail without a call (mode `only`, a past deadline, or not supported)",
    "earlier": "in the output already",
}
_STOPS = {
    "interrupted": "Interrupted. Run the same command to go on.",
    "timeout": "Stopped, since a result did not come in time. Run the same command to go on.",
    "max_cost": "Stopped at --max-cost. Run it with a higher one to go on.",
    "unknown_price": "Stopped: --max-cost cannot be kept, since a model's price is unknown. "
    "Set it under [providers.<name>.prices] for the workers, or leave --max-cost out.",
}


def _input_facts(tally: Tally) -> Json:
    counts = {"requests": tally.total, "earlier": tally.earlier, "bad_lines": tally.bad_lines}
    return counts | {"identical_lines": tally.repeats, "problems": tally.problems}


def dry_facts(tally: Tally, fates: Counter[str]) -> Json:
    return {name: fates[name] for name in _FATES} | _input_facts(tally)


def dry_words(facts: Json) -> Iterator[str]:
    yield f"{counted(facts['requests'], 'request')}:"
    for name, words in _FATES.items():
        if facts[name] or name in ("cached", "would_call"):
            yield f"  {facts[name]:,} {words}"
    if facts["bad_lines"]:
        yield f"  {counted(facts['bad_lines'], 'bad line')}"


def run_facts(tally: Tally, runner: BatchRunner, replaced: int, unfit: dict[str, int]) -> Json:
    return {
        "answered": tally.answered,
        "hits": tally.hits,
        "failed": tally.failed,
        "fallbacks": tally.fallbacks,
        "left": tally.left,
        "stopped": runner.stopped,
        "not_in_input": replaced,
        "unfit": unfit,
        "dollars_spent": tally.spent,
        "dollars_saved": tally.saved,
        "dollars_spent_by_job": runner.spent,
        "unpriced": tally.unpriced,
    } | _input_facts(tally)


def run_words(facts: Json, output: Path) -> Iterator[str]:
    done, earlier = facts["answered"] + facts["earlier"], facts["earlier"]
    before = f", {earlier:,} of them by earlier runs" if earlier else ""
    yield f"{done:,} of {counted(facts['requests'], 'request')} answered in {output}{before}."
    if unfit := facts["unfit"]:
        reasons = ", ".join(f"{count:,} {flaw}" for flaw, count in unfit.items())
        yield f"{sum(unfit.values()):,} of the answers may be unfit to use: {reasons}."
        yield (
            "Those are not cached. To ask for them again, mend their lines, or run the command "
            "with a new output file. Cached answers then cost nothing."
        )
    if facts["answered"]:
        hits = percent(share(facts["hits"], facts["answered"]))
        spent, saved = dollars(facts["dollars_spent"]), dollars(facts["dollars_saved"])
        yield f"This run: {hits} hits, {spent} spent, {saved} saved."
    if count := facts["unpriced"]:
        yield f"That leaves out {counted(count, 'answer')} of unknown price."
    if count := facts["fallbacks"]:
        yield f"{counted(count, 'answer')} came from a fallback."
    if count := facts["failed"]:
        yield f"{count:,} failed: see the end of the output. The same command tries them again."
    if count := facts["bad_lines"]:
        yield f"{counted(count, 'bad line')} skipped."
    if count := facts["not_in_input"]:
        moved = f"Moved {counted(count, 'result')} of changed or removed lines"
        yield f"{moved} to {set_aside_path(output)}."
    if count := facts["identical_lines"]:
        repeats = counted(count, "identical line")
        yield f"{repeats} got separate answers. To share one, give --sample 0."
    if facts["stopped"]:
        yield _STOPS[facts["stopped"]]
