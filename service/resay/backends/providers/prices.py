"""The price list, and how many tokens a request is likely to count as."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from resay.core.jsontext import Json
from resay.core.settings import Provider
from resay.protocol.apis.base import Api
from resay.protocol.messages import Usage

_BYTES_PER_TOKEN = 4
_INLINE_MEDIA_TOKENS = 1500  # about what an image counts as, whatever its size
_MEDIA_TYPES = ("format", "mimeType", "mime_type")
_DATA_URL_FIELDS = ("url", "image_url", "file_url", "video_url")


class Costs(NamedTuple):
    """The functions that price an answer and a request."""

    usage_of: Callable[[Provider, Api, str, Json], Usage]
    price_of: Callable[[Provider, str, tuple[int, int], Json, int], float | None]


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


def estimate_tokens(body: Json) -> int:
    """A quarter of the bytes of a request's text, and one for each token id."""
    return _weight(body) // _BYTES_PER_TOKEN


def _weight(value: object) -> int:
    if type(value) is dict:
        return sum(len(name) + _weight_of_field(value, name) for name in value)
    if type(value) is list:
        return sum(map(_weight, value))
    if type(value) is not str:
        return _BYTES_PER_TOKEN
    return len(value) if value.isascii() else len(value.encode())


def _weight_of_field(holder: Json, name: str) -> int:
    value = holder[name]
    if type(value) is str and _is_inline_media(holder, name):
        return min(len(value), _INLINE_MEDIA_TOKENS * _BYTES_PER_TOKEN)
    return _weight(value)


def _is_inline_media(holder: Json, name: str) -> bool:
    """Only its place makes it media. The same bytes in a message's text are read as text."""
    if name == "data":  # an Anthropic source, OpenAI's audio, or Gemini's inline data
        return holder.get("type") == "base64" or not holder.keys().isdisjoint(_MEDIA_TYPES)
    if name == "result":
        return holder.get("type") == "image_generation_call"
    return name == "file_data" or (name in _DATA_URL_FIELDS and holder[name].startswith("data:"))
