"""All that resay knows of an API. Nothing outside this package asks which API it has."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from msgspec import Struct

from resay.core import jsontext
from resay.core.errors import Refused, invalid
from resay.core.jsontext import Json, as_object, as_text, objects
from resay.core.settings import Provider
from resay.core.settings.schema import Cloud
from resay.protocol.apis import sse
from resay.protocol.apis.canonical import keep_property_order
from resay.protocol.apis.conversations import references_in
from resay.protocol.apis.prefixes import Block, PromptCache
from resay.protocol.apis.splitting import Splitter
from resay.protocol.tool_ids import IdRewriter


class Bypass(NamedTuple):
    """Why a request should not be cached."""

    reason: str
    unless_ttl: bool = False  # a caller who sets ttl_s says how stale an answer may be


PROVIDER_TOOLS = Bypass("provider_tools", unless_ttl=True)
PROVIDER_STATE = Bypass("provider_state")
REMOTE_CONTENT = Bypass("remote_content", unless_ttl=True)


class Call(Struct, frozen=True):
    """A call that the caller is to run, and where its id sits in the answer."""

    holder: Json
    field: str
    choice: int
    position: int  # within its choice
    name: str
    arguments: Any
    well_formed: bool = True

    @property
    def provider_id(self) -> str:
        return as_text(self.holder.get(self.field))


class Charge(NamedTuple):
    """The part of an answer's cost that one model accounts for."""

    usage: Json
    model: str = ""  # if it is not the answer's own
    rate: float = 1  # a multiplier on the usual price of its tokens


class ToolOutput(NamedTuple):
    """What a tool gave for a call, as the model is to read it."""

    tool_call_id: str
    content: str
    is_error: bool = False


class StreamPart(NamedTuple):
    """The events to relay for one event of a provider's stream.

    `calls` are the tool calls in them that still need an id. Each one's holder is in `events`.
    """

    events: list[Json]
    calls: Sequence[Call] = ()


class Assembler(ABC):
    """Builds a whole answer from a stream."""

    ended = False  # whether it has had the stream's last event
    habit: str | None = None  # a quirk of the stream that `replay` is to repeat

    @abstractmethod
    def feed(self, event: Json) -> StreamPart: ...

    def flush(self) -> StreamPart:
        """Release what has been held back, at the end of the stream."""
        return StreamPart([])

    @abstractmethod
    def answer(self, *, saw_done: bool) -> Json | None:
        """The whole answer, or None if the stream ended early.

        `saw_done` says whether the provider sent `[DONE]`.
        """


Cut = Callable[[str], list[str]]


def whole(text: str) -> list[str]:
    return [text] if text else []


