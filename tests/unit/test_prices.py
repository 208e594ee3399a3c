"""resay's short way to a list price gives what genai-prices itself gives."""

import random

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

from resay.backends.providers import costs
from resay.backends.providers.guess import Guess
from resay.core.settings import Provider

HOSTS = {
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com",
    "google": "https://generativelanguage.googleapis.com",
    "deepseek": "https://api.deepseek.com",
    "perplexity": "https://api.perplexity.ai",
    "x-ai": "https://api.x.ai/v1",
}


@pytest.mark.parametrize(("maker", "url"), HOSTS.items())
def test_each_listed_model_costs_what_the_price_list_says(maker, url):
    luck, compared = random.Random(1), 0
    [listed] = [each for each in get_snapshot().providers if each.id == maker]
    for model in (each.id for each in listed.models if each.is_match(each.id)):
        for tokens in (luck.randrange(1, 5000), 128_000, 200_000, 200_001, 272_001, 900_000):
            guess = Guess(tokens, luck.randrange(2000), cached=luck.choice([0, tokens // 3]))
            usage = genai_prices.Usage(
                input_tokens=guess.input, output_tokens=guess.output, cache_read_tokens=guess.cached
            )
            theirs = genai_prices.calc_price(usage, model, provider_api_url=url).total_price
            assert costs.price_of(Provider(url), model, guess) == pytest.approx(float(theirs))
            compared += 1
    assert compared
