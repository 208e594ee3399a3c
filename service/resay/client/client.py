"""The Python client."""

import asyncio
import os
import threading
import uuid
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, closing
from datetime import datetime
from functools import cached_property
from typing import Any, TypedDict, TypeVar, Unpack, cast

import msgspec

from resay.client.tables.options import TableOptions
from resay.core import jsontext
from resay.core.errors import ClientClosed, Code, ResultTimeout, invalid
from resay.core.files import names_on_disk
from resay.core.jsontext import Json
from resay.core.settings import Settings, client_settings
from resay.core.tasks import Stopping, cancel_all, until_first
from resay.core.telemetry import traces
from resay.engine.channel import open_channel
from resay.engine.channel.base import BULK, INTERACTIVE, Channel, Submission, Withdrawable
from resay.engine.channel.replies import ChunkReader, Replies
from resay.engine.repeats import Repeats
from resay.protocol import apis
from resay.protocol.apis.base import Api
from resay.protocol.messages import (
    Fallbacks,
    Mode,
    RequestFailed,
    Result,
    check_size,
    decode_control,
    decode_request,
)

Frame = TypeVar("Frame")

_KEEP_RESULT_S = 86400
_FIRST_POLL_S = 0.02
_CONTROL_S = 10  # the least that a worker is given to answer a fetch
_READ_AHEAD = 8  # `map` reads this many times its concurrency ahead of a slow result
_MOST_DEFERRED = 50_000  # the most requests with a `within_s` that one `map` has out at once

_raw_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Stream:
    """The events of a streamed answer. Iterate over it once; then `result` is there."""

    def __init__(
        self, api: Api, body: Json, send: Callable[[], AbstractAsyncContextManager[Replies]]
    ) -> None:
        self._reader: ChunkReader | None = None
        self._events = self._run(api, body, send)

    def __aiter__(self) -> AsyncIterator[Json]:
        return self._events

    @property
    def result(self) -> Result:
        if self._reader is None or self._reader.result is None:
            raise RuntimeError("A stream has its result only when its events have all been read")
        return self._reader.result

    async def aclose(self) -> None:
        """Stop reading. The call goes on, and its answer is stored."""
        await self._events.aclose()

    async def _run(
        self, api: Api, body: Json, send: Callable[[], AbstractAsyncContextManager[Replies]]
    ) -> AsyncGenerator[Json]:
        async with send() as replies:
            self._reader = ChunkReader(api, body, replies)
            async for events in self._reader.batches():
                for event in events:
                    yield event


class CommonOptions(TypedDict, total=False):
    """The options that many requests can share: message fields, a priority and a timeout."""

    api: str
    provider: str
    namespace: str
    cache: Mode | Mapping[str, Any]
    headers: Mapping[str, str]
    deadline: datetime | str
    publish_tool_calls: bool
    fallbacks: Fallbacks
    metadata: Any
    keep_result_s: float
    within_s: float
    priority: int
    timeout: float


class Options(CommonOptions, total=False):
    """The options of a single request."""

    id: str
    run: Mapping[str, Any]


