"""All that resay knows of an API. Nothing outside this package asks which API it has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from msgspec import Struct

from resay import jsontext
from resay.errors import Refused
from resay.jsontext import Json, as_object, as_text
from resay.settings import Provider
from resay.tool_ids import IdRewriter


class Bypass(NamedTuple):
    """Why a request should not be cached."""

    reason: str
    unless_ttl: bool = False  # a caller who sets ttl_s says how stale an answer may be


PROVIDER_TOOLS = Bypass("provider_tools", unless_ttl=True)
PROVIDER_STATE = Bypass("provider_state")


class Call(Struct, frozen=True):
    """A call that the caller is to run, and where its id sits in the answer."""

    holder: Json
    member: str
    choice: int
    position: int  # within its choice
    name: str
    arguments: Any
    well_formed: bool = True

    @property
    def provider_id(self) -> str:
        return as_text(self.holder.get(self.member))


class Tokens(NamedTuple):
    input: int  # with those read from and written to the provider's prompt cache
    output: int
    cache_read: int = 0
    cache_write: int = 0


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


class Assembler(Protocol):
    """Builds a whole answer from a stream."""

    def feed(self, event: Json) -> Step: ...

    def answer(self, *, saw_done: bool) -> Json | None:
        """The answer, or None if the stream ended early. `saw_done` is about `[DONE]`."""


Cut = Callable[[str], list[str]]


def whole(text: str) -> list[str]:
    return [text] if text else []


class Api(ABC):
    """One provider API. The defaults are OpenAI's ways, for an API without tools or streams."""

    name: ClassVar[str]
    operation: ClassVar[str] = "chat"  # its name in traces
    route: ClassVar[str]  # at the gateway
    path: ClassVar[str]  # after the provider's base URL
    default_provider: ClassVar[str] = "openai"
    not_in_key: ClassVar[Mapping[str, str]]  # each path left out of the key, with the reason
    history_member: ClassVar[str]
    numbers_ids: ClassVar[bool] = True  # whether call ids are keyed by position
    echoed: ClassVar[tuple[str, ...]] = ()  # members that an answer repeats from its request
    end_of_stream: ClassVar[bytes] = b""

    # Requests

    @abstractmethod
    def canonical(self, body: Json) -> Json:
        """The body as it is keyed. For speed, this may rewrite the history in place."""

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

    def auth_headers(self, api_key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {api_key}"}

    def output_limit(self, body: Json) -> int:
        """The most tokens that the answer may have, or 0 if the request does not say."""
        return 0

    def several_choices(self, body: Json) -> bool:
        return False

    # Answers

    @abstractmethod
    def uncacheable_reason(self, body: Json, answer: Json) -> str | None:
        """Why an answer must not be stored, if there is a reason."""

    @abstractmethod
    def tokens(self, answer: Json) -> Tokens | None: ...

    def calls(self, answer: Json) -> list[Call]:
        return []

    def text(self, answer: Json) -> str:
        return ""

    def error_in(self, reply: Json) -> Json | None:
        """The error that a reply or a stream's event reports, whatever its HTTP status."""
        if error := reply.get("error"):
            return as_object(error) or {"message": str(error)}
        if reply.get("type") == "error" or reply.get("object") == "error":
            return reply
        return None

    def error_body(self, status: int, code: str, message: str) -> Json:
        kind = "invalid_request_error" if status < 500 else "server_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def model_list(self, owners: Mapping[str, str]) -> Json:
        models = [
            {"id": model, "object": "model", "created": 0, "owned_by": owner}
            for model, owner in owners.items()
        ]
        return {"object": "list", "data": models}

    # Streams

    def streams(self, body: Json) -> bool:
        return False

    def ask_for_usage(self, body: Json) -> None:  # noqa: B027
        """Change a streamed request so that its stream says what it cost."""

    def assembler(self, body: Json) -> Assembler | None:
        return None

    def replay(self, body: Json, answer: Json, cut: Cut = whole) -> list[Json]:
        """The events that assemble to an answer. `cut` divides each text into deltas."""
        return []

    def error_event(self, status: int, code: str, message: str) -> Json:
        return self.error_body(status, code, message)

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


def judge_output(
    text: str, calls: Sequence[Call], offered: set[str] | None, *, cut: bool, structured: bool
) -> str | None:
    """The flaws that all APIs share. `offered` is None if the request does not list its tools."""
    if not all(call.well_formed for call in calls):
        return "bad_arguments"
    if offered is not None and any(call.name not in offered for call in calls):
        return "unknown_tool"
    if cut and (calls or structured):
        return "truncated"
    if calls:
        return None
    if not text.strip():
        return "empty"
    # Some servers report a cut answer as complete.
    if structured and text.lstrip().startswith("{") and not parsed_arguments(text)[1]:
        return "truncated"
    return None
