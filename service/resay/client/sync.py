"""The client for code that is not asynchronous. Each method is that of `Client`, and waits."""

import uuid
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from functools import partial
from typing import Self, TypeVar, Unpack, cast

from resay.client.client import (
    Attempts,
    Client,
    CommonOptions,
    Frame,
    MapJob,
    Options,
    RunClient,
    Stream,
    connect_with,
)
from resay.client.tables.options import TableOptions
from resay.core.errors import ClientClosed
from resay.core.jsontext import Json
from resay.core.loop_thread import LoopThread, result_of
from resay.core.settings import client_settings
from resay.protocol.messages import Result

_T = TypeVar("_T")

_CLOSED = "The client is closed, or was made in another process. Call resay.connect_sync() again"


class SyncClient:
    """The client for code that is not asynchronous.

    Made by `connect_sync`. Several threads may share it.
    """

    def __init__(self, thread: LoopThread[Client]) -> None:
        self._thread = thread
        weakref.finalize(self, thread.close).atexit = False
        try:
            self._client = result_of(thread.submit(thread.resource))
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._thread.close_and_wait(interrupted=isinstance(error, KeyboardInterrupt))

    def close(self) -> None:
        self._thread.close_and_wait()

    def request(self, body: Json, *, check: bool = True, **options: Unpack[Options]) -> Result:
        return self._wait(partial(self._client.request, body, check=check, **options))

    def stream(self, body: Json, **options: Unpack[Options]) -> "SyncStream":
        return SyncStream(self._client.stream(body, **options), self._wait)

    def map(
        self, bodies: Iterable[Json], *, concurrency: int = 64, **options: Unpack[CommonOptions]
    ) -> Iterator[Result]:
        """`bodies` is read on the caller's thread."""
        job, running = MapJob(self._client, concurrency, options), deque[Future[Result]]()
        try:
            for body in bodies:
                running.append(self._thread.submit(partial(job.send, body)))
                if len(running) >= job.window:
                    yield result_of(running.popleft())
            while running:
                yield result_of(running.popleft())
        finally:
            for future in running:
                future.cancel()
            with suppress(ClientClosed):
                self._thread.submit(job.close)

    def map_table(self, frame: Frame, *, model: str, **options: Unpack[TableOptions]) -> Frame:
        from resay.client.tables.frames import DRAW_EVERY_S, FrameJob

        with closing(FrameJob(frame, model, options, self._client._settings)) as job:
            running = self._thread.submit(partial(job.run, self._client.channel))
            try:
                while not wait([running], DRAW_EVERY_S).done:
                    job.draw()
            finally:
                running.cancel()  # on Ctrl-C
            running.result()
            return cast(Frame, job.result())

    def submit(self, body: Json, **options: Unpack[Options]) -> str:
        return self._wait(partial(self._client.submit, body, **options))

    def result(
        self,
        id: str,
        *,
        namespace: str = "default",
        timeout: float | None = None,
        check: bool = True,
    ) -> Result:
        fetch = partial(self._client.result, id, namespace=namespace, timeout=timeout, check=check)
        return self._wait(fetch)

    def cancel(
        self, id: str | None = None, *, run: str | None = None, namespace: str = "default"
    ) -> bool:
        return self._wait(partial(self._client.cancel, id, run=run, namespace=namespace))

    def run(
        self, id: str | None = None, *, turn: str = "turn-1", **options: Unpack[CommonOptions]
    ) -> "SyncRun":
        return SyncRun(self, id or uuid.uuid4().hex, turn, options)

    def _wait(self, work: Callable[[], Awaitable[_T]]) -> _T:
        return result_of(self._thread.submit(work))


class SyncStream:
    """The events of a streamed answer. Iterate over it once; then `result` is there."""

    def __init__(self, stream: Stream, wait: Callable[..., Json | None]) -> None:
        self._stream = stream
        self._wait = wait

    def __iter__(self) -> Iterator[Json]:
        events = aiter(self._stream)
        while (event := self._wait(lambda: anext(events, None))) is not None:
            yield event

    @property
    def result(self) -> Result:
        return self._stream.result

    def close(self) -> None:
        """Stop reading. The call goes on, and its answer is stored."""
        with suppress(ClientClosed):
            self._wait(self._stream.aclose)


class SyncRun(Attempts):
    """One run of an agent. Set `turn` when a new turn begins. The count of attempts goes on."""

    def __init__(self, client: SyncClient, id: str, turn: str, options: CommonOptions) -> None:
        super().__init__(id, turn, options)
        self._client = RunClient(client._client)
        self._wait = client._wait

    def request(self, body: Json, *, check: bool = True, **options: Unpack[Options]) -> Result:
        return self._wait(partial(self._client.request, body, check=check, **self._next(options)))

    def stream(self, body: Json, **options: Unpack[Options]) -> SyncStream:
        return SyncStream(self._client.stream(body, **self._next(options)), self._wait)

    def cancel(self) -> bool:
        return self._wait(partial(self._client.cancel, run=self.id, namespace=self._namespace))


def connect_sync(
    url: str | None = None,
    *,
    prefix: str | None = None,
    timeout: float = 600,
    connect_timeout: float = 30,
) -> SyncClient:
    """As `connect`. Use it in a `with` block, or call `close`, or leave that to the exit."""
    settings = client_settings(url, prefix)
    opening = partial(connect_with, settings, timeout, connect_timeout)
    holds_work = bool(settings.cache_file)
    return SyncClient(LoopThread(opening, lambda: ClientClosed(_CLOSED), holds_work=holds_work))
