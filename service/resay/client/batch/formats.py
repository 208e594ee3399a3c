"""The kinds of input line, and the output line that goes with each. No I/O."""

from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Raw

from resay.core import jsontext
from resay.core.errors import Code, invalid
from resay.core.jsontext import Json, as_object, as_text
from resay.core.settings.schema import maker_of
from resay.protocol import apis
from resay.protocol.messages import Error, Request, Result, decode_request

_MESSAGES, _GEMINI = apis.APIS["anthropic.messages"], apis.APIS["google.generate_content"]
_INVOKE, _IN_HEADERS = apis.FORMS["aws.invoke_model"], {"anthropic_version", "anthropic_beta"}
_API_AT = {
    url: api.name
    for api in apis.APIS.values()
    if "{" not in api.route
    for url in (api.route, api.path)
}
_EMBEDDING_FIELDS = {"encoding_format", "dimensions", "output_dimension"}
_PROMPTS = {"messages", "contents", "input", "prompt"}
# A line with one of these beside its body has misplaced it. Any other field is the user's own.
_OF_A_BODY = frozenset(
    """model messages system instructions tools tool_choice response_format temperature top_p top_k
    max_tokens max_completion_tokens max_output_tokens stop stop_sequences seed n thinking
    reasoning_effort output_config generationConfig generation_config systemInstruction
    system_instruction""".split()  # noqa: SIM905
)

Format = Literal["resay", "openai", "anthropic", "gemini", "bedrock"]
# The fields that hold the id and the body.
_FIELDS: dict[Format, tuple[str, str]] = {
    "anthropic": ("custom_id", "params"),
    "gemini": ("key", "request"),
    "bedrock": ("recordId", "modelInput"),
    "openai": ("custom_id", "body"),
}


class Parsed(NamedTuple):
    """An input line's request, and what its output line needs."""

    request: Request
    format: Format
    echo: bytes = b""  # a JSON object of the fields that the output repeats


_fields = msgspec.json.Decoder(dict[str, Raw]).decode


def parse(raw: bytes, id: str, model: str | None = None) -> Parsed:
    """Raises Refused. `id` is for a line that has none, and `model` for a body that names none."""
    try:
        parsed = _parse(raw, id, model)
    except jsontext.UNREADABLE as error:
        raise invalid(jsontext.why_unreadable(error, raw)) from None
    if model:
        parsed.request.body.setdefault("model", model)
    return parsed


def is_body(raw: bytes) -> bool:
    """Whether it is an API's own request, with nothing around it."""
    try:
        names = _fields(raw).keys()
    except jsontext.UNREADABLE:
        return False
    is_wrapped = names & {"custom_id", *(body for _, body in _FIELDS.values())}
    return bool(names & {"model", *_PROMPTS} and not is_wrapped)


def _parse(raw: bytes, id: str, model: str | None) -> Parsed:
    fields = _fields(raw)
    if "body" in fields and not fields.keys() & {"custom_id", "url"}:
        apis.find((request := decode_request(raw)).api)
        return Parsed(request, "resay")
    if is_body(raw):
        return Parsed(_request(id, _api_of(Raw(raw), model, by_maker=True), Raw(raw)), "resay")
    format = next((name for name, (_, body) in _FIELDS.items() if body in fields), None)
    if format is None:
        raise invalid("it needs custom_id and body; or custom_id and params; or id and body")
    if misplaced := _OF_A_BODY & fields.keys():
        raise invalid(f"its field `{min(misplaced)}` belongs inside `{_FIELDS[format][1]}`")
    return _provider_line(format, fields, id, model)


