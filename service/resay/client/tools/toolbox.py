"""Python functions as a model's tools. See docs/how-to/tools.md."""

import asyncio
import functools
import os
from collections.abc import Awaitable, Callable
from typing import Any, Self, TypedDict, TypeVar, Unpack, overload

import msgspec
from prometheus_client import REGISTRY, CollectorRegistry

from resay.backends import make_state_store
from resay.client.shared_resource import SharedResource
from resay.client.tools.outcomes import ToolOutcome
from resay.client.tools.runner import PendingCall, ToolRunner, metrics_in
from resay.client.tools.tool import Function, Tool, check_cache_s, describe
from resay.core import jsontext
from resay.core.clock import SYSTEM_CLOCK
from resay.core.errors import InputError, ResultTimeout
from resay.core.jsontext import Json
from resay.core.settings import REDIS_SCHEMES, check_url, load_settings
from resay.protocol import apis
from resay.protocol.apis.base import Api, ToolOutput
from resay.protocol.messages import PublishedToolCall, RequestFailed, Result
from resay.protocol.redaction import provider_secrets, tokens_of

_LONGEST_KEEP_S = 30 * 86400  # after that, a path id may be given to another call
_NOT_OPEN = "the Toolbox is not open; use it inside `async with tools:`"

_F = TypeVar("_F", bound=Function)
_decode_call = msgspec.json.Decoder(PublishedToolCall).decode


class ToolOptions(TypedDict, total=False):
    """The options of `Toolbox.tool`."""

    name: str
    description: str
    cache_s: float
    version: str
    idempotent: bool


