"""What an answer has cost, in tokens and in dollars."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import genai_prices
from genai_prices import Usage as Counts
from genai_prices.types import PriceCalculation, TieredPrices
from msgspec.structs import replace

from resay.backends.providers.guess import Guess
from resay.core import jsontext
from resay.core.clock import SYSTEM_CLOCK
from resay.core.jsontext import Json, as_count, as_object, as_text
from resay.core.settings import Price, Provider
from resay.protocol.apis.base import Api, Charge
from resay.protocol.messages import Tier, Usage

_TICKS_PER_DOLLAR = 1e10  # xAI's unit
_BASIC = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
_PLAIN = {"input_tokens", "output_tokens", "cache_read_tokens", "output_reasoning_tokens"}
# Any server of these makers' models pays the maker. What has open weights may be running at home.
_CLOSED_MAKERS = ("openai", "anthropic", "google", "x-ai")
_OPEN_WEIGHTS = re.compile("gpt-oss|gemma", re.I)
_VARIANTS = {"batch": {"processing": "batch"}, "flex": {"service_tier": "flex"}}
_NOT_FOUND = (LookupError, ValueError)


def warm_up() -> None:
    """The first look-up takes a third of a second, which no request should wait for."""
    genai_prices.calc_price(Counts(input_tokens=1), "gpt-4o-mini")


def usage_of(
    provider: Provider, api: Api, asked: str, answer: Json, tier: Tier = "standard"
) -> Usage:
    """A configured price comes first, then the provider's own figure, and then the list price.

    `tier` is the one that was asked for. An answer can tell of flex, but seldom of a batch.
    """
    if api.free:
        return Usage(cost_usd=0.0)
    context, provider = api.price_context(answer), _as_listed(provider)
    if tier != "batch" and "service_tier" in context:
        tier = "flex" if context["service_tier"] == "flex" else "standard"
    if not (charges := api.charges(answer)):
        return Usage(tier=tier)
    counts = [_counts(charge.usage, api, provider.base_url) for charge in charges]
    fees = _take_fees(counts, api.fees(answer))
    # The name in the answer is the more exact, as it has the model's date. Bedrock's id has more.
    answered = "" if provider.cloud == "bedrock" else as_text(answer.get(api.model_field))
    models = [_models(each, answered, asked) for each in charges]
    tokens = [as_count(sum(int(getattr(each, name)) for each in counts)) for name in _BASIC[:2]]
    is_configured = all(_configured(provider, names) for names in models)
    if not is_configured and (stated := _stated(as_object(answer.get("usage")))) is not None:
        return Usage(tokens[0], tokens[1], stated, tier)

    def total(of: list[Counts], at: Tier) -> float | None:
        costs = [_price(provider, *each, context, at) for each in zip(models, of, strict=True)]
        if None in costs:
            return None
        return sum((cost or 0) * each.rate for cost, each in zip(costs, charges, strict=True))

    if (cost := total(counts, tier)) is None:
        return Usage(tokens[0], tokens[1], None, tier)
    standard = cost if tier == "standard" else total(counts, "standard") or 0
    uses_cache = any(_count(each, name) for each in counts for name in _BASIC[2:])
    plain = total(list(map(_uncached, counts)), "standard") or 0 if uses_cache else standard
    fee = _price_of_fees(fees, models[0], provider.base_url)
    return Usage(tokens[0], tokens[1], cost + fee, tier, standard - cost, plain - standard)


def price_of(provider: Provider, model: str, guess: Guess) -> float | None:
    """What a call would cost, if that is known before it is made."""
    provider = _as_listed(provider)
    counts = Counts(
        input_tokens=guess.input,
        output_tokens=guess.output,
        cache_read_tokens=min(guess.cached, guess.input) or None,
    )
    price = _price(provider, models := [model[:200]], counts, guess.context, guess.tier)
    fees = {"web_searches": guess.searches} if guess.searches else {}
    return None if price is None else price + _price_of_fees(fees, models, provider.base_url)


def _as_listed(provider: Provider) -> Provider:
    """Bedrock has its prices at a private address too."""
    if provider.cloud != "bedrock":
        return provider
    return replace(provider, base_url="https://bedrock-runtime.us-east-1.amazonaws.com")


def _price(
    provider: Provider, models: list[str], counts: Counts, context: Json, tier: Tier
) -> float | None:
    """A cheaper tier costs half, unless the price list knows better. Groq's flex costs the same."""
    share = 1 if tier == "standard" or (tier == "flex" and "groq" in provider.base_url) else 0.5
    if price := _configured(provider, models):
        return _at_price(price, counts) * share
    if context.get("service_tier") in ("flex", "batch"):
        context = {name: value for name, value in context.items() if name != "service_tier"}
    standard = _listed(models, provider.base_url, counts, context)
    if standard is None or tier == "standard":
        return standard
    listed = _listed(models, provider.base_url, counts, context | _VARIANTS[tier])
    return standard * share if listed == standard else listed


