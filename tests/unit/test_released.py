"""A program that is written against a release keeps working with every later one."""

import json
import re
from pathlib import Path

import pytest

from tests.support import interface

ROOT = Path(__file__).parents[2]
RELEASED = json.loads((ROOT / "tests/data/interface-0.1.json").read_text())


def breaks(released, present):
    changed = [name for name, fact in released.items() if present.get(name) != fact]
    newly_required = [
        name
        for name, fact in present.items()
        if name not in released
        and fact.endswith("required")
        and name.rpartition("(")[0].strip() in released
    ]
    return changed + newly_required


def test_nothing_that_was_released_has_changed():
    assert breaks(RELEASED, interface.facts()) == []


@pytest.mark.parametrize(
    ("name", "fact"),
    [
        ("resay.connect(url)", None),
        ("resay.connect(url)", "position 1, = None"),
        ("resay.Client.request(namespace)", None),
        ("resay.Client.request(token)", "keyword, required"),
        ("resay.ResultTimeout is a TimeoutError", None),
        ("$ resay purge (--yes)", None),
        ("$ resay purge (--why)", "option, required"),
        ("setting.ttl_s", "60"),
        ("metric resay_errors", "counter by ['code', 'api']"),
    ],
)
def test_a_break_is_found(name, fact):
    assert breaks(RELEASED, RELEASED | {name: fact or ""}) == [name]


def test_the_manual_lists_every_public_name():
    page = (ROOT / "docs/compatibility.md").read_text()
    rows = dict(re.findall(r"^\| `([\w.]+)` \| (.*) \|$", page, re.M))
    listed = {module: sorted(re.findall(r"`(\w+)`", row)) for module, row in rows.items()}
    assert listed == {module: sorted(names) for module, names in interface.public_names().items()}
