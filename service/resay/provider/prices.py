"""What a call costs: an estimate in tokens before it, and dollars after it."""

from fnmatch import fnmatchcase

import genai_prices

from resay.apis.base import Tokens
from resay.jsontext import Json
from resay.messages import Usage
from resay.settings import Price, Provider

_BYTES_PER_TOKEN = 4
_INLINE_FILE_BYTES = 6000  # an image counts as about 1,500 tokens, whatever its size


def warm_up() -> None:
    """The first look-up takes a third of a second, which no request should wait for."""
    _listed("gpt-4o-mini", "", Tokens(1, 1))


def estimate_tokens(body: bytes, output_limit: int) -> int:
    strings = body.split(b'"')
    size = sum(
        len(s) if b" " in s or b"\\" in s else min(len(s), _INLINE_FILE_BYTES) for s in strings
    )
    return size // _BYTES_PER_TOKEN + output_limit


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
