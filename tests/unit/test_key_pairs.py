"""Pairs of requests whose keys must be the same or must differ. The pairs are model-labelled."""

import json
from pathlib import Path

import pytest

from tests.support.keys import key_of

PAIRS = list(
    map(json.loads, (Path(__file__).parents[1] / "data/key-pairs.jsonl").read_text().splitlines())
)


@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: pair["name"])
def test_pair(pair):
    same = key_of(pair["a"], pair["api"]) == key_of(pair["b"], pair["api"])
    assert same == (pair["expect"] == "same"), pair["why"]
