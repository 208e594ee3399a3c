"""Numbers a run's identical requests, so that each repeat gets an answer of its own."""

from contextlib import suppress

from msgspec.structs import replace

from resay.answering.plan import Plan, make_plan
from resay.backends.store.base import Address, Claims
from resay.core.errors import CacheDown
from resay.core.settings import Settings


class Samples:
    def __init__(self, settings: Settings, claims: Claims) -> None:
        self._settings = settings
        self._claims = claims

    async def take(self, plan: Plan) -> Plan:
        """The plan with its sample, if it needs one. Raises CacheDown."""
        if not plan.needs_sample:
            return plan
        life_s = max(plan.ttl_s, self._settings.ttl_s)
        sample = await self._claims.take_sample(_repeats_of(plan), plan.id, life_s)
        if sample == 0:
            return replace(plan, sample=0, needs_sample=False)
        return make_plan(plan.raw, self._settings, plan.provider, sample)

    async def free(self, unnumbered: Plan) -> None:
        """For a request whose caller gets no answer. It raises nothing."""
        if unnumbered.needs_sample:
            with suppress(CacheDown):
                await self._claims.free_sample(_repeats_of(unnumbered), unnumbered.id)

    async def free_for(self, message: bytes) -> None:
        await self.free(make_plan(message, self._settings))


def _repeats_of(plan: Plan) -> Address:
    assert plan.run is not None
    return Address("repeats", plan.namespace, plan.key, plan.run.id)
