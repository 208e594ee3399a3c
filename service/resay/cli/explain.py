"""`resay explain`: whether a request would hit, and if not, why."""

import sys
from collections.abc import Iterator

import click

from resay.cli.one_request import read_request, request_options
from resay.cli.shell import print_json, run_on_store, say, settings_here
from resay.core.clock import SYSTEM_CLOCK
from resay.core.jsontext import Json
from resay.core.text import duration
from resay.engine.explain import keys as admin
from resay.engine.explain import wording
from resay.engine.plan import plan_with_parts
from resay.protocol.keys import KEY

_MOST_CHANGES_SHOWN = 20


@click.command()
@click.argument("file", metavar="REQUEST")
@request_options
@click.option("--json", "as_json", is_flag=True, help="Report as JSON.")
def explain(file: str, api: str, namespace: str | None, as_json: bool) -> None:
    """Say whether a request would hit and, if not, why.

    For a miss it names the nearest recent entry of the namespace, and the parts that differ. It
    only reads the cache. REQUEST holds one request message, one batch line, or one API body; - is
    standard input. REQUEST may also be a key, to learn why that missed. The exit code is 0 for a
    hit, and 1 for a miss.

    \b
    Examples:
      resay explain request.json
      resay explain v1:6e0f302b7ed62e0e2eb9f707cd65ead8f9676c08fc55ec5797b5fbe4d099a0ec
    """
    settings = settings_here()
    if KEY.fullmatch(file):
        told = run_on_store(settings, lambda s: admin.explain_key(s, SYSTEM_CLOCK, file, namespace))
        print_json(told) if as_json else say(_key_words(told))
        sys.exit(0 if told.hit else 1)
    plan, encoded = plan_with_parts(read_request(file, api, namespace, settings), settings)
    facts = run_on_store(settings, lambda store: admin.explain(store, SYSTEM_CLOCK, plan, encoded))
    if as_json:
        print_json(facts)
    else:
        say(_words(facts))
    sys.exit(0 if facts["hit"] else 1)


def _key_words(facts: admin.KeyFacts) -> Iterator[str]:
    if facts.age_s is None:
        yield "Nothing is stored under this key now."
    else:
        yield f"An answer was stored under this key {duration(facts.age_s)} ago."
    if facts.step and facts.run:
        yield f"Step {facts.step.number} of the run {facts.run}: {wording.outcome(facts.step)}."
        yield from wording.why_lines(facts.step.why, facts.run) if facts.step.why else ()
    elif facts.nearest:
        yield from _nearest_words(facts.nearest, facts.namespace or "")
    else:
        yield "Neither the journal nor the recent entries have a request to compare it with."


def _words(facts: Json) -> Iterator[str]:
    if facts["hit"]:
        yield f"Hit: its answer was stored {duration(facts['age_s'])} ago."
    else:
        yield f"Miss: {facts['message']}."
    if facts["repeat"]:
        yield "It was paid for under this very id, which gets it again for an hour in any mode."
    if facts["reason"] == "too_old":
        yield f"It is {duration(facts['age_s'])} old, and the limit is {facts['max_age_s']:g} s."
    if not (facts["hit"] or facts["calls_provider"]):
        yield "It would get an error, and the provider would not be called."
    yield f"Key: {facts['key']}"
    if facts["reason"] == "absent":
        yield ""
        yield from _nearest_words(facts["nearest"], facts["namespace"])


def _nearest_words(nearest: Json | None, namespace: str) -> Iterator[str]:
    if nearest is None:
        yield f"The namespace {namespace} has no recent entry to compare it with."
        return
    gone = "" if nearest["still_stored"] else " (and is gone now)"
    yield f"The nearest recent entry was stored {duration(nearest['age_s'])} ago{gone}:"
    yield f"  {nearest['key']}"
    yield "This request differs from that one in:"
    changes = nearest["changes"]
    for change in changes[:_MOST_CHANGES_SHOWN]:
        yield f"  {change['how']:8} {change['part']}"
    if len(changes) > _MOST_CHANGES_SHOWN:
        yield f"  and {len(changes) - _MOST_CHANGES_SHOWN} more parts; --json lists them all"
