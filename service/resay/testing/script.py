"""What a script is told, and what it can reply."""

import json
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from resay.core.jsontext import Json, as_object


@dataclass
class Asked:
    """One request, and what it comes to whichever API it used."""

    path: str
    headers: dict[str, str]
    body: Json
    prompt: str = ""  # the last thing that the user said
    tools: dict[str, Json] = field(default_factory=dict)  # each one's parameter schema
    results: list[str] = field(default_factory=list)  # of the tool calls so far
    tier: str = "standard"  # or flex, or batch


@dataclass
class Say:
    """An answer, in the shape of the API that asked, and streamed if it asked for that."""

    text: str | None = None
    calls: Sequence[tuple[str, Json]] = ()


@dataclass
class Http:
    """A reply exactly as given. A body that is not bytes is sent as JSON."""

    body: Any
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Events:
    """A stream exactly as given. Bytes are sent as they are, and each dict as one event."""

    events: Iterable[Json | bytes] | AsyncIterable[Json | bytes]


class Drop:
    """Close the connection without a reply."""


ScriptedReply = Say | Http | Events | Drop
Script = Callable[[Asked], ScriptedReply | Awaitable[ScriptedReply]]

_EXAMPLES: Json = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


def default_script(asked: Asked) -> ScriptedReply:
    """Call the first tool, if there is one and none has run. Else fill the schema or echo."""
    if asked.results:
        return Say(f"The tool says: {asked.results[-1]}")
    if not asked.tools and (schema := _asked_schema(asked.body)):
        return Say(json.dumps(_example_of(schema)))
    if not asked.tools:
        return Say(f"You said: {asked.prompt[:200]}")
    name, schema = next(iter(asked.tools.items()))
    return Say(calls=[(name, _example_of(schema))])


def _asked_schema(body: Json) -> Json:
    """The schema that a request gives for structured output, in any API."""
    holders = [as_object(body.get("response_format")).get("json_schema")]
    holders += [as_object(body.get(name)).get("format") for name in ("text", "output_config")]
    found = [as_object(each).get("schema") for each in holders]
    found.append(as_object(body.get("generationConfig")).get("responseJsonSchema"))
    form = as_object(as_object(body.get("outputConfig")).get("textFormat")).get("structure")
    found.append(form and json.loads(form["jsonSchema"]["schema"]))
    return as_object(next(filter(None, found), None))


def _example_of(schema: Json) -> Json:
    return {key: _example(as_object(of)) for key, of in as_object(schema.get("properties")).items()}


def _example(schema: Json) -> Any:
    return (schema.get("enum") or [_EXAMPLES.get(str(schema.get("type")), "example")])[0]
