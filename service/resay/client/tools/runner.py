"""Takes one tool call to its one outcome."""

import asyncio
import contextvars
import functools
import inspect
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter

from resay.backends.store.base import Address, Store, Turn
from resay.client.tools.cache import ToolCache
from resay.client.tools.outcomes import CallRecord, ToolOutcome
from resay.client.tools.tool import Function, Tool, ToolError, as_content
from resay.core import jsontext
from resay.core.clock import Clock
from resay.core.errors import CacheDown, ResayError
from resay.core.jsontext import Json
from resay.core.telemetry.logs import Logger
from resay.protocol.redaction import replace_tokens

log = Logger(__name__)

_THREADS = 64
_INTERRUPTED = "the call was interrupted. It may or may not have had its effect"


class PendingCall(NamedTuple):
    """A tool call that has no outcome yet."""

    namespace: str
    id: str
    name: str
    arguments: Any


class ToolMetrics:
    """The metrics of a Toolbox.

    Only registered tools become labels, never a name that a model made up.
    """

    def __init__(self, registry: CollectorRegistry) -> None:
        counter = functools.partial(Counter, labelnames=["tool"], registry=registry)
        self.hits = counter("resay_tool_cache_hits", "Calls answered from a tool's cache")
        self.misses = counter("resay_tool_cache_misses", "Calls for which a cacheable tool ran")


metrics_in = functools.cache(ToolMetrics)  # a registry takes each metric's name once


class ToolRunner:
    """Runs each tool call once, across processes."""

    def __init__(
        self,
        tools: Mapping[str, Tool],
        store: Store,
        clock: Clock,
        metrics: ToolMetrics,
        provider_keys: list[bytes],
        lease_s: float,
        keep_s: float,
    ) -> None:
        self._store = store
        self._clock = clock
        self._tools = tools
        self._lease_s = lease_s
        self._keep_s = keep_s
        self._metrics = metrics
        self._provider_keys = provider_keys
        # Not the loop's own pool: slow tools there would hold up the look-up of Redis's address.
        self._threads = ThreadPoolExecutor(_THREADS, "resay-tool")

    async def check(self) -> None:
        await self._store.check()

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        await self._store.close()

    def record_of(self, namespace: str, tool_call_id: str) -> CallRecord:
        if not tool_call_id:
            raise ValueError("the tool_call_id is empty")
        address = Address("outcome", namespace, tool_call_id)
        return CallRecord(self._store, self._clock, address, self._lease_s, self._keep_s)

    def cache_of(self, namespace: str, tool: str) -> ToolCache:
        return ToolCache(self._store, self._clock, namespace, tool)

    async def run(self, call: PendingCall) -> ToolOutcome:
        record = self.record_of(call.namespace, call.id)
        found = await record.take()
        if isinstance(found, Turn):
            async with record.held():
                found = await record.record(await self._outcome(call, found))
        return _checked(call, found)

    async def wait(self, call: PendingCall) -> ToolOutcome:
        return _checked(call, await self.record_of(call.namespace, call.id).wait())

    async def _outcome(self, call: PendingCall, turn: Turn) -> ToolOutcome:
        tool = self._tools.get(call.name)
        try:
            if turn is Turn.AFTER_A_DEATH and not (tool and tool.idempotent):
                raise ToolError(_INTERRUPTED)
            if tool is None:
                known = ", ".join(sorted(self._tools)) or "none"
                raise ToolError(f"there is no tool named {call.name!r}. The tools are: {known}")
            keywords = tool.keywords(call.arguments, call.id)
            if tool.cache_s is None:
                return await self._execute(tool, call, keywords)
            return await self._through_cache(tool, tool.cache_s, call, keywords)
        except ToolError as error:
            content = self._content(f"Error: {error}")
            return ToolOutcome(call.name, call.arguments, content, is_error=True)

    async def _through_cache(
        self, tool: Tool, declared_s: float, call: PendingCall, keywords: Json
    ) -> ToolOutcome:
        cache = self.cache_of(call.namespace, tool.name)
        fingerprint = tool.fingerprint(call.arguments)
        lookup, content = await cache.look_up(fingerprint, declared_s), None
        (self._metrics.hits if lookup.hit else self._metrics.misses).labels(tool.name).inc()
        try:
            if hit := lookup.hit:
                return ToolOutcome(
                    call.name, call.arguments, hit.content, cached=True, seconds=hit.seconds
                )
            outcome = await self._execute(tool, call, keywords)
            content = outcome.content
            with suppress(CacheDown):
                await cache.put(fingerprint, content, outcome.seconds, lookup.life_s)
            return outcome
        finally:
            with suppress(CacheDown):
                await cache.count(lookup, content)

    async def _execute(self, tool: Tool, call: PendingCall, keywords: Json) -> ToolOutcome:
        begun = self._clock.monotonic()
        try:
            output = await self._call(tool.function, keywords)
        except Exception as error:  # the edge of the user's code
            cause = error.__cause__ if isinstance(error, _Stopped) else error
            log.warning("tool raised", tool=tool.name, exception=type(cause).__name__)
            raise ToolError(f"{tool.name} raised {type(cause).__name__}: {cause}") from None
        seconds = round(self._clock.monotonic() - begun, 6)
        return ToolOutcome(call.name, call.arguments, self._content(output), seconds=seconds)

    def _content(self, output: object) -> str:
        """The output as text to store, with the providers' keys masked in case it shows them."""
        return replace_tokens(as_content(output).encode(), self._provider_keys).decode()

    async def _call(self, function: Function, keywords: Json) -> object:
        if inspect.iscoroutinefunction(function):
            return await function(**keywords)
        work = functools.partial(contextvars.copy_context().run, _in_thread, function, keywords)
        output = await asyncio.get_running_loop().run_in_executor(self._threads, work)
        return await output if inspect.isawaitable(output) else output


class _Stopped(Exception):
    """Carries a StopIteration, which a future cannot: whoever awaited it would wait for ever."""


def _in_thread(function: Function, keywords: Json) -> object:
    try:
        return function(**keywords)
    except StopIteration as error:
        raise _Stopped from error


def _as_doubles(value: object) -> str:
    """JSON with every number as a double, since a JavaScript runner rounds large integers."""
    rounded = json.loads(
        jsontext.encode(value), parse_int=float, parse_float=lambda n: float(n) + 0
    )
    return json.dumps(rounded, sort_keys=True)


def _checked(call: PendingCall, outcome: ToolOutcome) -> ToolOutcome:
    if _as_doubles((call.name, call.arguments)) != _as_doubles((outcome.name, outcome.arguments)):
        raise ResayError(
            f"The id {call.id} already has the outcome of another call in the namespace "
            f"{call.namespace!r}. Give the Toolbox the namespace that the request had"
        )
    return outcome
