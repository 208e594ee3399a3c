"""A resource that nested or concurrent `async with` blocks share."""

from collections.abc import Callable
from typing import Generic, Protocol, TypeVar


class Resource(Protocol):
    """Something that is checked when it opens, and must be closed."""

    async def check(self) -> None: ...

    async def close(self) -> None: ...


_R = TypeVar("_R", bound=Resource)


class SharedResource(Generic[_R]):
    """Counts the users of a resource. The first to enter makes it, and the last closes it."""

    def __init__(self, make: Callable[[], _R], not_open: str) -> None:
        self._make = make
        self._not_open = not_open
        self._resource: _R | None = None
        self._users = 0

    def get(self) -> _R:
        if self._resource is None:
            raise RuntimeError(self._not_open)
        return self._resource

    async def enter(self) -> None:
        if self._resource is None:
            self._resource = self._make()
        self._users += 1
        try:
            await self._resource.check()
        except BaseException:
            await self.leave()
            raise

    async def leave(self) -> None:
        self._users -= 1
        if not self._users:
            resource, self._resource = self.get(), None
            await resource.close()
