"""What a job's calls are likely to cost: now, and if they can wait. No I/O."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from resay.backends.providers.costs import price_of
from resay.backends.providers.guess import Guess, estimate_tokens
from resay.core.jsontext import Json
from resay.core.settings import Settings
from resay.engine import prompt_cache, ways
from resay.engine.deferred.book import has_time
from resay.engine.plan import Plan
from resay.protocol.messages import Tier

A_DAY_S = 86400  # the time that is quoted for a request that names none
_LEAST_OUTPUT, _MOST_OUTPUT = 10, 1000  # tokens; the upper one applies if a request has no limit
_ROUGH = 1.3  # by this factor, the count of input tokens may be off


class _Kind(NamedTuple):
    """Calls that have one price."""

    provider: str
    model: str
    tier: Tier
    cheaper: Tier
    reads_if_waiting: bool  # whether the prompt cache works in the cheaper tier


@dataclass
class _Sums:
    """The tokens of the calls of one kind."""

    calls: int = 0
    input: int = 0
    shared: int = 0
    least_output: int = 0
    most_output: int = 0


class Quote:
    """Estimates the cost of a job's calls, as a range.

    The low end assumes short answers and a prompt cache, and the high end assumes neither.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._sightings = prompt_cache.Sightings()
        self._kinds: dict[_Kind, _Sums] = defaultdict(_Sums)

    def add(self, plan: Plan) -> None:
        if plan.api.free:
            return
        body, provider = plan.upstream_body(), self._settings.providers[plan.provider]
        cache = prompt_cache.cache_for(plan)
        asked: Tier = "flex" if plan.api.tier_of(plan.parameters) == "flex" else "standard"
        cheaper: Tier = "flex" if ways.has_flex(plan) else asked
        if ways.suits_a_batch(plan, self._settings):
            cheaper = "batch" if has_time(provider, plan.within_s or A_DAY_S) else cheaper
        reads = cheaper != "batch" or bool(cache and cache.in_batches)
        sums = self._kinds[_Kind(plan.provider, plan.model, asked, cheaper, reads)]
        sums.calls += 1
        sums.input += estimate_tokens(body)
        if plan.api.generates:
            most = plan.api.output_limit(plan.parameters) or _MOST_OUTPUT
            sums.least_output += min(most, _LEAST_OUTPUT)
            sums.most_output += most
        if cache and (cache.automatic or provider.prompt_cache):
            prefixes = prompt_cache.prefixes_of(plan, body, cache)
            shared = self._sightings.note(plan, prefixes, 0).prefix
            sums.shared += shared.tokens if shared else 0

    def facts(self) -> Json:
        now, waiting, unpriced = [0.0, 0.0], [0.0, 0.0], 0
        for kind, sums in self._kinds.items():
            at_once = self._range(kind, sums, kind.tier, sums.shared)
            later = self._range(kind, sums, kind.cheaper, sums.shared * kind.reads_if_waiting)
            if at_once is None or later is None:
                unpriced += sums.calls
                continue
            for end in (0, 1):
                now[end] += at_once[end]
                waiting[end] += min(at_once[end], later[end])
        return {
            "input_tokens": sum(each.input for each in self._kinds.values()),
            "most_output_tokens": sum(each.most_output for each in self._kinds.values()),
            "dollars_now": now,
            "dollars_within": waiting,
            "unpriced": unpriced,
        }

    def _range(
        self, kind: _Kind, sums: _Sums, tier: Tier, shared: int
    ) -> tuple[float, float] | None:
        """The average call is priced, since some prices rise with a prompt's length."""
        provider, calls = self._settings.providers[kind.provider], sums.calls
        least, cached = (round(each / calls / _ROUGH) for each in (sums.input, shared))
        most = round(sums.input / calls * _ROUGH)
        low = price_of(provider, kind.model, Guess(least, sums.least_output // calls, tier, cached))
        high = price_of(provider, kind.model, Guess(most, sums.most_output // calls, tier))
        return None if low is None or high is None else (low * calls, high * calls)
