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
    """One model's part in what an answer cost."""

    usage: Json
    model: str = ""  # if it is not the answer's own
    rate: float = 1  # of the usual price of its tokens


class ToolOutput(NamedTuple):
    """What a tool gave for a call, as the model is to read it."""

    tool_call_id: str
    content: str
    is_error: bool = False


class Step(NamedTuple):
    """What one event of a provider's stream becomes: events to relay, with ids still to be made.

    Each of `calls` has its holder inside `events`.
    """

    events: list[Json]
    calls: Sequence[Call] = ()


class Assembler(ABC):
    """Builds a whole answer from a stream."""

    ended = False  # whether it has had the stream's last event
    habit: str | None = None  # a way of this provider's that the answer does not show, for `replay`

    @abstractmethod
    def feed(self, event: Json) -> Step: ...

    def flush(self) -> Step:
        """What it has held back, at the end of the stream."""
        return Step([])

    @abstractmethod
    def answer(self, *, saw_done: bool) -> Json | None:
        """The answer, or None if the stream ended early. `saw_done` is about `[DONE]`."""


Cut = Callable[[str], list[str]]


def whole(text: str) -> list[str]:
    return [text] if text else []


class Api(ABC):
    """One provider API. The defaults are OpenAI's ways, for an API without tools or streams."""

    name: ClassVar[str]
    alias: ClassVar[str] = ""  # of another form of that API, such as a cloud's, in a message
    cloud: ClassVar[Cloud | None] = None  # whose paths it has
    operation: ClassVar[str] = "chat"  # its name in traces
    route: ClassVar[str]  # at the gateway
    path: ClassVar[str]  # after the provider's base URL
    default_provider: ClassVar[str] = "openai"
    maker: ClassVar[str] = "openai"  # as genai-prices names it
    not_in_key: ClassVar[Mapping[str, str]] = {}  # each path left out of the key, with the reason
    history_field: ClassVar[str]
    numbers_ids: ClassVar[bool] = True  # whether call ids are keyed by position
    echoed: ClassVar[tuple[str, ...]] = ()  # fields that an answer repeats from its request
    end_user_field: ClassVar[str | None] = None  # one of those, to which an answer may be bound
    renews_ids: ClassVar[bool] = False  # whether `renew_ids` does anything
    longest_id: ClassVar[float] = math.inf  # of a call
    can_stream: ClassVar[bool] = False
    stream_type: ClassVar[str] = "text/event-stream"
    end_of_stream: ClassVar[bytes] = b""
    keep_alive: ClassVar[bytes] = b": keep-alive\n\n"
    auth_header: ClassVar[str] = "authorization"
    request_id_header: ClassVar[str] = "x-request-id"  # where its SDK looks
    generates: ClassVar[bool] = True  # whether an answer has output tokens
    free: ClassVar[bool] = False  # if so, a call costs nothing and has rate limits of its own
    model_field: ClassVar[str] = "model"  # of an answer, as is the next
    usage_field: ClassVar[str] = "usage"
    usage_fields: ClassVar[tuple[str, str]] = ("prompt_tokens", "completion_tokens")
    flavors: ClassVar[tuple[str, ...]] = ()  # the names that genai-prices gives its extractors
    splitter: ClassVar[Splitter | None] = None
    batch_format: ClassVar[str | None] = None  # whose batch API takes it, if any does
    tier_field: ClassVar[str] = "service_tier"
    flex_models: ClassVar[re.Pattern[str] | None] = None

    # URLs

    def fields_in(self, route: str, query: Mapping[str, str]) -> Json | None:
        """The fields of the body that a URL gives, or None if it is not this API's URL."""
        return {} if route == self.route else None

    def takes(self, fields: Collection[str]) -> bool:
        """Whether a body with these fields, at its URL, is in this API."""
        return True

    def headers_in(self, fields: dict[str, Any]) -> dict[str, str]:
        """Take those fields out of a caller's body that are headers in a message."""
        return {}

    def fields_for(self, headers: Mapping[str, str]) -> Json:
        """The reverse of `headers_in`."""
        return {}

    def url(self, base_url: str, body: Json) -> str:
        return base_url + self.path

    def as_sent(self, body: Json, *, with_usage: bool) -> Json:
        """What goes to `url`. `with_usage` asks for a stream that says what it cost."""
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
        """What it names that one account holds or has signed, with the latest last."""
        rest = {name: value for name, value in body.items() if name != self.history_field}
        return [*references_in(body.get(self.history_field)), *references_in(rest)]

    def output_limit(self, body: Json) -> int:
        """The most tokens that the answer may have, or 0 if the request does not say."""
        return 0

    def metered_part(self, body: Json) -> Json:
        """What of a request is likely to count towards the provider's rate limits."""
        return body

    def unmetered_tokens(self, answer: Json) -> int:
        """The input tokens of an answer that did not count towards them."""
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
        """In the order in which the provider reads them."""
        return ()

    def mark_prefix(self, body: Json, block: Block, *, for_an_hour: bool) -> None:  # noqa: B027
        """Ask for all up to this block to be cached."""

    def warming(self, body: Json) -> Json | None:
        """A request that writes a body's prefix and makes next to no answer, if there is one."""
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
        """What is billed by the use and is not in its usage, in the units of genai-prices."""
        return {}

    def price_context(self, answer: Json) -> Json:
        """What selects among a model's prices, in the words of genai-prices."""
        usage = as_object(answer.get("usage"))
        said = {name: usage.get(name) or answer.get(name) for name in ("service_tier", "speed")}
        return {name: value for name, value in said.items() if as_text(value)}

    def renew_ids(self, body: Json, answer: Json, renewed: Callable[[str, int], str]) -> None:  # noqa: B027
        """Change the ids, other than those of calls, that a hit must not repeat."""

    def referable(self, answer: Json) -> set[str]:
        """What a later request may name among its `references`."""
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
        """It ends a stream."""
        return sse.write(event)

    def assembler(self, body: Json, *, asked_for_usage: bool = False) -> Assembler | None:
        """`asked_for_usage` says that the request is sent `with_usage`."""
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
        """The body that asks one thing, for an answer in JSON if it has a `schema`."""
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
    text: Callable[[Json], str]  # of such an answer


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
