"""From an HTTP request to a request message. The gateway and the SDK transport share it."""

import os
import re
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import unquote

import msgspec

from resay import jsontext
from resay.apis import APIS
from resay.apis.base import Api
from resay.jsontext import Json
from resay.messages import ANSWER_HEADERS, invalid

_PATH = re.compile(r"(?:/ns/(?P<namespace>[^/]+))?(?:/mode/(?P<mode>[^/]+))?(?P<route>/.*)", re.S)
_BY_ROUTE = {api.route: api for api in APIS.values()}

# Each control: the member of the message that holds it (None is the top), its name, its type.
_CONTROLS: dict[str, tuple[str | None, str, type]] = {
    "idempotency-key": (None, "id", str),
    "x-resay-namespace": (None, "namespace", str),
    "x-resay-provider": (None, "provider", str),
    "x-resay-cache": ("cache", "mode", str),
    "x-resay-ttl": ("cache", "ttl_s", float),
    "x-resay-max-age": ("cache", "max_age_s", float),
    "x-resay-sample": ("cache", "sample", int),
    "x-resay-run": ("run", "id", str),
    "x-resay-turn": ("run", "turn", str),
    "x-resay-attempt": ("run", "attempt", int),
}
_NUMBER = {int: re.compile(r"[0-9]{1,10}"), float: re.compile(r"[0-9]{1,10}(\.[0-9]+)?")}
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Target(NamedTuple):
    """What a URL's path says: /ns/<namespace>/mode/<mode>/<route>, the first two optional."""

    route: str
    api: Api | None
    namespace: str | None
    mode: str | None


def read_path(raw_path: str) -> Target:
    if api := _BY_ROUTE.get(raw_path):
        return Target(raw_path, api, None, None)
    if not (parts := _PATH.fullmatch(raw_path)):
        return Target(raw_path, None, None, None)
    namespace = parts["namespace"] and unquote(parts["namespace"], errors="surrogateescape")
    # Some SDKs expect the /v1 in their base URL, and others add it.
    api = _BY_ROUTE.get(parts["route"]) or _BY_ROUTE.get("/v1" + parts["route"])
    return Target(parts["route"], api, namespace, parts["mode"])


def no_such_route(method: str, path: str) -> str:
    routes = ", ".join(_BY_ROUTE)
    return f"resay does not support {method} {path[:200]!r}. It supports POST to {routes}"


def read_controls(target: Target, headers: Iterable[tuple[str, str]]) -> Json:
    """The members of the message that the path and the headers give. Raises Refused.

    No other header is read, so a caller's credentials never reach the queue.
    """
    members: Json = {}
    if target.namespace:
        members["namespace"] = target.namespace
    if target.mode:
        members["cache"] = {"mode": target.mode}
    for given, value in headers:
        name = given.lower()
        if name in _CONTROLS:
            holder, member, kind = _CONTROLS[name]
            if kind is not str and not _NUMBER[kind].fullmatch(value):
                noun = "a whole number" if kind is int else "a number of seconds"
                raise invalid(f"the header {name} is {value[:40]!r}; use {noun}")
            (members.setdefault(holder, {}) if holder else members)[member] = kind(value)
        elif name in ANSWER_HEADERS:
            sent = members.setdefault("headers", {})
            sent[name] = f"{sent[name]},{value}" if name in sent else value
        elif name.startswith("x-resay-"):
            raise invalid(f"the header {name[:80]!r} is unknown; use one of {', '.join(_CONTROLS)}")
    if "run" in members and "id" not in members["run"]:
        raise invalid("x-resay-turn and x-resay-attempt need x-resay-run")
    return members


def to_message(api: Api, members: Json, body: bytes, timeout_s: float) -> bytes:
    """Its deadline is the caller's timeout, so that what nobody waits for costs nothing."""
    body = jsontext.without_bom(body)
    try:
        # The body is spliced in as it is, so it must be one object, with nothing after it.
        _decode_members(body)
    except jsontext.UNREADABLE as error:
        raise invalid(f"in its body, {jsontext.why_unreadable(error, body)}") from None
    deadline = datetime.fromtimestamp(time.time() + timeout_s, UTC)
    made = {"id": os.urandom(16).hex(), "api": api.name, "deadline": deadline}
    try:
        return jsontext.encode({**made, **members, "body": msgspec.Raw(body)})
    except UnicodeError:
        raise invalid("a header or the path is not UTF-8") from None


def small_members(body: bytes) -> Json:
    """Enough of a checked body to tell whether and how it streams, without decoding its history."""
    members = _decode_members(jsontext.without_bom(body))
    small = {name: raw for name, raw in members.items() if len(raw) < 256}
    return jsontext.decode_reply(jsontext.encode(small)) or {}