class Api(ABC):
    """One provider API. The defaults are OpenAI's ways, for an API without tools or streams."""

    name: ClassVar[str]
    alias: ClassVar[str] = ""  # what a message calls this form of the API, such as a cloud's
    cloud: ClassVar[Cloud | None] = None  # the cloud whose URLs this form uses
    operation: ClassVar[str] = "chat"  # its name in traces
    route: ClassVar[str]  # at the gateway
    path: ClassVar[str]  # after the provider's base URL
    default_provider: ClassVar[str] = "openai"
    maker: ClassVar[str] = "openai"  # as genai-prices names it
    not_in_key: ClassVar[Mapping[str, str]] = {}  # each path left out of the key, with the reason
    history_field: ClassVar[str]
    numbers_ids: ClassVar[bool] = True  # whether call ids are keyed by position
    echoed: ClassVar[tuple[str, ...]] = ()  # fields that an answer repeats from its request
    end_user_field: ClassVar[str | None] = None  # the echoed field that binds an answer to a user
    renews_ids: ClassVar[bool] = False  # whether `renew_ids` does anything
    longest_id: ClassVar[float] = math.inf  # the length limit of a tool call's id
    can_stream: ClassVar[bool] = False
    stream_type: ClassVar[str] = "text/event-stream"
    end_of_stream: ClassVar[bytes] = b""
    keep_alive: ClassVar[bytes] = b": keep-alive\n\n"
    auth_header: ClassVar[str] = "authorization"
    request_id_header: ClassVar[str] = "x-request-id"  # where the SDK reads the request's id
    generates: ClassVar[bool] = True  # whether an answer has output tokens
    free: ClassVar[bool] = False  # if so, a call costs nothing and has rate limits of its own
    model_field: ClassVar[str] = "model"  # the field in which an answer names its model
    usage_field: ClassVar[str] = "usage"
    usage_fields: ClassVar[tuple[str, str]] = ("prompt_tokens", "completion_tokens")
    flavors: ClassVar[tuple[str, ...]] = ()  # the names that genai-prices gives its extractors
    splitter: ClassVar[Splitter | None] = None
    batch_format: ClassVar[str | None] = None  # the batch API that takes these requests, if any
    tier_field: ClassVar[str] = "service_tier"
    flex_models: ClassVar[re.Pattern[str] | None] = None

    # URLs

    def fields_in(self, route: str, query: Mapping[str, str]) -> Json | None:
        """The fields of the body that a URL gives, or None if it is not this API's URL."""
        return {} if route == self.route else None

    def takes(self, fields: Collection[str]) -> bool:
        """Whether a body with these fields belongs to this API, given that its URL does."""
        return True

    def headers_in(self, fields: dict[str, Any]) -> dict[str, str]:
        """Remove the fields that a request message holds as headers, and return those headers."""
        return {}

    def fields_for(self, headers: Mapping[str, str]) -> Json:
        """The fields in which these headers are sent. This is the reverse of `headers_in`."""
        return {}

    def url(self, base_url: str, body: Json) -> str:
        return base_url + self.path

    def as_sent(self, body: Json, *, with_usage: bool) -> Json:
        """The body to send to `url`. With `with_usage`, a stream is asked to report its usage."""
        return body

    # Requests

    def canonical(self, body: Json) -> Json:
        """The body as it is keyed. For speed, this may rewrite the history in place."""
        return as_object(keep_property_order(body))

    def restore_ids(self, body: Json, ids: IdRewriter) -> None:  # noqa: B027
        """Pass each call and result to `ids`, and put results in the order of their calls."""

    def refusal(self, body: Json, *, cached: bool) -> Refused | None:
        return None

    def bypass(self, body: Json) -> Bypass | None:
        return None

    def longest_life_s(self, body: Json) -> float:
        return float("inf")

    def keyed_headers(self, given: dict[str, str], provider: Provider) -> dict[str, str]:
        return given

    def id_form(self, provider: Provider) -> re.Pattern[str] | None:
        """The call ids that a provider accepts, if it does not accept all."""
        return None

    def continues_held_history(self, body: Json) -> bool:
        """Whether the provider holds earlier turns that the request does not repeat."""
        return False

    def references(self, body: Json) -> list[str]:
        """The ids and signed data in a request that only one account can use, the latest last."""
        rest = {name: value for name, value in body.items() if name != self.history_field}
        return [*references_in(body.get(self.history_field)), *references_in(rest)]

    def output_limit(self, body: Json) -> int:
        """The most tokens that the answer may have, or 0 if the request does not say."""
        return 0

    def metered_part(self, body: Json) -> Json:
        """The part of a request that is likely to count towards the provider's rate limits."""
        return body

    def unmetered_tokens(self, answer: Json) -> int:
        """How many of an answer's input tokens did not count towards the rate limits."""
        return 0

    def samples(self, body: Json) -> bool:
        """Whether asking again should give another answer."""
        return self.generates and body.get("temperature") != 0

    def several_choices(self, body: Json) -> bool:
        return False

    # Cheaper ways

    def tier_of(self, body: Json) -> str:
        """The tier that a request chooses for itself. It is empty if it leaves that open."""
        tier = as_text(body.get(self.tier_field) or body.get("service_tier")).lower()
        return "fast" if body.get("speed") == "fast" else "" if tier == "auto" else tier

    def prompt_cache(self, model: str) -> PromptCache | None:
        return None

    def prompt_blocks(self, body: Json) -> Iterable[Block]:
        """The blocks of a prompt, in the order in which the provider reads them."""
        return ()

    def mark_prefix(self, body: Json, block: Block, *, for_an_hour: bool) -> None:  # noqa: B027
        """Ask the provider to cache the prompt up to and including this block."""

    def warming(self, body: Json) -> Json | None:
        """A request that fills the prompt cache with this body and gets a minimal answer."""
        return None

    # Answers

    @abstractmethod
    def uncacheable_reason(self, body: Json, answer: Json) -> str | None:
        """Why an answer must not be stored, if there is a reason."""

    def used_provider_tools(self, answer: Json) -> bool:
        """Whether an answer shows that the provider searched or ran a tool, even if unasked."""
        return False

    def charges(self, answer: Json) -> list[Charge]:
        usage = as_object(answer.get(self.usage_field))
        return [Charge(usage)] if usage else []

    def fees(self, answer: Json) -> dict[str, int]:
        """Counts of what is billed per use, such as searches, in the units of genai-prices."""
        return {}

    def price_context(self, answer: Json) -> Json:
        """The fields that select among a model's prices, as genai-prices names them."""
        usage = as_object(answer.get("usage"))
        said = {name: usage.get(name) or answer.get(name) for name in ("service_tier", "speed")}
        return {name: value for name, value in said.items() if as_text(value)}

    def renew_ids(self, body: Json, answer: Json, renewed: Callable[[str, int], str]) -> None:  # noqa: B027
        """Change the ids, other than those of calls, that a hit must not repeat."""

    def referable(self, answer: Json) -> set[str]:
        """The ids and signed data in an answer that may be among later `references`."""
        return set(references_in(answer))

    def is_personal(self, answer: Json) -> bool:
        """Whether an answer is of use only to the end user who asked for it."""
        return False

    def calls(self, answer: Json) -> list[Call]:
        return []

    def text(self, answer: Json) -> str:
        return ""

    def error_in(self, reply: Json) -> Json | None:
        """The error that a reply or a stream's event reports, whatever its HTTP status.

        It is empty for a failure that gives no detail.
        """
        if error := reply.get("error"):
            return as_object(error) or {"message": str(error)}
        if reply.get("type") == "error" or reply.get("object") == "error":
            return reply
        return None

    def error_body(self, status: int, code: str, message: str) -> Json:
        kind = "invalid_request_error" if status < 500 else "server_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def model_info(self, model: str, owner: str) -> Json:
        return {"id": model, "object": "model", "created": 0, "owned_by": owner}

    def model_list(self, owners: Mapping[str, str]) -> Json:
        return {"object": "list", "data": [self.model_info(*each) for each in owners.items()]}

    # Streams

    def streams(self, body: Json) -> bool:
        return self.can_stream and body.get("stream") is True

    def parser(self) -> sse.Parser:
        return sse.Parser()

    def write_events(self, events: Sequence[Json], *, first: bool) -> bytes:
        return b"".join(map(sse.write, events))

    def write_error(self, event: Json, *, first: bool) -> bytes:
        """The bytes of an error event, which ends a stream."""
        return sse.write(event)

    def assembler(self, body: Json, *, asked_for_usage: bool = False) -> Assembler | None:
        """An assembler for this request's stream, or None if the API has no streams.

        `asked_for_usage` says that the request was sent `with_usage`.
        """
        return None

    def is_preamble(self, event: Json) -> bool:
        """Whether an event holds nothing of the answer."""
        return False

    def replay(
        self, body: Json, answer: Json, cut: Cut = whole, habit: str | None = None
    ) -> list[Json]:
        """The events that assemble to an answer. `cut` divides each text into deltas."""
        return []

    def error_event(self, status: int, code: str, message: str) -> Json:
        return self.error_body(status, code, message)

    def passed_on(self, reply: Json) -> Json | None:
        """A provider's error with all its fields, in a form that the API's SDK raises."""
        if (error := self.error_in(reply)) is None:
            return None
        return reply if reply.get("error") else reply | {"error": error or {"message": "failed"}}

    # Tables

    def question(self, model: str, system: str, prompt: str, schema: Json | None) -> Json:
        """A body with one prompt. With a `schema`, it asks for an answer in JSON."""
        raise invalid(f"{self.name} cannot answer a prompt")

    def path_of_setting(self, name: str) -> str:
        """Where a field such as `temperature` goes in a body, with dots between the levels."""
        return name

    def vector(self, answer: Json) -> Any:
        """The first embedding of an answer."""
        return next((each.get("embedding") for each in objects(answer.get("data"))), None)

    # Tool loops

    def tool_definition(self, name: str, description: str, parameters: Json) -> Json:
        raise TypeError(f"{self.name} has no tools")

    def follow_up(self, answer: Json, outputs: Sequence[ToolOutput]) -> list[Json]:
        """What to add to the history: the answer, then the outputs of its calls."""
        raise TypeError(f"{self.name} has no tools")


class Dialect(NamedTuple):
    """A request shape that is no provider's own, and is sent as `api`."""

    api: Api
    request: Callable[[Json], Json]  # raises Refused
    answer: Callable[[Json], Json]
    text: Callable[[Json], str]  # gives the text of an answer in this dialect


def parsed_arguments(arguments: object) -> tuple[Any, bool]:
    """A function call's arguments, and whether they are the JSON object that they should be."""
    if type(arguments) is not str:
        return arguments, type(arguments) is dict
    try:
        value = jsontext.decode(arguments)
    except jsontext.UNREADABLE:
        return arguments, False
    could_be_deep = len(arguments) > 2 * jsontext.MAX_DEPTH
    if type(value) is not dict or (could_be_deep and jsontext.too_deep(value)):
        return arguments, False
    return value, True
