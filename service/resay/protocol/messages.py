"""The messages on the queues. docs/reference/messages.md describes them."""

import gzip
import io
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from resay.core import jsontext
from resay.core.errors import Code, Refused, ResayError, invalid
from resay.core.jsontext import Json
from resay.core.settings.schema import MAX_TTL_S, Name, Within
from resay.protocol.apis import text_of
from resay.protocol.ignore_rules import HEADER_DIGEST

MAX_ID_BYTES = 255  # an id is the default AMQP correlation id
MAX_METADATA_BYTES = 16 << 10

# The only headers of a message that are sent on. Each changes the answer, so each is in the key.
ANSWER_HEADERS = (
    "anthropic-beta",
    "anthropic-user-profile-id",
    "anthropic-version",
    "anthropic-workspace-id",
    "openai-beta",
)
_HEADER_VALUE = re.compile(r"[ -~]{0,2048}")

Mode = Literal["use", "refresh", "off", "only"]
Outcome = Literal["hit", "miss", "shared", "bypass", "degraded"]
Tier = Literal["standard", "flex", "batch"]
Fallbacks = bool | Literal["same_model"]
Id = Annotated[str, Meta(min_length=1, max_length=MAX_ID_BYTES)]
Life = Annotated[float, Meta(gt=0, le=MAX_TTL_S)]
RunPart = Annotated[str, Meta(min_length=1, max_length=1024)]

_BLOCK = 1 << 20