class Toolbox:
    """Runs each tool call once, whoever asks and however often. Open it with `async with`.

    `redis_url`, `prefix` and `lease_s` default to the settings. `namespace` is for `outcome` and
    `invalidate`: a result names its own. `keep_s` is how long an outcome stays under its id.
    """

    def __init__(
        self,
        redis_url: str | None = None,
        *,
        prefix: str | None = None,
        namespace: str = "default",
        keep_s: float = 7 * 86400,
        lease_s: float | None = None,
        registry: CollectorRegistry = REGISTRY,
    ) -> None:
        if redis_url is not None:
            check_url("The URL of Redis", redis_url, REDIS_SCHEMES)
        if not 0 < keep_s <= _LONGEST_KEEP_S:
            raise ValueError(f"keep_s is {keep_s}; use seconds above 0, up to {_LONGEST_KEEP_S}")
        if lease_s is not None and not 0.5 <= lease_s <= 600:
            raise ValueError(f"lease_s is {lease_s}; use 0.5 to 600")
        self.namespace = namespace
        self._given = {"redis_url": redis_url, "prefix": prefix, "lease_s": lease_s}
        self._keep_s = keep_s
        self._metrics = metrics_in(registry)
        self._tools: dict[str, Tool] = {}
        self._shared = SharedResource(self._make_runner, _NOT_OPEN)

    async def __aenter__(self) -> Self:
        await self._shared.enter()
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self._shared.leave()

    @overload
    def tool(self, function: _F, /, **options: Unpack[ToolOptions]) -> _F: ...
    @overload
    def tool(self, /, **options: Unpack[ToolOptions]) -> Callable[[_F], _F]: ...
    def tool(self, function: Function | None = None, /, **options: Unpack[ToolOptions]) -> Any:
        """Register a function, sync or async, as `@tools.tool` or `@tools.tool(cache_s=60)`.

        Its type hints are the schema and its docstring the description. `cache_s` reuses an output
        for the same arguments and `version`, which defaults to the function's code. `idempotent`
        lets an interrupted call run again.
        """
        if function is None:
            return functools.partial(self.tool, **options)
        tool = describe(function, **options)
        if tool.name in self._tools:
            raise ValueError(f"there is already a tool named {tool.name}; give another as name=")
        self._tools[tool.name] = tool
        if tool.cache_s is not None:  # so that its series are there from the start, at 0
            self._metrics.hits.labels(tool.name)
            self._metrics.misses.labels(tool.name)
        return function

    def definitions(self, api: str = "openai.chat") -> list[Json]:
        """The `tools` of a request."""
        define = _provider_api(api).tool_definition
        return [define(each.name, each.description, each.schema()) for each in self._tools.values()]

    async def run(self, result: Result, *, namespace: str | None = None) -> list[Json]:
        """Run a result's calls, all at once. Gives what the next request adds to its history."""
        return await self._follow_up(result, namespace, self._runner.run)

    async def wait(
        self, result: Result, *, namespace: str | None = None, timeout: float = 600
    ) -> list[Json]:
        """As `run`, for calls that other processes run."""
        try:
            async with asyncio.timeout(timeout):
                return await self._follow_up(result, namespace, self._runner.wait)
        except TimeoutError:
            why = f"Not every tool call of {result.id} had an outcome within {timeout} s"
            raise ResultTimeout(f"{why}. Is a runner consuming them?") from None

    async def run_call(self, message: bytes | PublishedToolCall) -> ToolOutcome:
        """Run one call from the exchange, in the namespace that it names."""
        call = message if isinstance(message, PublishedToolCall) else _read_call(message)
        return await self._runner.run(
            PendingCall(call.namespace, call.tool_call_id, call.name, call.arguments)
        )

    async def outcome(
        self, tool_call_id: str, *, namespace: str | None = None
    ) -> ToolOutcome | None:
        """What is recorded under an id, if anything is."""
        return await self._runner.record_of(namespace or self.namespace, tool_call_id).read()

    async def invalidate(
        self, name: str, arguments: Json | None = None, *, namespace: str | None = None
    ) -> int:
        """Forget a tool's cached outputs, or the one for some arguments. Gives how many went."""
        tool, cache = self._tool(name), self._runner.cache_of(namespace or self.namespace, name)
        if arguments is None:
            return await cache.forget_all()
        if not isinstance(arguments, dict):
            raise TypeError(f"arguments is a {type(arguments).__name__}; give a dict")
        jsontext.require_json(arguments, "arguments")
        return await cache.forget(tool.fingerprint(arguments))

    async def set_cache_s(
        self, name: str, cache_s: float | None, *, namespace: str | None = None
    ) -> None:
        """Change a cached tool's lifetime, in every process that runs it. None changes it back."""
        check_cache_s(name, cache_s)
        if (declared_s := self._tool(name).cache_s) is None:
            raise ValueError(f"the tool {name} is not cached; register it with cache_s")
        cache = self._runner.cache_of(namespace or self.namespace, name)
        await cache.set_lifetime(cache_s or declared_s, declared_s)

    def _tool(self, name: str) -> Tool:
        if name not in self._tools:
            raise ValueError(f"there is no tool named {name!r}; use one of {list(self._tools)}")
        return self._tools[name]

    @property
    def _runner(self) -> ToolRunner:
        return self._shared.get()

    def _make_runner(self) -> ToolRunner:
        given = {name: value for name, value in self._given.items() if value is not None}
        on_server = {"cache_file": None} if "redis_url" in given else {}
        settings = msgspec.structs.replace(load_settings(), **given, **on_server)
        keys, store = tokens_of(provider_secrets(settings, os.environ)), make_state_store(settings)
        return ToolRunner(
            self._tools, store, SYSTEM_CLOCK, self._metrics, keys, settings.lease_s, self._keep_s
        )

    async def _follow_up(
        self,
        result: Result,
        namespace: str | None,
        get: Callable[[PendingCall], Awaitable[ToolOutcome]],
    ) -> list[Json]:
        if result.error:
            raise RequestFailed(result)
        api = _provider_api(result.api or "openai.chat")
        namespace, answer = namespace or result.namespace or self.namespace, result.body or {}
        calls = [
            PendingCall(namespace, call.provider_id, call.name, call.arguments)
            for call in api.calls(answer)
            if call.choice == 0  # the one that the history goes on from
        ]
        # One failure must not interrupt the others half way.
        outcomes = await asyncio.gather(*map(get, calls), return_exceptions=True)
        outputs = []
        for call, outcome in zip(calls, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                raise outcome
            outputs.append(ToolOutput(call.id, outcome.content, outcome.is_error))
        return api.follow_up(answer, outputs)


def _provider_api(name: str) -> Api:
    api, dialect = apis.find(name)
    if dialect:
        raise TypeError(f"a Toolbox builds no {name} requests; use {api.name}, or run_call")
    return api


def _read_call(raw: bytes) -> PublishedToolCall:
    try:
        call = _decode_call(raw)
    except jsontext.UNREADABLE as error:
        why = jsontext.why_unreadable(error, raw)
    else:
        if call.version == 1 and call.tool_call_id and not jsontext.too_deep(call.arguments):
            return call
        why = f"it needs version 1, a tool_call_id, and at most {jsontext.MAX_DEPTH} levels"
    raise InputError(f"The message is not a tool call: {why}")
