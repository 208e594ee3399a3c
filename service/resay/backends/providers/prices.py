"""The price list, which is loaded in the background."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from resay.backends.providers.guess import Guess
from resay.core.jsontext import Json
from resay.core.settings import Provider
from resay.protocol.apis.base import Api
from resay.protocol.messages import Tier, Usage


class Costs(NamedTuple):
    """The functions that price an answer and a request."""

    usage_of: Callable[[Provider, Api, str, Json, Tier], Usage]
    price_of: Callable[[Provider, str, Guess], float | None]


class Prices:
    """Loads the price list in the background, since that is slow."""

    def __init__(self) -> None:
        self._loading: asyncio.Future[Costs] | None = None

    def load(self) -> asyncio.Future[Costs]:
        """It begins at once, on a thread. Cancelling the future does not stop it."""
        if self._loading is None:
            self._loading = asyncio.get_running_loop().run_in_executor(None, _load)
        return asyncio.shield(self._loading)


def _load() -> Costs:
    from resay.backends.providers import costs

    costs.warm_up()
    return Costs(costs.usage_of, costs.price_of)
