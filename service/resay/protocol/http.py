"""From an HTTP request to a request message. The gateway and the SDK transport share it."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import quote, unquote

import msgspec

from resay.core import jsontext
from resay.core.errors import Code, Refused, invalid
from resay.core.jsontext import Json
from resay.core.settings import Settings
from resay.core.text import seconds_in
from resay.protocol.apis import APIS, ROUTED
from resay.protocol.apis.base import Api
from resay.protocol.messages import ANSWER_HEADERS

# What a base URL can say, for tools that cannot set headers.
_IN_PATH = {
    "ns": "x-resay-namespace",
    "mode": "x-resay-cache",
    "fallbacks": "x-resay-fallbacks",
    "run": "x-resay-run",
    "sample": "x-resay-sample",
    "within": "x-resay-within",
}
_PATH = re.compile(f"((?:/(?:{'|'.join(_IN_PATH)})/[^/]+)*)(/.*)", re.S)
_AZURE_OR_GROQ = re.compile(r"/openai(?:/v1|/deployments/([^/]+))?(/.*)", re.S)
_BY_ROUTE = {api.route: api for api in APIS.values() if "{" not in api.route}


class _Kind(NamedTuple):
    """The form of a control's value, and how it is read."""

    form: re.Pattern[str]
    wanted: str
    read: Callable[[str], object]


_TEXT = _Kind(re.compile(".*", re.S), "text", str)
_COUNT = _Kind(re.compile("[0-9]{1,10}"), "a whole number", int)
_SAMPLE = _Kind(
    re.compile("[0-9]{1,10}|auto"), "a whole number or auto", lambda n: n if n == "auto" else int(n)
)
_SECONDS = _Kind(re.compile(r"[0-9]{1,10}(\.[0-9]+)?"), "a number of seconds", float)
_TIME = _Kind(re.compile(".+"), "a time such as 90s or 30m", seconds_in)
_PRIORITY = _Kind(re.compile("1?[0-9]?[0-9]|2[0-4][0-9]|25[0-5]"), "0 to 255", int)
_JSON = _Kind(re.compile(".+", re.S), "JSON", jsontext.decode)
_FALLBACKS = _Kind(
    re.compile("on|off|same_model"),
    "on, off or same_model",
    lambda word: {"on": True, "off": False}.get(word, word),
)

# Each control: the field of the message that holds it (None is the top), its name, its kind.
_CONTROLS: dict[str, tuple[str | None, str, _Kind]] = {
    "idempotency-key": (None, "id", _TEXT),
    "x-resay-namespace": (None, "namespace", _TEXT),
    "x-resay-provider": (None, "provider", _TEXT),
    "x-resay-fallbacks": (None, "fallbacks", _FALLBACKS),
    "x-resay-priority": (None, "priority", _PRIORITY),  # it is taken out of the message again
    "x-resay-metadata": (None, "metadata", _JSON),
    "x-resay-keep-result": (None, "keep_result_s", _SECONDS),
    "x-resay-within": (None, "within_s", _TIME),
    "x-resay-cache": ("cache", "mode", _TEXT),
    "x-resay-ttl": ("cache", "ttl_s", _SECONDS),
    "x-resay-max-age": ("cache", "max_age_s", _SECONDS),
    "x-resay-sample": ("cache", "sample", _SAMPLE),
    "x-resay-run": ("run", "id", _TEXT),
    "x-resay-turn": ("run", "turn", _TEXT),
    "x-resay-attempt": ("run", "attempt", _COUNT),
}
ACCOUNT_HEADERS = ("openai-organization", "openai-project")
KEY_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_LARGE = msgspec.Raw(b"{}")


class Target(NamedTuple):
    """What a URL says."""

    route: str  # as OpenAI would have it, if the path is Azure's or Groq's
    api: Api | None
    controls: tuple[tuple[str, str], ...] = ()  # as the headers that would say the same
    fields: Mapping[str, object] = {}  # of the body, which they override
    path: str = ""  # as it was written, without the controls


def read_path(raw_path: str, query: Callable[[], Mapping[str, str]] = dict) -> Target:
    if api := _BY_ROUTE.get(raw_path):
        return Target(raw_path, api, path=raw_path)
    if not (parts := _PATH.fullmatch(raw_path)):
        return Target(raw_path, None, path=raw_path)
    words, path = parts[1].split("/")[1:], parts[2]
    said = zip(words[::2], words[1::2], strict=True)
    controls = [(_IN_PATH[word], unquote(value, errors="surrogateescape")) for word, value in said]
    route, deployed = _as_at_openai(path)
    for api in ROUTED:
        # Some SDKs expect the /v1 in their base URL, and others add it.
        for tried in (route, "/v1" + route):
            if (fields := api.fields_in(tried, query())) is not None:
                return Target(route, api, tuple(controls), fields | deployed, path)
    return Target(route, None, tuple(controls), path=path)