class RunRef(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Where a request stands in an agent's run."""

    id: RunPart
    turn: RunPart | None = None
    attempt: Annotated[int, Meta(ge=1, le=2**31)] | None = None


class CachePolicy(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """How a request uses the cache. With no `sample`, it is "auto" in a run, and otherwise 0."""

    mode: Mode = "use"
    ttl_s: Life | None = None
    max_age_s: Annotated[float, Meta(ge=0)] | None = None
    sample: Annotated[int, Meta(ge=0, le=2**31)] | Literal["auto"] | None = None


class Request(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """What a publisher sends."""

    id: Id
    body: Json
    api: Name = "openai.chat"
    provider: Name | None = None
    namespace: Name = "default"
    run: RunRef | None = None
    cache: CachePolicy = CachePolicy()
    headers: dict[str, str] = field(default_factory=dict)
    deadline: Annotated[datetime, Meta(tz=True)] | None = None
    publish_tool_calls: bool = False
    version: Literal[1] = 1
    fallbacks: Fallbacks | None = None  # None takes any, except in a job
    metadata: Any = None
    keep_result_s: Life | None = None
    within_s: Within | None = None


class Cancel(Struct, tag="cancel", forbid_unknown_fields=True, omit_defaults=True):
    """Takes back a request or a whole run, as far as it has not begun."""

    id: Id | None = None
    run: RunPart | None = None
    namespace: Name = "default"
    version: Literal[1] = 1

    def __post_init__(self) -> None:
        if (self.id is None) == (self.run is None):
            raise ValueError("give one of `id` and `run`")


class Fetch(Struct, tag="fetch", forbid_unknown_fields=True, omit_defaults=True):
    """Asks for a result that was kept."""

    id: Id
    namespace: Name = "default"
    version: Literal[1] = 1


class ListBatches(Struct, tag="batches", forbid_unknown_fields=True, omit_defaults=True):
    """Asks for the provider batches that hold a job's requests, and its namespace's `within_s`."""

    id: Name  # the job's
    namespace: Name = "default"
    version: Literal[1] = 1


Control = Cancel | Fetch | ListBatches


class JobTerms(Struct, frozen=True, omit_defaults=True):
    """What the requests of one batch, `map` or `resay run` carry in the header `resay-job`."""

    run: RunPart  # a cancel of this run withdraws them. It is new each time that the job starts
    id: Name | None = None  # under which its spending is counted, over all its starts
    max_cost: Annotated[float, Meta(ge=0)] | None = None
    spent: Annotated[float, Meta(ge=0)] = 0  # at least, before this start
    version: Literal[1] = 1


class _Envelope(Struct):
    """What the error result of a message that is no valid request still needs of it."""

    namespace: Name = "default"
    metadata: msgspec.Raw = msgspec.Raw(b"null")
    keep_result_s: Life | None = None


class ToolCall(Struct):
    """One call of a result. `arguments` is the model's own text where that is not JSON."""

    name: str
    arguments: Any
    index: int


class CacheInfo(Struct):
    """What the cache did for a request."""

    outcome: Outcome
    key: str
    age_s: float | None = None
    reason: str | None = None
    sample: int | None = None  # the one that it asked for or was given
    ignored: list[str] = field(default_factory=list)  # the ignore rules that applied
    inputs: int | None = None  # how many it has, if each is cached by itself
    inputs_hit: int | None = None  # how many of those were in the cache


class FallbackInfo(Struct, frozen=True):
    """Who answered in place of the provider that was asked, and why."""

    provider: str
    model: str
    instead_of: str
    cause: str


class Usage(Struct, frozen=True):
    """What an answer cost when it was made. An unknown price is null."""

    input_tokens: Annotated[int, Meta(ge=0)] = 0
    output_tokens: Annotated[int, Meta(ge=0)] = 0
    cost_usd: Annotated[float, Meta(ge=0)] | None = None
    tier: Tier = "standard"
    saved_by_waiting_usd: float = 0  # against the standard tier
    saved_by_prompt_cache_usd: float = 0  # it is negative for a call that wrote a prefix


class Error(Struct, frozen=True):
    """Why a request has no answer. `http_status` is the provider's, where it gave one."""

    code: str
    message: str
    retryable: bool
    http_status: int | None = None
    retry_after_s: float | None = None
    retry_at: datetime | None = None  # when a budget begins again

    @classmethod
    def of(
        cls,
        code: str,
        message: str,
        http_status: int | None = None,
        retry_after_s: float | None = None,
    ) -> "Error":
        return cls(str(code), message, Code.of(code).retryable, http_status, retry_after_s)


class Result(Struct):
    """The answer to a request, or the reason why it has none."""

    id: str
    status: Literal["ok", "error"]
    body: Json | None = None
    tool_calls: dict[str, ToolCall] = field(default_factory=dict)
    cache: CacheInfo | None = None
    usage: Usage | None = None
    warnings: list[str] = field(default_factory=list)
    error: Error | None = None
    api: str | None = None
    namespace: str | None = None
    version: int = 1
    provider_request_id: str | None = None
    provider: str | None = None
    fallback: FallbackInfo | None = None
    metadata: Any = None

    @property
    def text(self) -> str:
        """What the model said, without its reasoning and its calls. An error has none."""
        return "" if self.error else text_of(self.api or "openai.chat", self.body or {})


class Chunk(Struct, kw_only=True):
    """Some events of a streamed answer. A new `answer` means that the stream began again."""

    id: str
    status: Literal["chunk"] = "chunk"
    answer: str
    seq: int
    events: list[Json]
    last: bool = False
    cache: CacheInfo | None = None
    version: int = 1
    provider_request_id: str | None = None
    fallback: FallbackInfo | None = None


class PublishedToolCall(Struct):
    """One tool call, as tool runners get it from the exchange."""

    tool_call_id: str
    name: str
    arguments: Any
    index: int
    namespace: str
    request_id: str
    run: RunRef | None = None
    version: int = 1
    metadata: Any = None


class RequestFailed(ResayError):
    """A request got an error result."""

    def __init__(self, result: Result) -> None:
        assert result.error is not None
        super().__init__(f"{result.error.code}: {result.error.message}")
        self.result = result
        self.error = result.error


class StreamBroken(ResayError):
    """A stream's events stop short of its answer. `result` has the whole answer."""

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result


class _Id(Struct):
    """Only the id of a message."""

    id: Annotated[str, Meta(max_length=MAX_ID_BYTES)]


class _Status(Struct):
    """Only the status of a reply."""

    status: str


_decode_request = msgspec.json.Decoder(Request, float_hook=jsontext.plain_number).decode
_decode_control: Callable[[bytes], Control] = msgspec.json.Decoder(Control).decode
_decode_status = msgspec.json.Decoder(_Status).decode
_decode_result = msgspec.json.Decoder(Result).decode
_decode_chunk = msgspec.json.Decoder(Chunk).decode


def check_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"The request is {size:,} bytes, over the limit of {limit:,} (max_request_bytes)"
        raise Refused(Code.TOO_LARGE, message)


def decode_request(raw: bytes) -> Request:
    """Read a request, with whole floats as integers, or raise Refused."""
    try:
        request = _decode_request(jsontext.without_bom(raw))
    except jsontext.UNREADABLE as error:
        raise invalid(jsontext.why_unreadable(error, raw)) from None
    if jsontext.too_deep(request.body):
        raise invalid(jsontext.TOO_DEEP)
    if len(request.id.encode()) > MAX_ID_BYTES:
        raise invalid(f"`id` is longer than {MAX_ID_BYTES} bytes")
    if request.metadata is not None:
        _check_metadata(request.metadata)
    if request.cache.sample == "auto" and request.run is None:
        raise invalid('`cache.sample` is "auto", which needs a `run.id` to count the repeats in')
    if request.headers:
        request.headers = _checked_headers(request.headers)
    return request


def _check_metadata(metadata: Any) -> None:
    if jsontext.too_deep(metadata):
        raise invalid(f"in `metadata`, {jsontext.TOO_DEEP}")
    if (size := len(jsontext.encode(metadata))) > MAX_METADATA_BYTES:
        raise invalid(f"`metadata` has {size:,} bytes, over the limit of {MAX_METADATA_BYTES:,}")


def _checked_headers(headers: dict[str, str]) -> dict[str, str]:
    checked = {name.lower(): value for name, value in headers.items()}
    if len(checked) < len(headers):
        raise invalid("`headers` has one name twice")
    for name, value in checked.items():
        if name not in ANSWER_HEADERS and not HEADER_DIGEST.fullmatch(value):
            allowed = ", ".join(ANSWER_HEADERS)
            raise invalid(f"the header {name[:80]!r} is not allowed; only these are: {allowed}")
        if not _HEADER_VALUE.fullmatch(value):
            raise invalid(f"the header {name} must be at most 2048 printable ASCII characters")
    return checked


_LEADING_ID = re.compile(rb'\s*\{\s*"id"\s*:\s*"(?:[^"\\]|\\.){1,1530}"')


def salvage_id(raw: bytes) -> str | None:
    """The id of a message that is not a valid request, if one can be made out."""
    raw = jsontext.without_bom(raw)
    leading = _LEADING_ID.match(raw)
    try:
        found = msgspec.json.decode(leading[0] + b"}" if leading else raw, type=_Id).id
    except jsontext.UNREADABLE:
        return None
    return found if 0 < len(found.encode()) <= MAX_ID_BYTES else None


def salvage_envelope(raw: bytes) -> tuple[_Envelope, Any] | None:
    """Recover the namespace, retention and metadata of an invalid request.

    Metadata that is too large or too deep is dropped.
    """
    try:
        envelope = msgspec.json.decode(jsontext.without_bom(raw), type=_Envelope)
        fits = len(envelope.metadata) <= MAX_METADATA_BYTES
        metadata = jsontext.decode(envelope.metadata) if fits else None
    except jsontext.UNREADABLE:
        return None
    return envelope, None if jsontext.too_deep(metadata) else metadata


def salvage_body(raw: bytes) -> Json:
    """The body of an invalid request, as far as it has one."""
    with suppress(*jsontext.UNREADABLE):
        message = jsontext.as_object(jsontext.decode(jsontext.without_bom(raw)))
        return jsontext.as_object(message.get("body"))
    return {}


def decode_control(raw: bytes) -> Control:
    """Raises Refused."""
    try:
        return _decode_control(jsontext.without_bom(raw))
    except jsontext.UNREADABLE as error:
        raise invalid(jsontext.why_unreadable(error, raw)) from None


def decode_reply(raw: bytes) -> Result | Chunk:
    return _decode_chunk(raw) if _decode_status(raw).status == "chunk" else _decode_result(raw)


def json_schema() -> Json:
    """The JSON Schema of the messages, as committed in docs/reference/messages.schema.json."""
    shapes, definitions = msgspec.json.schema_components(
        (Request, Result, Chunk, PublishedToolCall, Cancel, Fetch, ListBatches)
    )
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "resay messages",
        "anyOf": list(shapes),
        "$defs": definitions,
    }


def is_gzipped(body: bytes) -> bool:
    """No JSON starts so. Going by the bytes also holds after a forward or a dead letter's retry."""
    return body.startswith(b"\x1f\x8b")


def inflated_size(body: bytes, limit: int) -> int:
    """It keeps nothing, so that room can be found first. Raises Refused."""
    size = 0
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(body)) as file:
            while size <= limit and (block := file.read(_BLOCK)):
                size += len(block)
    except (OSError, EOFError, zlib.error):
        raise invalid("it is gzip, and is cut or damaged") from None
    if size > limit:
        why = f"Unzipped, the request is over the limit of {limit:,} bytes (max_request_bytes)"
        raise Refused(Code.TOO_LARGE, why)
    return size


def inflate(body: bytes, limit: int) -> bytes:
    """Decompress without reserving memory. A body that cannot be inflated is given as it is."""
    with suppress(Refused):
        return inflate_to(body, inflated_size(body, limit)) if is_gzipped(body) else body
    return body


def inflate_to(body: bytes, size: int) -> bytes:
    with gzip.GzipFile(fileobj=io.BytesIO(body)) as file:
        return file.read(size)
