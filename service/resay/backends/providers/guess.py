"""What a request is likely to count as, before it is sent."""

from typing import NamedTuple

from resay.core.jsontext import Json
from resay.protocol.messages import Tier

_BYTES_PER_TOKEN = 4
_INLINE_MEDIA_TOKENS = 1500  # about what an image counts as, whatever its size
_MEDIA_TYPES = ("format", "mimeType", "mime_type")
_DATA_URL_FIELDS = ("url", "image_url", "file_url", "video_url")


class Guess(NamedTuple):
    """The tokens and the terms of a call that is to be priced."""

    input: int
    output: int
    tier: Tier = "standard"
    cached: int = 0  # of the input
    searches: int = 0
    context: Json = {}  # noqa: RUF012  # what else selects among the model's prices


def estimate_tokens(body: object) -> int:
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