def _as_at_openai(path: str) -> tuple[str, Json]:
    """At Azure a deployment in the path decides the model, whatever the body says."""
    if not (found := _AZURE_OR_GROQ.fullmatch(path)):
        return path, {}
    return "/v1" + found[2], {"model": unquote(found[1])} if found[1] else {}


def path_for(controls: Iterable[tuple[str, str]]) -> str:
    """The start of a path that says the same as these headers."""
    words = {header: word for word, header in _IN_PATH.items()}
    return "".join(f"/{words[name]}/{quote(value, safe='')}" for name, value in controls)


def no_such_route(method: str, path: str) -> str:
    routes = ", ".join(api.route for api in APIS.values())
    return f"resay does not support {method} {path[:200]!r}. It supports POST to {routes}"


def read_controls(target: Target, headers: Iterable[tuple[str, str]]) -> Json:
    """The fields of the message that the path and the headers give. Raises Refused.

    No other header is read, so a caller's credentials never reach the queue.
    """
    fields: Json = {}
    for given, value in (*target.controls, *headers):
        name = given.lower()
        if name in _CONTROLS:
            holder, field, kind = _CONTROLS[name]
            (fields.setdefault(holder, {}) if holder else fields)[field] = _read(name, value, kind)
        elif name in ANSWER_HEADERS:
            sent = fields.setdefault("headers", {})
            sent[name] = f"{sent[name]},{value}" if name in sent else value
        elif name.startswith("x-resay-"):
            raise invalid(f"the header {name[:80]!r} is unknown; use one of {', '.join(_CONTROLS)}")
    if "run" in fields and "id" not in fields["run"]:
        raise invalid("x-resay-turn and x-resay-attempt need x-resay-run")
    return fields


def _read(name: str, value: str, kind: _Kind) -> object:
    with suppress(*jsontext.UNREADABLE):
        if kind.form.fullmatch(value):
            return kind.read(value)
    raise invalid(f"the header {name} is {value[:40]!r}; use {kind.wanted}")


def new_id() -> str:
    return os.urandom(16).hex()


def to_message(target: Target, fields: Json, body: bytes, deadline: float) -> bytes:
    """The request message for a POST to an API, from what `read_controls` gave. Raises Refused.

    `deadline` is when the caller gives up, so that what nobody waits for costs nothing.
    """
    assert target.api is not None
    body = jsontext.without_bom(body)
    try:
        # The body is spliced in as it is, so it must be one object, with nothing after it.
        written = _decode_fields(body)
    except jsontext.UNREADABLE as error:
        raise invalid(f"in its body, {jsontext.why_unreadable(error, body)}") from None
    if not (api := target.api).takes(written):
        raise Refused(Code.UNSUPPORTED, "On this route, resay speaks only Claude's Messages API")
    if headers := api.headers_in(written):
        fields = fields | {"headers": fields.get("headers", {}) | headers}
    spliced = {**written, **target.fields} if target.fields else msgspec.Raw(body)
    ends = datetime.fromtimestamp(deadline, UTC)
    made = {"id": new_id(), "api": api.alias or api.name, "deadline": ends}
    try:
        return jsontext.encode({**made, **fields, "body": spliced})
    except UnicodeError:
        raise invalid("a header or the path is not UTF-8") from None


def small_fields(message: bytes) -> Json:
    """Enough of its body to tell whether and how it streams, without decoding its history."""
    return outline_of(_decode_fields(message)["body"]) or {}


def outline_of(body: bytes | msgspec.Raw) -> Json | None:
    """An object's fields, with `{}` for each that is large. None for what is no JSON object."""
    try:
        small = {
            name: raw if len(raw) < 256 else _LARGE for name, raw in _decode_fields(body).items()
        }
    except jsontext.UNREADABLE:
        return None
    return jsontext.decode_reply(jsontext.encode(small))


def check_droppable(headers: Mapping[str, str]) -> None:
    """For a caller whose headers are not sent on. Raises Refused."""
    if (name := "x-amzn-bedrock-guardrailidentifier") in headers:
        raise invalid(f"its guardrail would not apply. Put {name} in providers.<name>.headers")


def dropped_account(headers: Mapping[str, str], settings: Settings) -> str | None:
    """A warning for a caller who names an account, unless the settings see to that header."""
    for name in ACCOUNT_HEADERS:
        if name in headers and not any(
            name in each.headers or name in each.headers_env for each in settings.providers.values()
        ):
            return (
                f"The header {name} is not sent on. To send it, put it in the setting "
                "providers.<name>.headers"
            )
    return None
