"""A LangGraph checkpointer on `resay.Sessions`. It needs the `langgraph` extra.

Format 1: a LangGraph thread is a session with these fields, each of them MessagePack.

    checkpoint/<namespace>/<id>/                   _Saved
    value/<namespace>/<channel>/<version>/         _Typed, shared by checkpoints
    write/<namespace>/<id>/<task>/<index>/         _Write
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar
from urllib.parse import quote, unquote

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_id,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from msgspec import Struct, msgpack

from resay.client.sessions import Sessions, Thread
from resay.core.errors import ClientClosed
from resay.core.loop_thread import LoopThread, Reopening, result_of

__all__ = ["Checkpointer"]

_T = TypeVar("_T")
_Typed: TypeAlias = tuple[str, bytes]  # as LangGraph's serializer gives it


class _Saved(Struct):
    """A checkpoint as it is stored."""

    checkpoint: _Typed  # without the channels' values
    metadata: _Typed
    parent: str | None


class _Write(Struct):
    """One pending write of a task, as it is stored."""

    task_path: str
    task_id: str
    index: int
    channel: str
    value: _Typed


class _Place(NamedTuple):
    """The thread, namespace and checkpoint that a config names."""

    thread: str
    namespace: str
    id: str | None

    @classmethod
    def of(cls, config: RunnableConfig) -> Self:
        given = config["configurable"]
        return cls(
            str(given["thread_id"]), given.get("checkpoint_ns", ""), get_checkpoint_id(config)
        )

    @classmethod
    def named(cls, thread: str, field: str) -> Self:
        _, namespace, id, _ = map(unquote, field.split("/"))
        return cls(thread, namespace, id)

    def config(self) -> RunnableConfig:
        names = ("thread_id", "checkpoint_ns", "checkpoint_id")
        return {"configurable": dict(zip(names, self, strict=True))}


def _field(*parts: object) -> str:
    return "".join(f"{quote(str(part), safe='')}/" for part in parts)


class Checkpointer(BaseCheckpointSaver[str]):
    """A LangGraph checkpointer that keeps its threads in resay's store.

    For `graph.compile(checkpointer=Checkpointer())`, sync or async. It connects when first used.

    The arguments are those of `resay.Sessions`, and `serde` is LangGraph's serializer.
    """

    def __init__(
        self,
        redis_url: str | None = None,
        *,
        prefix: str | None = None,
        namespace: str = "langgraph",
        ttl_s: float | None = None,
        serde: SerializerProtocol | None = None,
    ) -> None:
        super().__init__(serde=serde)
        sessions = partial(Sessions, redis_url, prefix=prefix, namespace=namespace, ttl_s=ttl_s)
        sessions()  # which checks the arguments now
        closed = partial(ClientClosed, "The checkpointer was closed")
        self._sessions = Reopening(partial(LoopThread, sessions, closed))

    def close(self) -> None:
        self._sessions.close().result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_error: object) -> None:
        await asyncio.wrap_future(self._sessions.close())

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return result_of(self._get(_Place.of(config)))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await asyncio.wrap_future(self._get(_Place.of(config)))

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        result_of(self._put(config, checkpoint, metadata, new_versions))
        return _Place.of(config)._replace(id=checkpoint["id"]).config()

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        await asyncio.wrap_future(self._put(config, checkpoint, metadata, new_versions))
        return _Place.of(config)._replace(id=checkpoint["id"]).config()

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        result_of(self._put_writes(_Place.of(config), writes, task_id, task_path))

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        await asyncio.wrap_future(self._put_writes(_Place.of(config), writes, task_id, task_path))

    def delete_thread(self, thread_id: str) -> None:
        result_of(self._on(str(thread_id), Thread.drop))

    async def adelete_thread(self, thread_id: str) -> None:
        await asyncio.wrap_future(self._on(str(thread_id), Thread.drop))

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        for place in result_of(self._find(config, filter, before, limit)):
            if found := result_of(self._get(place)):
                yield found

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        for place in await asyncio.wrap_future(self._find(config, filter, before, limit)):
            if found := await asyncio.wrap_future(self._get(place)):
                yield found

    def get_next_version(self, current: str | None, channel: None) -> str:
        """The random suffix keeps two forks of one thread from overwriting each other's values."""
        count = int(str(current or 0).partition(".")[0])
        return f"{count + 1:032}.{secrets.randbelow(10**16):016}"

    def _on(self, thread: str, work: Callable[[Thread], Awaitable[_T]]) -> Future[_T]:
        return self._sessions.thread().use(lambda sessions: work(sessions.raw(thread)))

    def _put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> Future[None]:
        (thread, namespace, parent), dump = _Place.of(config), self.serde.dumps_typed
        values = checkpoint["channel_values"]
        fields: dict[str, object] = {
            _field("value", namespace, channel, version): dump(values[channel])
            for channel, version in new_versions.items()
            if channel in values
        }
        bare = {**checkpoint, "channel_values": {}}
        saved = _Saved(dump(bare), dump(get_checkpoint_metadata(config, metadata)), parent)
        fields[_field("checkpoint", namespace, checkpoint["id"])] = saved
        packed = {name: msgpack.encode(value) for name, value in fields.items()}
        return self._on(thread, lambda its: its.write(packed))

    def _put_writes(
        self, place: _Place, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str
    ) -> Future[None]:
        """An ordinary write is never replaced. An error, an interrupt or a resume can be."""
        ordinary, special = dict[str, bytes](), dict[str, bytes]()
        for position, (channel, value) in enumerate(writes):
            index = WRITES_IDX_MAP.get(channel, position)
            write = _Write(task_path, task_id, index, channel, self.serde.dumps_typed(value))
            name = _field("write", place.namespace, place.id, task_id, index)
            (special if index < 0 else ordinary)[name] = msgpack.encode(write)

        async def put(thread: Thread) -> None:
            for fields in filter(None, (ordinary, special)):
                await thread.write(fields, replace=fields is special)

        return self._on(place.thread, put)

    def _get(self, place: _Place) -> Future[CheckpointTuple | None]:
        return self._on(place.thread, partial(_load, self.serde, place))

    def _find(
        self,
        config: RunnableConfig | None,
        filter: dict[str, Any] | None,
        before: RunnableConfig | None,
        limit: int | None,
    ) -> Future[Sequence[_Place]]:
        async def find(sessions: Sessions) -> Sequence[_Place]:
            places = await _places(sessions, config)
            if before and (end := get_checkpoint_id(before)):
                places = [each for each in places if str(each.id) < end]
            if filter:
                places = [p for p in places if await _fits(self.serde, sessions, p, filter)]
            return places[:limit]

        return self._sessions.thread().use(find)