def _provider_line(format: Format, fields: dict[str, Raw], id: str, model: str | None) -> Parsed:
    id_field, body_field = _FIELDS[format]
    body, echo = fields[body_field], dict[str, object]()
    if id_field in fields or format in ("openai", "anthropic"):
        given = jsontext.decode(fields.get(id_field, b"null"))
        if given == "" or type(given) not in (str, int):
            raise invalid(f"its {id_field} is empty or missing, or is not a text or a whole number")
        id, echo = str(given), {id_field: given} if type(given) is int else {}
    if format in ("anthropic", "gemini"):
        api = _MESSAGES.name if format == "anthropic" else _GEMINI.name
    elif as_text(jsontext.decode(fields.get("method", b'"POST"'))).upper() != "POST":
        raise invalid("its method is not POST")
    elif url := jsontext.decode(fields.get("url", b"null")):
        api = _api_at(str(url))
    else:  # Mistral and Together name the endpoint once, for the whole job
        api = _api_of(body, model, by_maker=format == "bedrock")
    request = _request(id, api, body)
    if format == "bedrock":
        echo[body_field] = body
    return Parsed(request, format, jsontext.encode(echo) if echo else b"")


def _api_of(given: Raw, model: str | None, *, by_maker: bool) -> str:
    body = {"model": model} | as_object(jsontext.decode(given))
    if "contents" in body:
        return _GEMINI.name
    if "messages" in body:
        maker, is_versioned = maker_of(as_text(body["model"])), "anthropic_version" in body
        if by_maker and maker == "bedrock":
            return "aws.invoke_model" if is_versioned else "aws.converse"
        is_claude = is_versioned or maker == "anthropic"
        return _MESSAGES.name if by_maker and is_claude else "openai.chat"
    if "prompt" in body:
        return "openai.completions"
    if "input" not in body:
        raise invalid(
            "it has no url, and its body has no messages, contents, prompt or input; add a url"
        )
    embeds = "embed" in as_text(body.get("model")).lower() or body.keys() & _EMBEDDING_FIELDS
    return "openai.embeddings" if embeds else "openai.responses"


def _api_at(url: str) -> str:
    if url not in _API_AT:
        known = ", ".join(each for each in _API_AT if each.startswith("/v"))
        raise invalid(f"the url {url[:80]!r} is unknown; use one of {known}")
    return _API_AT[url]


def _request(custom_id: str, api: str, body: Raw) -> Request:
    # A custom_id may be longer than a message's id, so it goes in after the checks.
    request = decode_request(jsontext.encode({"id": "-", "api": api, "body": body}))
    request.id = custom_id
    if api in (_MESSAGES.name, _INVOKE.alias):
        given = {
            name: jsontext.encode(request.body.pop(name)) for name in _IN_HEADERS & {*request.body}
        }
        request.headers = _INVOKE.headers_in(given)
    return request


def name_in(output_line: bytes) -> str:
    fields = _fields(output_line)
    named = next(fields[name] for name in ("custom_id", "key", "recordId", "id") if name in fields)
    return str(jsontext.decode(named))


def output_line(format: Format, name: str, echo: bytes, result: Result) -> bytes:
    """A result as a line in its input line's format. `name` is the id that the user gave."""
    if format == "resay":
        return jsontext.encode(msgspec.structs.replace(result, id=name)) + b"\n"
    writers = {"openai": _openai, "anthropic": _anthropic, "gemini": _gemini, "bedrock": _bedrock}
    line = writers[format](name, result)
    for field, given in _fields(echo or b"{}").items():
        if field not in line or line[field] == bytes(given).decode():  # a sample's name differs
            line[field] = given
    return jsontext.encode(line) + b"\n"


def _gemini(name: str, result: Result) -> Json:
    if (error := result.error) is None:
        return {"key": name, "response": result.body}
    own = _GEMINI.error_body(_status_of(error), error.code, error.message)
    return {"key": name, "error": as_object(result.body).get("error") or own["error"]}


def _bedrock(name: str, result: Result) -> Json:
    if (error := result.error) is None:
        return {"recordId": name, "modelOutput": result.body}
    why = {"errorCode": _status_of(error), "errorMessage": error.message}
    return {"recordId": name, "error": why}


def _status_of(error: Error) -> int:
    return error.http_status or Code.of(error.code).http_status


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
        body = _MESSAGES.error_body(_status_of(error), error.code, error.message)
        outcome = {"type": "errored", "error": body}
    return {"custom_id": name, "result": outcome}
