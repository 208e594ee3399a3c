"""Numbers identical requests at their sender, who knows their order.

A batch, a `map` and a `Run` then give each repeat the same sample every time.
"""

from collections import defaultdict
from contextlib import suppress

from resay.core.errors import Refused
from resay.core.settings import Settings
from resay.engine.plan import make_plan


def repeat_key(message: bytes, settings: Settings) -> str | None:
    """What a request has in common with its repeats, or None if it needs no sample of its own."""
    with suppress(Refused):
        # The workers may know providers that these settings do not, so any one stands in.
        plan = make_plan(message, settings, "openai")
        if plan.policy.sample is None and plan.api.samples(plan.parameters) and not plan.bypass:
            routed = settings.provider_for(plan.model, plan.api.default_provider)
            return f"{plan.key} {plan.asked_provider or routed}"
    return None


class RunSamples:
    """The samples that one run has used. A request that gets no answer frees its own."""

    def __init__(self) -> None:
        self._used: defaultdict[str, int] = defaultdict(int)
        self._freed: defaultdict[str, set[int]] = defaultdict(set)

    def take(self, key: str) -> int:
        if freed := self._freed.get(key):
            freed.remove(sample := min(freed))
            return sample
        self._used[key] += 1
        return self._used[key] - 1

    def free(self, key: str, sample: int) -> None:
        self._freed[key].add(sample)