async def _load(serde: SerializerProtocol, place: _Place, thread: Thread) -> CheckpointTuple | None:
    if not place.id:
        for latest in await thread.names(_field("checkpoint", place.namespace), 1):
            place = _Place.named(place.thread, latest)
    if (saved := await _saved(thread, place)) is None:
        return None
    checkpoint = serde.loads_typed(saved.checkpoint)
    channels = {
        _field("value", place.namespace, channel, version): channel
        for channel, version in checkpoint["channel_versions"].items()
    }
    found = await thread.read([*channels, *await thread.names(_field("write", *place[1:]))])
    checkpoint["channel_values"] = {
        channel: serde.loads_typed(msgpack.decode(found.pop(name), type=_Typed))
        for name, channel in channels.items()
        if name in found
    }
    writes = [msgpack.decode(each, type=_Write) for each in found.values()]
    writes.sort(key=lambda each: (each.task_path, each.task_id, each.index))  # as they were applied
    return CheckpointTuple(
        place.config(),
        checkpoint,
        serde.loads_typed(saved.metadata),
        place._replace(id=saved.parent).config() if saved.parent else None,
        [(each.task_id, each.channel, serde.loads_typed(each.value)) for each in writes],
    )


async def _saved(thread: Thread, place: _Place) -> _Saved | None:
    found = await thread.read([_field("checkpoint", *place[1:])]) if place.id else {}
    return next((msgpack.decode(each, type=_Saved) for each in found.values()), None)


async def _places(sessions: Sessions, config: RunnableConfig | None) -> list[_Place]:
    """The checkpoints that match a config, newest first."""
    given = (config or {}).get("configurable", {})
    threads = [str(given["thread_id"])] if "thread_id" in given else await sessions.threads()
    namespace = [] if given.get("checkpoint_ns") is None else [given["checkpoint_ns"]]
    places = [
        _Place.named(thread, field)
        for thread in threads
        for field in await sessions.raw(thread).names(_field("checkpoint", *namespace))
    ]
    wanted = [each for each in places if given.get("checkpoint_id") in (None, each.id)]
    return sorted(wanted, key=lambda each: str(each.id), reverse=True)


async def _fits(
    serde: SerializerProtocol, sessions: Sessions, place: _Place, filter: dict[str, Any]
) -> bool:
    saved = await _saved(sessions.raw(place.thread), place)
    metadata = serde.loads_typed(saved.metadata) if saved else {}
    return all(metadata.get(name) == value for name, value in filter.items())