class Client:
    """Sends requests, and gives their results. Made by `connect`."""

    def __init__(self, channel: Channel, settings: Settings, timeout_s: float) -> None:
        self.channel = channel
        self._settings = settings
        self._timeout_s = timeout_s
        self._maps: set[MapJob] = set()  # the open maps that have sent something

    async def request(
        self, body: Json, *, check: bool = True, **options: Unpack[Options]
    ) -> Result:
        """Send a request and wait for its result.

        An error result is raised as RequestFailed, unless `check` is false. ResultTimeout means
        that none came in time, and Refused that the request was not sent.
        """
        async with self._send(body, options) as replies:
            result = await replies.result()
        if check and result.error:
            raise RequestFailed(result)
        return result

    def stream(self, body: Json, **options: Unpack[Options]) -> Stream:
        """Send a request with `"stream": true`. It goes out when its events are first read."""
        api, dialect = apis.find(options.get("api", "openai.chat"))
        body = {**body, "stream": True}
        if dialect or not api.streams(body):
            raise invalid(f"{options.get('api')} has no streams")
        return Stream(api, body, lambda: self._send(body, options))

    async def map(
        self, bodies: Iterable[Json], *, concurrency: int = 64, **options: Unpack[CommonOptions]
    ) -> AsyncIterator[Result]:
        """Send many requests at low priority, and give their results in order, errors too."""
        job = MapJob(self, concurrency, options)
        running: deque[asyncio.Task[Result]] = deque()
        try:
            for body in bodies:
                running.append(asyncio.create_task(job.send(body)))
                if len(running) >= job.window:
                    yield await running.popleft()
                elif len(running) % 256 == 0:  # a large window must not starve the connection
                    await asyncio.sleep(0)
            while running:
                yield await running.popleft()
        finally:
            await cancel_all(running)
            await job.close()

    async def map_table(
        self, frame: Frame, *, model: str, **options: Unpack[TableOptions]
    ) -> Frame:
        """Answer a prompt for each row of a pandas, Polars or Arrow table, in new columns."""
        from resay.client.tables.frames import FrameJob

        with closing(FrameJob(frame, model, options, self._settings)) as job:
            await until_first(job.run(self.channel), job.keep_drawing())
            return cast(Frame, job.result())

    async def submit(self, body: Json, **options: Unpack[Options]) -> str:
        """Send a request without waiting, and give its id. Its result is kept, by default a day."""
        request_id = options.get("id") or uuid.uuid4().hex
        keep_s = options.get("keep_result_s") or _KEEP_RESULT_S
        message = self._prepared(body, {**options, "id": request_id, "keep_result_s": keep_s})
        await self.channel.submit(message)
        return request_id

    async def result(
        self,
        id: str,
        *,
        namespace: str = "default",
        timeout: float | None = None,
        check: bool = True,
    ) -> Result:
        """A kept result. It waits for one that is not there yet, and `timeout=0` asks once."""
        fetch = _control({"type": "fetch", "id": id, "namespace": namespace})
        clock, pause_s = asyncio.get_running_loop().time, _FIRST_POLL_S
        give_up_at = clock() + (self._timeout_s if timeout is None else timeout)
        while True:
            result = await self.channel.control(fetch, max(give_up_at - clock(), _CONTROL_S))
            if not (result.error and result.error.code == Code.NO_RESULT):
                break
            if clock() >= give_up_at:
                raise ResultTimeout(result.error.message)
            await asyncio.sleep(min(pause_s := min(pause_s * 1.5, 2), give_up_at - clock()))
        if check and result.error:
            raise RequestFailed(result)
        return result

    async def cancel(
        self, id: str | None = None, *, run: str | None = None, namespace: str = "default"
    ) -> bool:
        """Cancel a request or a whole run. What has not begun gets the error `cancelled`.

        True means that no more of it will begin, and False that no worker is running. Workers
        then take the cancel before any request when they start.
        """
        cancel = _control({"type": "cancel", "id": id, "run": run, "namespace": namespace})
        if not await self.channel.has_control():
            await self.channel.post_control(cancel, self._timeout_s)
            return False
        if (result := await self.channel.control(cancel, self._timeout_s)).error:
            raise RequestFailed(result)
        return True

    def run(
        self, id: str | None = None, *, turn: str = "turn-1", **options: Unpack[CommonOptions]
    ) -> "Run":
        """An agent's run. `options` go with each of its requests."""
        return Run(RunClient(self), id or uuid.uuid4().hex, turn, options)

    def _send(self, body: Json, options: Options) -> AbstractAsyncContextManager[Replies]:
        return self.channel.send(self._prepared(body, options))

    def _prepared(self, body: Json, options: Options) -> Submission:
        fields: Json = {name: value for name, value in options.items() if value is not None}
        priority = fields.pop("priority", INTERACTIVE)
        timeout_s = fields.pop("timeout", None)
        if type(priority) is not int or not 0 <= priority <= 255:
            raise ValueError(f"priority is {priority!r}; use 0 to 255")
        request = _encode(body, fields)
        check_size(len(request), self._settings.max_request_bytes)
        if timeout_s is None:
            timeout_s = self._timeout_s + self._within_s(options)
        return Submission(request, priority, timeout_s)

    def _within_s(self, options: Options) -> float:
        if (given := options.get("within_s")) is not None:
            return given
        return self._settings.namespace(options.get("namespace") or "default").within_s


class RunClient(Client):
    """The client of one `Run`. It gives each repeat of a request the next sample."""

    def __init__(self, client: Client) -> None:
        super().__init__(client.channel, client._settings, client._timeout_s)
        self._samples = Repeats(self._settings)

    @asynccontextmanager
    async def _send(self, body: Json, options: Options) -> AsyncIterator[Replies]:
        submission = self._prepared(body, options)
        key, replies = self._samples.key_of(submission.message), None
        sample = self._samples.take(key) if key else None
        try:
            async with self.channel.send(submission._replace(sample=sample)) as replies:
                yield replies
        finally:
            if key and sample is not None and not (replies and replies.gave_answer):
                self._samples.free(key, sample)  # so that a retry joins a call that goes on


