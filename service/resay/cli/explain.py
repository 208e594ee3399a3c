"""`resay explain` and `resay diff`: why a request misses, and why two have different keys."""

import itertools
import secrets
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click
import msgspec
from msgspec import UNSET, convert

from resay.cli.shell import checked_name, print_json, redacted, run_on_store, say, settings_here
from resay.client.batch import formats
from resay.core import jsontext
from resay.core.clock import SYSTEM_CLOCK
from resay.core.errors import InputError, Refused
from resay.core.files import read_records
from resay.core.jsontext import Json
from resay.core.settings import Settings, load_settings
from resay.core.text import duration
from resay.engine.explain import keys, wording
from resay.engine.explain.causes import common_start
from resay.engine.explain.differences import Comparison, Difference, compare, views_of
from resay.engine.plan import make_keyed_plan, make_plan
from resay.protocol import apis
from resay.protocol.keys import KEY
from resay.protocol.messages import decode_request

_F = TypeVar("_F", bound=Callable[..., Any])
NEW_ID = secrets.token_hex(8)  # for a request that has none, so that it matches no receipt

_MOST_CHANGES_SHOWN = 20

_WIDTH = 66
_LEAD = 20  # characters shown before the place where two values part


def request_options(command: _F) -> _F:
    api = click.option(
        "--api",
        type=click.Choice([*apis.APIS, *apis.DIALECTS]),
        metavar="API",
        help="The API of a file that holds only a body.  [default: by its fields]",
    )
    namespace = click.option(
        "--namespace", "-n", callback=checked_name, help="In place of the file's namespace."
    )
    return api(namespace(command))


def read_request(file: str, api: str | None, namespace: str | None, settings: Settings) -> bytes:
    """A message that can be planned. Raises InputError."""
    records = list(itertools.islice(read_records(file), 2))
    if len(records) != 1:
        raise InputError(f"{file} holds {'more than one' if records else 'no'} request; give one")
    line, raw = records[0]
    try:
        if api and formats.is_body(raw):
            envelope = {"id": NEW_ID, "api": api, "body": msgspec.Raw(raw)}
            request = decode_request(jsontext.encode(envelope))
        else:
            request = formats.parse(raw, NEW_ID).request
        request.namespace = namespace or request.namespace
        return make_plan(jsontext.encode(request), settings).raw
    except Refused as refusal:
        raise InputError(f"{file}, line {line}: {refusal}") from None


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
        told = run_on_store(settings, lambda s: keys.explain_key(s, SYSTEM_CLOCK, file, namespace))
        print_json(told) if as_json else say(_key_words(told))
        sys.exit(0 if told.hit else 1)
    plan, encoded = make_keyed_plan(read_request(file, api, namespace, settings), settings)
    facts = run_on_store(settings, lambda store: keys.explain(store, SYSTEM_CLOCK, plan, encoded))
    if as_json:
        print_json(facts)
    else:
        say(_words(facts))
    sys.exit(0 if facts["hit"] else 1)


def _key_words(facts: keys.KeyFacts) -> Iterator[str]:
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


@click.command()
@click.argument("a")
@click.argument("b")
@request_options
@click.option("--json", "as_json", is_flag=True, help="Report as JSON, with whole values.")
def diff(a: str, b: str, api: str, namespace: str | None, as_json: bool) -> None:
    """Name the differences between two requests, offline.

    It lists those that change the key, and those that the key ignores. A and B each hold one
    request message, one batch line, or one API body. The exit code is 0 for the same key, and 1
    for different keys.

    \b
    Example:
      resay diff monday.json tuesday.json
    """
    settings = load_settings()
    requests = [read_request(file, api, namespace, settings) for file in (a, b)]
    found = compare(*(views_of(each, settings) for each in requests))
    found.ignored = [each for each in found.ignored if NEW_ID not in (each.a, each.b)]
    found = convert(redacted(found, settings, *requests), Comparison)
    if as_json:
        print_json(found)
    else:
        say(_diff_words(found))
    sys.exit(0 if found.same_key else 1)


def _diff_words(found: Comparison) -> Iterator[str]:
    yield f"Same key: {found.key_a}" if found.same_key else "Different keys."
    for title, differences in (("In the key:", found.in_key), ("Ignored:", found.ignored)):
        if differences:
            yield from ("", title)
        for each in differences:
            yield f"  {each.path}" + (f": {each.reason}" if each.reason else "")
            yield from _values(each)


def _values(difference: Difference) -> Iterator[str]:
    """Each side's value, cut down to where they part."""
    texts = [
        "(absent)" if value is UNSET else jsontext.encode(value).decode()
        for value in (difference.a, difference.b)
    ]
    same = common_start(*texts)
    start = max(same - _LEAD, 0) if max(map(len, texts)) > _WIDTH else 0
    for side, text in zip("AB", texts, strict=True):
        before, after = "..." * bool(start), "..." * (len(text) > start + _WIDTH)
        yield f"    {side}: {before}{text[start : start + _WIDTH]}{after}"
