"""Tells a request that may not be called how it differs from the nearest recent entry."""

import asyncio
from contextlib import suppress

from resay.answering.plan import Plan, plan_with_parts
from resay.backends.store.base import Digests
from resay.backends.store.records import Digest
from resay.core.errors import CacheDown
from resay.core.settings import Settings
from resay.protocol import checksums

_MOST_NAMED = 8


class Nearest:
    def __init__(self, settings: Settings, digests: Digests) -> None:
        self._settings = settings
        self._digests = digests
        self._reading: dict[str, asyncio.Task[list[Digest]]] = {}

    async def words_for(self, plan: Plan) -> str:
        """A sentence that names parts and quotes no text, or nothing. It raises nothing."""
        keyed = plan_with_parts(plan.raw, self._settings, plan.provider, plan.sample)[1]
        asked = checksums.checksums_of(keyed, plan.api.history_member)
        if (digest := checksums.nearest(asked, await self._recall(plan.namespace))) is None:
            return ""
        if digest.key == plan.key:
            return ". Its answer was stored, but has expired or was evicted or purged"
        changes = [f"{each.part} ({each.how})" for each in checksums.changes(digest.parts, asked)]
        more = f" and {len(changes) - _MOST_NAMED} more" if len(changes) > _MOST_NAMED else ""
        return f". It differs from the nearest entry in {', '.join(changes[:_MOST_NAMED])}{more}"

    async def _recall(self, namespace: str) -> list[Digest]:
        """Requests that miss together share one read."""
        if namespace not in self._reading:
            self._reading[namespace] = asyncio.create_task(self._read(namespace))
        return await asyncio.shield(self._reading[namespace])

    async def _read(self, namespace: str) -> list[Digest]:
        try:
            with suppress(CacheDown):
                return await self._digests.recall(namespace)
            return []
        finally:
            del self._reading[namespace]
