"""The provider's side of Gemini's API: read a request strictly, and write an answer."""

import base64
import hashlib
from collections.abc import Callable

from resay.core import jsontext
from resay.core.jsontext import Json, as_object, as_text
from resay.protocol.apis.gemini.request import declarations, field, one_or_many
from resay.testing.model import INPUT_TOKENS, OUTPUT_TOKENS, MakeId, Rejected, random_id
from resay.testing.script import Asked, Say


def generate(make_id: MakeId, asked: Asked) -> Callable[[Say], Json]:
    contents = one_or_many(asked.body.get("contents"))
    parts = [(each.get("role"), p) for each in contents for p in one_or_many(each.get("parts"))]
    calls = [part for _, part in parts if field(part, "functionCall")]
    results = [as_object(r) for _, part in parts if (r := field(part, "functionResponse"))]
    _check_pairs(calls, results)
    said = [as_text(part.get("text")) for role, part in parts if role != "model"]
    asked.prompt = next(filter(None, reversed(said)), "")
    asked.tools = {
        name: as_object(field(each, "parametersJsonSchema") or each.get("parameters"))
        for name, each in (declarations(asked.body) or {}).items()
    }
    asked.results = [str(*as_object(each.get("response")).values()) for each in results]
    return lambda say: _answer(make_id, asked.body, say)


def _answer(make_id: MakeId, body: Json, say: Say) -> Json:
    parts: list[Json] = [] if say.text is None else [{"text": say.text}]
    for position, (name, arguments) in enumerate(say.calls):
        call_id = make_id("", position)
        call = {"name": name, "args": arguments} | ({"id": call_id} if call_id else {})
        parts.append({"functionCall": call, "thoughtSignature": _sign(call)})
    content = {"parts": parts, "role": "model"}
    return {
        "candidates": [{"content": content, "finishReason": "STOP", "index": 0}],
        "usageMetadata": {
            "promptTokenCount": INPUT_TOKENS,
            "candidatesTokenCount": OUTPUT_TOKENS,
            "totalTokenCount": INPUT_TOKENS + OUTPUT_TOKENS,
        },
        "modelVersion": body.get("model"),
        "responseId": random_id(""),
    }


def _check_pairs(parts: list[Json], results: list[Json]) -> None:
    """A call must come back as it was given, and a result with no id is paired by its place."""
    calls = [as_object(field(part, "functionCall")) for part in parts]
    for part, call in zip(parts, calls, strict=True):
        if field(part, "thoughtSignature") != _sign(call):
            raise Rejected("a function call's thought signature is missing or does not fit")
    if [each.get("name") for each in calls] != [each.get("name") for each in results]:
        raise Rejected("the function calls and their responses do not pair up")
    if {each.get("id") for each in results} - {each.get("id") for each in calls} - {None}:
        raise Rejected("a function response has an id that no call has")


def _sign(call: Json) -> str:
    """A call's signature. It is hex inside, so that both base64 alphabets write it alike."""
    signed = hashlib.sha256(jsontext.encode_sorted(call)).hexdigest()[:24]
    return base64.b64encode(signed.encode()).decode()
