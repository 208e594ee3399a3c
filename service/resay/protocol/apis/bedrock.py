"""What Bedrock's APIs share: their URLs, their errors, and their binary event streams."""

import re
import struct
import zlib
from collections.abc import Mapping
from typing import ClassVar
from urllib.parse import quote, unquote

from resay.core import jsontext
from resay.core.errors import Refused, invalid
from resay.core.jsontext import Json, as_text
from resay.core.settings.schema import Cloud
from resay.protocol.apis import sse
from resay.protocol.apis.base import Api

# Older Claude models reject a request that has a prompt cache marker.
CACHES_PROMPTS = re.compile(r"claude-(?!3-(5-sonnet|sonnet|haiku|opus)|v2|instant)")

_ROUTE = re.compile(r"/model/(.+)/([a-z-]+)")
_EXCEPTIONS = {
    401: "UnrecognizedClientException",
    403: "AccessDeniedException",
    404: "ResourceNotFoundException",
    429: "ThrottlingException",
    503: "ServiceUnavailableException",
}
_PRELUDE = struct.Struct(">III")  # the frame's length, that of its headers, and their checksum
_TEXT = 7  # the type of a header's value
_DAMAGED = b"damaged"  # this is not JSON, so the stream counts as cut off


class AtBedrock(Api):
    """The base of the APIs that Bedrock serves.

    Bedrock's URL names the model and asks for a stream. A request message has both in its body.
    """

    cloud: ClassVar[Cloud | None] = "bedrock"
    methods: ClassVar[tuple[str, str]]  # the plain one, and the one that streams
    longest_id = 64
    can_stream = True
    stream_type = "application/vnd.amazon.eventstream"
    keep_alive = b""  # an SDK would give any event to its caller
    auth_header = "authorization"
    request_id_header = "x-amzn-requestid"
    batch_format: ClassVar[str | None] = None

    def fields_in(self, route: str, query: Mapping[str, str]) -> Json | None:
        if (found := _ROUTE.fullmatch(route)) and found[2] in self.methods:
            return {"model": unquote(found[1]), "stream": found[2] == self.methods[1]}
        return None

    def url(self, base_url: str, body: Json) -> str:
        model = quote(as_text(body.get("model")), safe="")
        return f"{base_url}/model/{model}/{self.methods[self.streams(body)]}"

    def as_sent(self, body: Json, *, with_usage: bool) -> Json:
        return {name: value for name, value in body.items() if name not in ("model", "stream")}

    def refusal(self, body: Json, *, cached: bool) -> Refused | None:
        if not as_text(body.get("model")).strip("."):
            return invalid("its body names no `model`")
        return super().refusal(body, cached=cached)

    def error_in(self, reply: Json) -> Json | None:
        if type(said := reply.get("message", reply.get("Message"))) is str:
            return {"type": as_text(reply.get("__type")), "message": said}
        return super().error_in(reply)

    def error_body(self, status: int, code: str, message: str) -> Json:
        usual = "ValidationException" if status < 500 else "InternalServerException"
        return {"__type": _EXCEPTIONS.get(status, usual), "message": message}

    def passed_on(self, reply: Json) -> Json | None:
        if "__type" in reply:
            return reply
        if (error := self.error_in(reply)) is None:
            return None
        return self.error_body(500, "", as_text(error.get("message")))

    def parser(self) -> sse.Parser:
        return _Frames(self)

    def event_of(self, kind: str, payload: Json) -> bytes:
        """The JSON of the event in a frame."""
        raise NotImplementedError

    def write_error(self, event: Json, *, first: bool) -> bytes:
        kind = as_text(event.get("__type"))[:100]
        return frame(kind[:1].lower() + kind[1:], {"message": event.get("message")}, "exception")


def frame(kind: str, payload: object, message_type: str = "event") -> bytes:
    named = {f":{message_type}-type": kind, ":content-type": "application/json"}
    headers = b"".join(
        struct.pack(f">B{len(name)}sBH", len(name), name.encode(), _TEXT, len(value.encode()))
        + value.encode()
        for name, value in (named | {":message-type": message_type}).items()
    )
    body = jsontext.encode(payload)
    lengths = struct.pack(">II", _PRELUDE.size + len(headers) + len(body) + 4, len(headers))
    whole = lengths + zlib.crc32(lengths).to_bytes(4) + headers + body
    return whole + zlib.crc32(whole).to_bytes(4)


class _Frames(sse.Parser):
    """Parses a binary event stream into the JSON of each event, however the bytes are cut."""

    def __init__(self, api: AtBedrock) -> None:
        super().__init__()
        self._api = api
        self._held = bytearray()

    def feed(self, block: bytes) -> list[bytes]:
        held, events = self._held, list[bytes]()
        held += block
        while len(held) >= _PRELUDE.size:
            length, of_headers, checksum = _PRELUDE.unpack_from(held)
            if checksum != zlib.crc32(held[:8]) or length < _PRELUDE.size + of_headers + 4:
                return [*events, _DAMAGED]
            if len(held) < length:
                break
            whole = bytes(held[:length])
            del held[:length]
            if zlib.crc32(whole[:-4]) != int.from_bytes(whole[-4:]):
                return [*events, _DAMAGED]
            rest = whole[_PRELUDE.size : -4]
            events.append(self._event(_texts_in(rest[:of_headers]), rest[of_headers:]))
        return events

    def close(self) -> list[bytes]:
        return []

    def _event(self, headers: dict[str, str], body: bytes) -> bytes:
        payload = jsontext.decode_reply(body)
        if kind := headers.get(":exception-type") or headers.get(":error-code"):
            said = as_text((payload or {}).get("message")) or headers.get(":error-message", "")
            return jsontext.encode({"__type": kind[:1].upper() + kind[1:], "message": said})
        if payload is None:
            return _DAMAGED
        payload.pop("p", None)  # padding
        return self._api.event_of(headers.get(":event-type", ""), payload)


def _texts_in(headers: bytes) -> dict[str, str]:
    """Parse a frame's headers. It reads only those with text, since Bedrock sends no others."""
    found, at = {}, 0
    while at < len(headers) and headers[(end := at + 1 + headers[at]) : end + 1] == bytes([_TEXT]):
        name, at = headers[at + 1 : end], end + 3 + int.from_bytes(headers[end + 1 : end + 3])
        found[name.decode(errors="replace")] = headers[end + 3 : at].decode(errors="replace")
    return found
