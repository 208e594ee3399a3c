"""Loads the list of prices, which takes most of a second, and which a hit does not need."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from resay.core.jsontext import Json
from resay.core.settings import Provider
from resay.protocol.apis.base import Api
from resay.protocol.messages import Usage


class Costs(NamedTuple):
    usage_of: Callable[[Provider, Api, str, Json], Usage]
    price_of: Callable[[Provider, str, tuple[int, int], Json, int], float | None]


class Prices:
    def __init__(self) -> None:
        self._loading: asyncio.Future[Costs] | None = None

    def load(self) -> asyncio.Future[Costs]:
        """It begins at once, on a thread. Cancelling the future does not stop it."""
        if self._loading is None:
            self._loading = asyncio.get_running_loop().run_in_executor(None, _load)
        return asyncio.shield(self._loading)


def _load() -> Costs:
    from resay.provider import costs

    costs.warm_up()
    return Costs(costs.usage_of, costs.price_of)
