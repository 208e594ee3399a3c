"""Numbers identical requests at their sender, who knows their order.

A batch, a `map`, a `Run` and a replay then give each repeat the same sample every time. Requests
that come by other ways are numbered in the store, as they arrive: see lookup.py.
"""

from collections import defaultdict

from resay.core.files import NameSet
from resay.core.settings import Settings
from resay.engine.plan import senders_plan


class Repeats:
    """The samples that one job has used. A long job counts them `on_disk`."""

    def __init__(self, settings: Settings, on_disk: NameSet | None = None) -> None:
        self._settings = settings
        self._on_disk = on_disk
        self._used: defaultdict[str, int] = defaultdict(int)
        self._freed: defaultdict[str, set[int]] = defaultdict(set)

    def key_of(self, message: bytes) -> str | None:
        """What a request has in common with its repeats. None if it needs no sample of its own."""
        plan = senders_plan(message, self._settings)
        if plan is None or plan.policy.sample is not None:
            return None
        if plan.bypass or not plan.api.samples(plan.parameters):
            return None
        routed = self._settings.provider_for(plan.model, plan.api.default_provider)
        return f"{plan.key} {plan.asked_provider or routed}"

    def number(self, message: bytes) -> int | None:
        return self.take(key) if (key := self.key_of(message)) else None

    def take(self, key: str) -> int:
        if freed := self._freed.get(key):
            freed.remove(sample := min(freed))
            return sample
        if self._on_disk:
            return self._on_disk.count(key)
        self._used[key] += 1
        return self._used[key] - 1

    def free(self, key: str, sample: int) -> None:
        """For a request that got no answer, so that its retry gets the same sample."""
        self._freed[key].add(sample)
