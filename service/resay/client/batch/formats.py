"""The three kinds of input line, and the output line that goes with each. No I/O."""

from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct

from resay.core import jsontext
from resay.core.errors import Code, invalid
from resay.core.jsontext import Json, as_object, as_text
from resay.protocol import apis
from resay.protocol.messages import Request, Result, decode_request

_MESSAGES = apis.APIS["anthropic.messages"]
_API_AT = {
    url: api.name
    for api in apis.APIS.values()
    if "{" not in api.route
    for url in (api.route, api.path)
}
_EMBEDDING_FIELDS = {"encoding_format", "dimensions", "output_dimension"}

Format = Literal["resay", "openai", "anthropic"]


class Parsed(NamedTuple):
    """An input line's request, and the format of its output line."""

    request: Request
    format: Format


class _OpenAiLine(Struct, forbid_unknown_fields=True):
    """A line of OpenAI's batch format."""

    custom_id: str
    body: Raw
    url: str | None = None  # Mistral and Together name the endpoint once, for the whole job
    method: Literal["POST", "post"] = "POST"


class _AnthropicLine(Struct, forbid_unknown_fields=True):
    """A line of Anthropic's batch format."""

    custom_id: str
    params: Raw


_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_openai_line = msgspec.json.Decoder(_OpenAiLine).decode
_anthropic_line = msgspec.json.Decoder(_AnthropicLine).decode


def parse(raw: bytes, model: str | None = None) -> Parsed:
    """Raises Refused. `model` is for a body that names none."""
    parsed = _parse(raw, model)
    if model:
        parsed.request.body.setdefault("model", model)
    return parsed


def _parse(raw: bytes, model: str | None) -> Parsed:
    try:
        fields = _fields(raw)
        if "params" in fields:
            given = _anthropic_line(raw)
            return Parsed(_request(given.custom_id, _MESSAGES.name, given.params), "anthropic")
        if "custom_id" in fields or "url" in fields:
            line = _openai_line(raw)
            api = _api_of(line.body, model) if line.url is None else _api_at(line.url)
            return Parsed(_request(line.custom_id, api, line.body), "openai")
    except jsontext.UNREADABLE as error:
        raise invalid(jsontext.why_unreadable(error, raw)) from None
    if "body" not in fields:
        raise invalid("it needs custom_id and body; or custom_id and params; or id and body")
    request = decode_request(raw)
    apis.find(request.api)
    return Parsed(request, "resay")


def _api_of(given: Raw, model: str | None) -> str:
    body = {"model": model} | as_object(jsontext.decode(given))
    if "messages" in body:
        return "openai.chat"
    if "input" not in body:
        raise invalid("it has no url, and its body has neither messages nor input; add a url")
    embeds = "embed" in as_text(body.get("model")).lower() or body.keys() & _EMBEDDING_FIELDS
    return "openai.embeddings" if embeds else "openai.responses"


def _api_at(url: str) -> str:
    if url not in _API_AT:
        known = ", ".join(each for each in _API_AT if each.startswith("/v"))
        raise invalid(f"the url {url[:80]!r} is unknown; use one of {known}")
    return _API_AT[url]


def _request(custom_id: str, api: str, body: Raw) -> Request:
    if not custom_id:
        raise invalid("its custom_id is empty")
    # A custom_id may be longer than a message's id, so it goes in after the checks.
    request = decode_request(jsontext.encode({"id": "-", "api": api, "body": body}))
    request.id = custom_id
    return request


def name_in(output_line: bytes) -> str:
    fields = _fields(output_line)
    return as_text(jsontext.decode(fields["custom_id" if "custom_id" in fields else "id"]))


def output_line(format: Format, name: str, result: Result) -> bytes:
    """`name` is the id that the user gave."""
    if format == "resay":
        return jsontext.encode(msgspec.structs.replace(result, id=name)) + b"\n"
    return jsontext.encode((_openai if format == "openai" else _anthropic)(name, result)) + b"\n"


def _openai(name: str, result: Result) -> Json:
    line: Json = {"id": f"batch_req_{result.id}", "custom_id": name}
    error = result.error
    if error and (result.body is None or (error.http_status or 0) < 400):
        return line | {"response": None, "error": {"code": error.code, "message": error.message}}
    status = error.http_status if error else 200
    response = {"status_code": status, "request_id": result.id, "body": result.body}
    return line | {"response": response, "error": None}


def _anthropic(name: str, result: Result) -> Json:
    outcome: dict[str, Any]
    if (error := result.error) is None:
        outcome = {"type": "succeeded", "message": result.body}
    elif error.code == Code.EXPIRED:
        outcome = {"type": "expired"}
    elif as_object(result.body).get("type") == "error":
        outcome = {"type": "errored", "error": result.body}
    else:
        status = error.http_status or Code.of(error.code).http_status
        body = _MESSAGES.error_body(status, error.code, error.message)
        outcome = {"type": "errored", "error": body}
    return {"custom_id": name, "result": outcome}
