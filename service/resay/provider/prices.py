"""What a call costs: an estimate in tokens before it, and dollars after it."""

import re
from fnmatch import fnmatchcase

import genai_prices

from resay.apis.base import Tokens
from resay.jsontext import Json
from resay.messages import Usage
from resay.settings import Price, Provider

_BYTES_PER_TOKEN = 4
_INLINE_MEDIA_TOKENS = 1500  # about what an image counts as, whatever its size
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")
_BASE64_MEMBERS = ("data", "file_data", "result")  # of an image, audio, a file, a generated image
_BASE64_START = re.compile(r"[A-Za-z0-9+/_-]{256}")


def warm_up() -> None:
    """The first look-up takes a third of a second, which no request should wait for."""
    _listed("gpt-4o-mini", "", Tokens(1, 1))


def estimate_tokens(body: Json) -> int:
    """A quarter of the bytes of a request's text, and one for each token id."""
    return _weight(body, "") // _BYTES_PER_TOKEN


def _weight(value: object, member: str) -> int:
    if type(value) is dict:
        return sum(len(name) + _weight(inner, name) for name, inner in value.items())
    if type(value) is list:
        return sum(_weight(item, member) for item in value)
    if type(value) is not str:
        return _BYTES_PER_TOKEN
    if _DATA_URL.match(value) or (member in _BASE64_MEMBERS and _BASE64_START.match(value)):
        return min(len(value), _INLINE_MEDIA_TOKENS * _BYTES_PER_TOKEN)
    return len(value) if value.isascii() else len(value.encode())


def usage(provider: Provider, asked: str, answered: str, tokens: Tokens | None) -> Usage:
    """`asked` is the request's model, and `answered` the one that the answer names."""
    if tokens is None:
        return Usage()
    return Usage(tokens.input, tokens.output, _cost(provider, asked, answered, tokens))


def _cost(provider: Provider, asked: str, answered: str, tokens: Tokens) -> float | None:
    for pattern, price in provider.prices.items():
        if fnmatchcase(asked, pattern) or fnmatchcase(answered, pattern):
            return _configured(price, tokens)
    for model in dict.fromkeys(filter(None, (answered, asked))):
        if (cost := _listed(model[:200], provider.base_url, tokens)) is not None:
            return cost
    return None


def _configured(price: Price, tokens: Tokens) -> float:
    cached = min(tokens.cache_read, tokens.input)
    cached_price = price.input if price.cached_input is None else price.cached_input
    per_million = (tokens.input - cached) * price.input + cached * cached_price
    return (per_million + tokens.output * price.output) / 1e6


def _listed(model: str, base_url: str, tokens: Tokens) -> float | None:
    """The list price at the host that the URL names, or else at the model's maker."""
    # The maker is found from the model's name, except for OpenAI's embedding models.
    places: tuple[Json, ...] = ({"provider_api_url": base_url}, {}, {"provider_id": "openai"})
    for place in places:
        try:
            counts = genai_prices.Usage(
                input_tokens=tokens.input,
                output_tokens=tokens.output,
                cache_read_tokens=tokens.cache_read,
                cache_write_tokens=tokens.cache_write,
            )
            return float(genai_prices.calc_price(counts, model, **place).total_price)
        except (LookupError, ValueError):
            continue
    return None
