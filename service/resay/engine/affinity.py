"""Which of a provider's endpoints may have a request, and which of them it prefers."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from resay.backends.store.entries import Entry
from resay.backends.store.pins import Pin, Pins
from resay.core import jsontext
from resay.core.jsontext import Json
from resay.core.settings import FIRST_ENDPOINT, Endpoint
from resay.engine.plan import Plan
from resay.protocol.apis.conversations import turns_of

_HELD_S = 30 * 86400  # as long as OpenAI keeps a response
_WARM_S = 3600  # as long as a prompt cache lasts
_MOST_LOOKED_UP = 16


class Placement(NamedTuple):
    """Where a request may go, in order of preference."""

    preference: list[str]  # the endpoints that may have it
    home: str | None = None  # the one that had its conversation's last turn
    turn: bytes | None = None  # by which its next turn will find that


async def holder_of(plan: Plan, body: Json, pins: Pins) -> Pin | None:
    """The account that a request must go to, if it must go to one.

    What resay has not seen made, such as an uploaded file, is taken to be the first account's.
    """
    if not (references := plan.api.references(body)):
        return None
    latest = [each.encode() for each in references[: -_MOST_LOOKED_UP - 1 : -1]]
    return await pins.first_of(plan.namespace, latest) or Pin(plan.provider, FIRST_ENDPOINT)


class Placer:
    """Chooses the endpoints for each request, and records where its answer was made."""

    def __init__(self, endpoints: Sequence[Endpoint], pins: Pins, *, is_fallback: bool) -> None:
        self._accounts = {each.name: each.account for each in endpoints}
        self._pins = pins
        self._is_fallback = is_fallback

    async def place(self, plan: Plan) -> Placement:
        if len(self._accounts) == 1:
            return Placement(list(self._accounts))
        body = plan.upstream_body()
        turns = turns_of(body.get(plan.api.history_field))
        allowed = self._of_account(plan, await holder_of(plan, body, self._pins))
        # Rendezvous hashing: an endpoint that comes or goes moves only its own conversations.
        allowed.sort(key=lambda name: hashlib.sha256(turns.opening + name.encode()).digest())
        if not plan.api.generates:
            return Placement(allowed)
        scope, home = jsontext.encode([plan.provider, plan.model]), None
        if turns.previous and len(allowed) > 1:
            home = await self._pins.first_of(plan.namespace, [scope + turns.previous])
        return Placement(allowed, home.place if home else None, scope + turns.this)

    async def remember(self, plan: Plan, placement: Placement, endpoint: str, entry: Entry) -> None:
        if placement.turn:
            pin = Pin(plan.provider, endpoint)
            await self._pins.put(plan.namespace, [placement.turn], pin, _WARM_S)
        account = self._accounts[endpoint]
        if plan.api.generates and (account != FIRST_ENDPOINT or self._is_fallback):
            made = map(str.encode, plan.api.referable(jsontext.decode(entry.body)))
            life_s = _HELD_S + (0 if plan.bypass else plan.ttl_s)
            await self._pins.put(plan.namespace, made, Pin(plan.provider, account), life_s)

    def _of_account(self, plan: Plan, holder: Pin | None) -> list[str]:
        if holder is None:
            return list(self._accounts)
        known = holder.provider == plan.provider and holder.place in self._accounts.values()
        wanted = holder.place if known else FIRST_ENDPOINT
        return [name for name, account in self._accounts.items() if account == wanted]