class MapJob:
    """Sends the bodies of one `map`. Use it only on its client's event loop."""

    def __init__(self, client: Client, concurrency: int, options: CommonOptions) -> None:
        if concurrency < 1 or "id" in options:
            raise ValueError("map needs a concurrency of at least 1, and makes its own ids")
        self._client = client
        self._options = cast(Options, {"priority": BULK, "fallbacks": "same_model", **options})
        self.window = concurrency * _READ_AHEAD  # how many may have been read and not given yet
        if client._within_s(self._options):
            self.window = concurrency = max(self.window, _MOST_DEFERRED)
        self._slots = asyncio.Semaphore(concurrency)
        self._opened = ExitStack()
        self._sent, self._unanswered = Withdrawable(client.channel), 0
        self._closing = False

    @cached_property
    def _repeats(self) -> Repeats:
        return Repeats(self._client._settings, self._opened.enter_context(names_on_disk()))

    async def send(self, body: Json) -> Result:
        # The semaphore admits tasks in turn, so repeats are numbered in the order of the input.
        async with self._slots:
            if self._closing:
                raise ClientClosed("The map has ended")
            self._client._maps.add(self)
            submission = self._numbered(self._client._prepared(body, self._options))
            job = self._sent.terms_in(self._options.get("namespace") or "default")
            self._unanswered += 1
            async with self._client.channel.send(submission._replace(job=job)) as replies:
                result = await replies.result()
            self._unanswered -= 1
            return result

    async def close(self) -> None:
        self._closing = True
        self._opened.close()
        if self._unanswered:
            await self._sent.withdraw()
        self._client._maps.discard(self)

    def _numbered(self, submission: Submission) -> Submission:
        """Give a request its sample, if it needs one. Its body is copied, not encoded again."""
        if (sample := self._repeats.number(submission.message)) is None:
            return submission
        cache = {**_cache_policy(self._options.get("cache")), "sample": sample}
        message = jsontext.encode({**_raw_fields(submission.message), "cache": cache})
        check_size(len(message), self._client._settings.max_request_bytes)
        return submission._replace(message=message)


def _cache_policy(given: Mode | Mapping[str, Any] | None) -> Mapping[str, Any]:
    return {"mode": given} if isinstance(given, str) else given or {}


def _control(fields: Json) -> bytes:
    """Encode a control message. Raises Refused if it is not valid."""
    return jsontext.encode(decode_control(jsontext.encode(fields)))


def _encode(body: Json, fields: Json) -> bytes:
    fields = {"id": uuid.uuid4().hex, **fields}
    if "cache" in fields:
        fields["cache"] = _cache_policy(fields["cache"])
    if not isinstance(body, dict):
        raise TypeError(f"body is a {type(body).__name__}; give the API's request as a dict")
    try:
        jsontext.require_json(fields.get("metadata"), "metadata")
        decode_request(jsontext.encode({**fields, "body": {}}))
        jsontext.require_json(body)
        return jsontext.encode({**fields, "body": body})
    except RecursionError:
        raise invalid(jsontext.TOO_DEEP) from None
    except UnicodeError:
        raise invalid("a string holds half of a surrogate pair") from None


class Attempts:
    """Counts a run's model calls, so that no two share an attempt."""

    def __init__(self, id: str, turn: str, options: CommonOptions) -> None:
        self.id = id
        self.turn = turn
        self.attempt = 0  # of the latest request
        self._options = options
        self._namespace = options.get("namespace") or "default"
        self._counting = threading.Lock()

    def _next(self, options: Options) -> Options:
        with self._counting:
            self.attempt += 1
            place = {"id": self.id, "turn": self.turn, "attempt": self.attempt}
        return {**self._options, **options, "run": place}


class Run(Attempts):
    """One run of an agent. Set `turn` when a new turn begins. The count of attempts goes on."""

    def __init__(self, client: Client, id: str, turn: str, options: CommonOptions) -> None:
        super().__init__(id, turn, options)
        self._client = client

    async def request(
        self, body: Json, *, check: bool = True, **options: Unpack[Options]
    ) -> Result:
        return await self._client.request(body, check=check, **self._next(options))

    def stream(self, body: Json, **options: Unpack[Options]) -> Stream:
        return self._client.stream(body, **self._next(options))

    async def cancel(self) -> bool:
        """As `Client.cancel`, for all of this run."""
        return await self._client.cancel(run=self.id, namespace=self._namespace)


@asynccontextmanager
async def connect(
    url: str | None = None,
    *,
    prefix: str | None = None,
    timeout: float = 600,
    connect_timeout: float = 30,
) -> AsyncIterator[Client]:
    """Connect to RabbitMQ, or open the `cache_file`. `url` and `prefix` default to the settings.

    `timeout` is how long a request waits for its result, beyond its `within_s`, and
    `connect_timeout` how long to wait for a broker that is not up yet.
    """
    async with connect_with(client_settings(url, prefix), timeout, connect_timeout) as client:
        yield client


@asynccontextmanager
async def connect_with(
    settings: Settings, timeout_s: float, connect_timeout_s: float, stopping: Stopping | None = None
) -> AsyncIterator[Client]:
    async with open_channel(
        settings, traces.for_library(), os.environ, stopping=stopping
    ) as channel:
        await channel.wait_connected(connect_timeout_s)
        client = Client(channel, settings, timeout_s)
        try:
            yield client
        finally:
            for job in list(client._maps):  # Python would close an abandoned `map` too late
                await job.close()