def _count(counts: Counts, name: str) -> int:
    """What was reported. genai-prices would infer a count that is missing, or raise."""
    return int(vars(counts).get(name, 0))


def _uncached(counts: Counts) -> Counts:
    return Counts(**{name: n for name, n in vars(counts).items() if n and "cache" not in name})


def _take_fees(counts: list[Counts], shown: Mapping[str, int]) -> dict[str, int]:
    """The fees that an answer shows, or that genai-prices has read, which then leave `counts`."""
    read = sum(int(vars(each).pop("web_searches", 0)) for each in counts)
    fees = {**shown, "web_searches": read or shown.get("web_searches", 0)}
    return {unit: count for unit, count in fees.items() if count}


def _price_of_fees(fees: Mapping[str, int], models: list[str], base_url: str) -> float:
    """At the list price, even where the settings give the price of tokens."""
    if not fees:
        return 0
    with_fees, without = (_listed(models, base_url, Counts(**each), {}) for each in (fees, {}))
    return (with_fees or 0) - (without or 0)  # some models have a fee for each request too


def _models(charge: Charge, answered: str, asked: str) -> list[str]:
    names = (answered, asked) if charge.model in ("", answered) else (charge.model,)
    return [name[:200] for name in dict.fromkeys(names) if name]


def _counts(usage: Json, api: Api, base_url: str) -> Counts:
    given = [as_count(usage.get(name)) for name in api.usage_fields]
    checked = usage | dict(zip(api.usage_fields, given, strict=True))
    counts = next(_extracted(checked, api, base_url), None)
    counts = counts or Counts(input_tokens=given[0], output_tokens=given[1])
    if total := as_count(usage.get("total_tokens")):
        counts.input_tokens += _input_outside(usage, api, total - sum(given))
        # Gemini and xAI count reasoning in the total, and not in the completion.
        counts.output_tokens = max(given[1], total - int(counts.input_tokens))
    return counts


def _extracted(usage: Json, api: Api, base_url: str) -> Iterator[Counts]:
    """By genai-prices' extractor for the host, and else by that for the API's maker."""
    places: tuple[Json, ...] = (
        {"provider_api_url": base_url},
        {"provider_id": api.maker},
    )
    for place, flavor in itertools.product(places, api.flavors):
        with suppress(*_NOT_FOUND):
            answer = {api.usage_field: usage}
            yield genai_prices.extract_usage(answer, api_flavor=flavor, **place).usage


def _input_outside(usage: Json, api: Api, gap: int) -> int:
    """How much of the total that is neither prompt nor completion is input all the same."""
    details = as_object(usage.get("prompt_tokens_details"))
    cached = (usage.get("cache_read_input_tokens"), usage.get("cache_creation_input_tokens"))
    # Mistral leaves audio out of the prompt, and some proxies leave out what Anthropic cached.
    apart = (details.get("audio_tokens"), details.get("cached_tokens"), sum(map(as_count, cached)))
    return gap if gap > 0 and (gap in apart or not api.generates) else 0


