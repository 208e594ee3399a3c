"""From a function to a schema, and from a model's arguments to the function's."""

import functools
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Meta

from resay import Toolbox
from resay.client.tools.tool import ToolError, describe


@dataclass
class Boat:
    draught_m: float

    def __post_init__(self):
        if self.draught_m > 20:
            raise LookupError("no port is that deep")


def plan_trip(
    port: Annotated[str, Meta(description="A harbour")],
    boat: "Boat",
    tool_call_id: str,
    day: date = date(2027, 1, 5),
    pace: Literal["slow", "fast"] = "slow",
    stops: list[str] = ["Cork"],  # noqa: B006
):
    """Plan a trip.

    Tides are allowed for.
    """


TRIP = {"port": "Brest", "boat": {"draught_m": 2}}


def test_hints_and_docstring_make_the_definition():
    tools = Toolbox()
    assert tools.tool(plan_trip) is plan_trip
    function = tools.definitions()[0]["function"]
    schema = function["parameters"]

    assert function["name"] == "plan_trip"
    assert function["description"] == "Plan a trip.\n\nTides are allowed for."
    assert list(schema["properties"]) == ["port", "boat", "day", "pace", "stops"]
    assert schema["required"] == ["port", "boat"]
    assert schema["properties"]["port"] == {"type": "string", "description": "A harbour"}
    assert schema["properties"]["pace"]["default"] == "slow"
    jsonschema.validate(TRIP, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(TRIP | {"boat": {}}, schema)


def test_arguments_arrive_as_the_hinted_types():
    keywords = describe(plan_trip).keywords(TRIP | {"day": "2027-02-01"}, "id-1")
    assert keywords == {
        "port": "Brest",
        "boat": Boat(2.0),
        "day": date(2027, 2, 1),
        "tool_call_id": "id-1",
    }


def test_a_types_own_check_reaches_the_model():
    with pytest.raises(ToolError, match="no port is that deep"):
        describe(plan_trip).keywords(TRIP | {"boat": {"draught_m": 99}}, "id-1")


def test_a_model_neither_sees_nor_sets_what_the_program_bound():
    def look_up(port: str, token: str, tool_call_id: str):
        """Look up."""

    tool = describe(functools.partial(look_up, token="secret"))
    assert (tool.name, tool.description) == ("look_up", "Look up.")
    assert list(tool.schema()["properties"]) == ["port"]
    for hidden in ("token", "tool_call_id"):
        with pytest.raises(ToolError, match=hidden):
            tool.keywords({"port": "Brest", hidden: "mine"}, "id-1")


def takes_a_class(value: Toolbox): ...
def takes_anything(**values): ...
def unresolved(value: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("function", "options", "why"),
    [
        (takes_a_class, {}, "takes_a_class has a type hint with no JSON schema"),
        (takes_anything, {}, "by name"),
        (unresolved, {}, "Missing"),
        (lambda: 1, {}, "name="),
        ("get_tide", {}, "must be a function"),
        (plan_trip, {}, "already a tool"),
        (plan_trip, {"cache_s": 0}, "cache_s"),
        (plan_trip, {"cache_s": True}, "cache_s"),
        (plan_trip, {"cached": True}, "cached"),
    ],
)
def test_what_cannot_be_a_tool_is_refused_at_once(function, options, why):
    tools = Toolbox()
    tools.tool(plan_trip)
    with pytest.raises((TypeError, ValueError), match=why):
        tools.tool(function, **options)


async def test_a_toolbox_says_how_to_use_it():
    with pytest.raises(RuntimeError, match="async with"):
        await Toolbox().outcome("id-1")
    with pytest.raises(ValueError, match="keep_s"):
        Toolbox(keep_s=1e9)
    with pytest.raises(TypeError, match="ai-sdk"):
        Toolbox().definitions("ai-sdk")


def test_the_fingerprint_fills_in_defaults_and_holds_the_version():
    fingerprint = describe(plan_trip).fingerprint
    assert (
        fingerprint(TRIP)
        == fingerprint(TRIP | {"pace": "slow"})
        != fingerprint(TRIP | {"pace": "fast"})
    )
    assert fingerprint(TRIP) != describe(plan_trip, version="2").fingerprint(TRIP)


ARGUMENTS = st.dictionaries(st.sampled_from("ab"), st.sampled_from([0, 1, True, "1", None, 1.5]))


@given(ARGUMENTS, ARGUMENTS)
def test_fingerprints_are_equal_only_for_equal_arguments(first, second):
    fingerprint = describe(lambda a, b: None, name="pair").fingerprint
    respelled = {k: float(v) if type(v) is int else v for k, v in reversed(first.items())}
    assert fingerprint(first) == fingerprint(respelled)
    same = repr(sorted(first.items())) == repr(sorted(second.items()))
    assert (fingerprint(first) == fingerprint(second)) == same


def fingerprint_in(source):
    exec(source, module := {"functools": functools, "__name__": "program"})
    return describe(module["tool"], name="tool").fingerprint({})


CLASS = "class C:\n def __init__(self): self.at = {}\n def get(self): return self.at\n"


@pytest.mark.parametrize(
    "source",
    [
        "def tool(): return {}",
        "AT = {}\ndef tool(): return AT",
        "def helper(): return {}\ndef tool(): return helper()",
        "@functools.cache\ndef helper(): return {}\ndef tool(): return [helper() for _ in 'a']",
        "tool = (lambda at: lambda: at)({})",
        "tool = functools.partial(lambda where: where, where=dict(at={}))",
        "tool = functools.partial(lambda at: at, {})",
        CLASS + "tool = C().get",
        CLASS + " def __call__(self): return self.get()\ntool = C()",
    ],
)
def test_a_tool_with_no_version_is_keyed_by_its_code_and_its_constants(source):
    assert fingerprint_in(source.format(1)) == fingerprint_in(source.format(1))
    assert fingerprint_in(source.format(1)) != fingerprint_in(source.format(2))


def test_a_tool_s_own_counters_and_logs_are_not_in_its_key():
    calls, log = 0, []

    def tool():
        nonlocal calls
        calls += 1
        log.append(calls)

    before = describe(tool).fingerprint({})
    tool()
    assert describe(tool).fingerprint({}) == before
