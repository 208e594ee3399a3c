"""The Python client."""

import asyncio
import uuid
from collections import deque
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from datetime import datetime
from typing import Any, TypedDict, Unpack

from resay import apis, jsontext
from resay.client.stream import Stream
from resay.jsontext import Json
from resay.messages import Mode, RequestFailed, Result, check_size, decode_request, invalid
from resay.relay.channel import BULK, INTERACTIVE, RequestChannel
from resay.relay.replies import Replies
from resay.settings import Settings, check_url, load_settings
from resay.tasks import cancel_all
from resay.telemetry import traces

_READ_AHEAD = 8  # times the concurrency: results that `map` holds while an earlier one is slow


class CommonOptions(TypedDict, total=False):
    """Members of a request message that many requests can share, and then how it is sent."""

    api: str
    provider: str
    namespace: str
    cache: Mode | Mapping[str, Any]
    headers: Mapping[str, str]
    deadline: datetime | str
    publish_tool_calls: bool
    priority: int
    timeout: float


class Options(CommonOptions, total=False):
    id: str
    run: Mapping[str, Any]


class Client:
    """Made by `connect`."""

    def __init__(self, line: RequestChannel, settings: Settings, timeout_s: float) -> None:
        self.line = line
        self._max_bytes = settings.max_request_bytes
        self._timeout_s = timeout_s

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
        if concurrency < 1 or "id" in options:
            raise ValueError("map needs a concurrency of at least 1, and makes its own ids")
        options.setdefault("priority", BULK)
        slots = asyncio.Semaphore(concurrency)

        async def send(body: Json) -> Result:
            async with slots:
                return await self.request(body, check=False, **options)

        running: deque[asyncio.Task[Result]] = deque()
        try:
            for body in bodies:
                running.append(asyncio.create_task(send(body)))
                if len(running) >= concurrency * _READ_AHEAD:
                    yield await running.popleft()
            while running:
                yield await running.popleft()
        finally:
            await cancel_all(running)

    def run(
        self, id: str | None = None, *, turn: str = "turn-1", **options: Unpack[CommonOptions]
    ) -> "Run":
        """An agent's run. `options` go with each of its requests."""
        return Run(self, id or uuid.uuid4().hex, turn, options)

    def _send(self, body: Json, options: Options) -> AbstractAsyncContextManager[Replies]:
        members: Json = {name: value for name, value in options.items() if value is not None}
        priority = members.pop("priority", INTERACTIVE)
        timeout_s = members.pop("timeout", self._timeout_s)
        if type(priority) is not int or not 0 <= priority <= 255:
            raise ValueError(f"priority is {priority!r}; use 0 to 255")
        request = _encode(body, members)
        check_size(len(request), self._max_bytes)
        return self.line.send(request, priority, timeout_s)


def _encode(body: Json, members: Json) -> bytes:
    members = {"id": uuid.uuid4().hex, **members}
    if isinstance(members.get("cache"), str):
        members["cache"] = {"mode": members["cache"]}
    if not isinstance(body, dict):
        raise TypeError(f"body is a {type(body).__name__}; give the API's request as a dict")
    try:
        decode_request(jsontext.encode({**members, "body": {}}))
        jsontext.require_json(body)
        return jsontext.encode({**members, "body": body})
    except RecursionError:
        raise invalid(jsontext.TOO_DEEP) from None
    except UnicodeError:
        raise invalid("a string holds half of a surrogate pair") from None


class Run:
    """One run of an agent. It counts its model calls, so that no two share an attempt.

    Set `turn` when a new turn begins. The count goes on.
    """

    def __init__(self, client: Client, id: str, turn: str, options: CommonOptions) -> None:
        self.id = id
        self.turn = turn
        self.attempt = 0  # of the latest request
        self._client = client
        self._options = options

    async def request(
        self, body: Json, *, check: bool = True, **options: Unpack[Options]
    ) -> Result:
        return await self._client.request(body, check=check, **self._next(options))

    def stream(self, body: Json, **options: Unpack[Options]) -> Stream:
        return self._client.stream(body, **self._next(options))

    def _next(self, options: Options) -> Options:
        self.attempt += 1
        place = {"id": self.id, "turn": self.turn, "attempt": self.attempt}
        return {**self._options, **options, "run": place}


@asynccontextmanager
async def connect(
    url: str | None = None,
    *,
    prefix: str | None = None,
    timeout: float = 600,
    connect_timeout: float = 30,
) -> AsyncIterator[Client]:
    """Connect to RabbitMQ. `url` and `prefix` default to the settings.

    `timeout` is how long a request waits for its result, and `connect_timeout` how long to wait
    for a broker that is not up yet.
    """
    settings = load_settings()
    if url is not None:
        check_url("The broker's URL", url, ("amqp", "amqps"))
    line = RequestChannel(url or settings.amqp_url, prefix or settings.prefix, traces.for_library())
    try:
        await line.wait_connected(connect_timeout)
        yield Client(line, settings, timeout)
    finally:
        await line.close()