def _stated(usage: Json) -> float | None:
    cost = usage.get("cost")  # OpenRouter's is a number, and Perplexity's an object
    if (dollars := _amount(cost)) is not None:
        # With the caller's own key, OpenRouter's figure is only its fee.
        upstream = as_object(usage.get("cost_details")).get("upstream_inference_cost")
        return dollars + (_amount(upstream) or 0) if usage.get("is_byok") else dollars
    if (ticks := _amount(usage.get("cost_in_usd_ticks"))) is not None:
        return ticks / _TICKS_PER_DOLLAR
    others = (
        as_object(cost).get("total_cost"),
        usage.get("estimated_cost"),  # DeepInfra
        as_object(usage.get("pydantic_ai_gateway")).get("cost_estimate"),
    )
    return next((each for each in map(_amount, others) if each is not None), None)


def _amount(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value < 2**63 else None


def _configured(provider: Provider, models: list[str]) -> Price | None:
    for pattern, price in provider.prices.items():
        if any(fnmatchcase(model, pattern) for model in models):
            return price
    return None


def _at_price(price: Price, counts: Counts) -> float:
    plain = _count(counts, "input_tokens")
    dollars = _count(counts, "output_tokens") * price.output
    hour = _count(counts, "cache_write_1h_tokens")
    written = max(_count(counts, "cache_write_tokens") - hour, 0)
    for count, given, usual in (
        (_count(counts, "cache_read_tokens"), price.cached_input, 1),
        (hour, price.cache_write_1h, 2),
        (written, price.cache_write, 1.25),
    ):
        plain -= (count := min(count, plain))
        dollars += count * (price.input * usual if given is None else given)
    return (dollars + plain * price.input) / 1e6


def _listed(models: list[str], base_url: str, counts: Counts, context: Json) -> float | None:
    """The list price at the host that the URL names, or else at a closed model's maker."""
    for model in models:
        if (place := _price_list_for(model, base_url)) is None:
            continue
        options = place | {"price_context": context}
        with suppress(*_NOT_FOUND):
            if _is_plain(counts):
                minute = SYSTEM_CLOCK.now() // 60  # genai-prices goes by this clock too
                price, most = _token_price(model, jsontext.encode(options), minute)
                if _count(counts, "input_tokens") < most:
                    return _at_price(price, counts)
            return float(_calculated(counts, model, options).total_price)
    return None


def _is_plain(counts: Counts) -> bool:
    given = {name: count for name, count in vars(counts).items() if count}
    cached = given.get("cache_read_tokens", 0)
    return given.keys() <= _PLAIN and cached <= given.get("input_tokens", 0)


@functools.lru_cache(maxsize=1024)
def _token_price(model: str, options: bytes, _minute: float) -> tuple[Price, float]:
    """A model's list price for plain tokens, and the input up to which that is the whole cost.

    genai-prices' own sum takes a tenth of a miss's CPU. Some prices change with the time of day.
    """
    listed = genai_prices.calc_price(Counts(), model, **jsontext.decode(options))
    rates, most = {}, math.inf
    for unit, rate in vars(listed.model_price).items():
        if isinstance(rate, TieredPrices):
            rates[unit], most = float(rate.base), min([most, *(each.start for each in rate.tiers)])
        elif rate is not None:
            rates[unit] = float(rate)
    if listed.total_price or "output_reasoning_mtok" in rates:  # a fee, or a rate of its own
        most = 0
    price = Price(
        rates.get("input_mtok", 0), rates.get("output_mtok", 0), rates.get("cache_read_mtok")
    )
    return price, most


@functools.lru_cache(maxsize=1024)
def _price_list_for(model: str, base_url: str) -> Json | None:
    """The arguments with which genai-prices finds a model. A search that fails is slow."""
    # The maker is found from the model's name, except for OpenAI's embedding models.
    places: tuple[Json, ...] = ({"provider_api_url": base_url}, {}, {"provider_id": "openai"})
    for place in places:
        with suppress(*_NOT_FOUND):
            maker = genai_prices.calc_price(Counts(), model, **place).provider.id
            if place is places[0] or (maker in _CLOSED_MAKERS and not _OPEN_WEIGHTS.search(model)):
                return place
    return None


def _calculated(counts: Counts, model: str, options: Json) -> PriceCalculation:
    try:
        return genai_prices.calc_price(counts, model, **options)
    except ValueError:  # details that contradict each other, such as more audio than input
        basic = Counts(**{name: _count(counts, name) for name in _BASIC})
        return genai_prices.calc_price(basic, model, **options)
