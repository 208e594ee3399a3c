"""Session state: fields by namespace and thread. See docs/how-to/sessions.md.

Format 1 of a value: the bytes of `packing.pack`, around JSON.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

from msgspec.structs import replace

from resay.backends import make_session_store
from resay.backends.store import packing
from resay.backends.store.base import Address, Store
from resay.client.shared_resource import SharedResource
from resay.core import jsontext
from resay.core.errors import ResayError
from resay.core.jsontext import Json
from resay.core.settings import REDIS_SCHEMES, check_url, load_settings
from resay.core.settings.schema import MAX_TTL_S

_LONGEST_NAME = 1024
_NOT_OPEN = "Sessions is not open; use it inside `async with sessions:`"


class Thread:
    """One thread's values, as bytes. Its methods raise CacheDown."""

    def __init__(self, store: Store, address: Address, life_s: float) -> None:
        self.id = address.key
        self._threads = store.threads
        self._address = address
        self._life_s = life_s

    async def read(self, names: Sequence[str]) -> dict[str, bytes]:
        """The values of the named fields. Fields that the thread lacks are left out."""
        found = await self._threads.read(self._address, names, self._life_s)
        try:
            return {n: packing.payload_of(v) for n, v in zip(names, found, strict=True) if v}
        except ValueError as error:
            raise ResayError(f"A field of the thread {self.id!r} is unreadable: {error}") from None

    async def write(self, values: Mapping[str, bytes | None], *, replace: bool = True) -> None:
        packed = {name: value and packing.pack(value) for name, value in values.items()}
        await self._threads.write(self._address, packed, self._life_s, replace=replace)

    async def names(self, start: str = "", most: int = -1) -> list[str]:
        """The names that begin with `start`, in descending order, and at most `most` of them."""
        return await self._threads.names(self._address, start, self._life_s, most)

    async def drop(self) -> None:
        await self._threads.drop(self._address)


class Sessions:
    """JSON values by thread and field. Open it with `async with`. Its methods raise CacheDown.

    A thread stays until it is cleared, or else for `ttl_s` after it was last read or written.
    `redis_url` and `prefix` default to the settings.
    """

    def __init__(
        self,
        redis_url: str | None = None,
        *,
        prefix: str | None = None,
        namespace: str = "default",
        ttl_s: float | None = None,
    ) -> None:
        if redis_url is not None:
            check_url("The URL of Redis", redis_url, REDIS_SCHEMES)
        if ttl_s is not None and not 0 < ttl_s <= MAX_TTL_S:
            raise ValueError(f"ttl_s is {ttl_s}; use seconds above 0, up to {MAX_TTL_S}")
        self.namespace = _checked("namespace", namespace)
        self._ttl_s = ttl_s or math.inf
        self._store = SharedResource(partial(_make_store, redis_url, prefix), _NOT_OPEN)

    async def __aenter__(self) -> Self:
        await self._store.enter()
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self._store.leave()

    async def get(self, thread: str, field: str, default: Any = None) -> Any:
        found = await self.raw(thread).read([_checked("field", field)])
        return jsontext.decode(found[field]) if found else default

    async def get_all(self, thread: str) -> Json:
        its = self.raw(thread)
        found = await its.read(sorted(await its.names()))
        return {field: jsontext.decode(value) for field, value in found.items()}

    async def set(self, thread: str, field: str, value: Any) -> None:
        await self.update(thread, {field: value})

    async def update(self, thread: str, fields: Mapping[str, Any]) -> None:
        """Set several fields in one atomic step. Raises TypeError for what JSON cannot hold."""
        for field, value in fields.items():
            jsontext.require_json(value, _checked("field", field))
        await self.raw(thread).write({name: jsontext.encode(v) for name, v in fields.items()})

    async def delete(self, thread: str, *fields: str) -> None:
        await self.raw(thread).write({_checked("field", field): None for field in fields})

    async def clear(self, thread: str) -> None:
        """Remove all of a thread."""
        await self.raw(thread).drop()

    async def threads(self) -> list[str]:
        """The ids of this namespace's threads. This walks through the whole store."""
        wanted = ("session", self.namespace)
        batches = self._store.get().contents.scan(self.namespace)
        return sorted(
            {at.key async for each in batches for at in each.values() if at[:2] == wanted}
        )

    def raw(self, thread: str) -> Thread:
        """A thread whose values are bytes, for adapters that have their own encoding."""
        address = Address("session", self.namespace, _checked("thread", thread))
        return Thread(self._store.get(), address, self._ttl_s)


def _make_store(redis_url: str | None, prefix: str | None) -> Store:
    asked = {"sessions_redis_url": redis_url, "prefix": prefix}
    given = {name: value for name, value in asked.items() if value}
    return make_session_store(replace(load_settings(), **given))


def _checked(what: str, name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a {what} is named by a {type(name).__name__}; give a string")
    if not 0 < len(name.encode()) <= _LONGEST_NAME:
        raise ValueError(f"a {what} is named {name[:40]!r}; use 1 to {_LONGEST_NAME} bytes")
    return name
