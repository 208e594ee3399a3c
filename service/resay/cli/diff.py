"""`resay diff`: why two requests have different keys."""

import itertools
import operator
import sys
from collections.abc import Iterator

import click
from msgspec import UNSET, convert

from resay.cli.one_request import NEW_ID, read_request, request_options
from resay.cli.shell import print_json, redacted
from resay.core import jsontext
from resay.core.settings import load_settings
from resay.core.text import printable
from resay.engine.explain.differences import Comparison, Difference, compare, views_of

_WIDTH = 66
_LEAD = 20  # characters shown before the place where two values part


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
        click.echo("\n".join(map(printable, _words(found))))
    sys.exit(0 if found.same_key else 1)


def _words(found: Comparison) -> Iterator[str]:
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
    same = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, *texts)))
    start = max(same - _LEAD, 0) if max(map(len, texts)) > _WIDTH else 0
    for side, text in zip("AB", texts, strict=True):
        before, after = "..." * bool(start), "..." * (len(text) > start + _WIDTH)
        yield f"    {side}: {before}{text[start : start + _WIDTH]}{after}"
