"""For a list that is cached by input: calls the provider for the inputs that are new, once each."""

from contextlib import suppress

from msgspec.structs import replace

from resay.answering import by_input
from resay.answering.decide import Found, Seen, usable_entry
from resay.backends.store.base import Answers
from resay.backends.store.entries import Entry, FailedCall
from resay.core.clock import Clock
from resay.core.errors import CacheDown, Code
from resay.dispatch.caller import Caller
from resay.dispatch.pending import PendingRequest
from resay.protocol.messages import Error


class NewInputsCaller:
    def __init__(self, caller: Caller, values: Answers, clock: Clock) -> None:
        self._caller = caller
        self._values = values
        self._now = clock.now

    async def call(self, request: PendingRequest) -> Entry | FailedCall:
        """As `Caller.call`, to which it leaves any other request."""
        plan, paid, request_id = request.plan, dict[str, Entry](), None
        if not plan.input_keys or plan.bypass:
            return await self._caller.call(request)
        # What is stored is not held through the call but read again, and some of it may be gone.
        while wanted := _new(plan.input_keys, found := await self._usable(request, paid)):
            del found
            request.hold.release()
            request.plan = asked = replace(plan, wanted=wanted)
            try:
                outcome = await self._caller.call(request)
            finally:
                request.plan = plan
            if isinstance(outcome, FailedCall):
                return outcome
            if (entries := by_input.take_apart(asked, outcome)) is None:
                return outcome if len(wanted) == len(plan.input_keys) else _too_few(outcome)
            paid, request_id = paid | entries, outcome.request_id
        saved = by_input.total_of(entry for key, entry in found.items() if key not in paid)
        sizes = by_input.sizes_of(plan, paid)
        agree = len(set(sizes.values()) - {0}) <= 1
        fit = {key: entry for key, entry in paid.items() if agree and sizes[key]}
        request.split = by_input.Split(fit, sum(key not in paid for key in plan.input_keys), saved)
        flaw = "bad_vector" if len(fit) < len(paid) else None
        return replace(by_input.join(plan, found, list(paid)), request_id=request_id, flaw=flaw)

    async def _usable(self, request: PendingRequest, paid: dict[str, Entry]) -> dict[str, Entry]:
        """What it has paid for, and the stored entries that go with that."""
        return by_input.of_one_size(request.plan, await self._stored(request, paid) | paid) | paid

    async def _stored(self, request: PendingRequest, paid: dict[str, Entry]) -> dict[str, Entry]:
        """Those that this request may be given."""
        plan, times = request.plan, (request.requester.arrived_at, self._now())
        with suppress(CacheDown):
            rest = (key for key in plan.input_keys if key not in paid)
            found = await by_input.read(self._values, plan, rest, request.hold)
            return {
                key: entry
                for key, entry in found.items()
                if usable_entry(plan, Seen(answer=Found(entry)), *times) is entry
            }
        return {}


def _new(keys: tuple[str, ...], found: dict[str, Entry]) -> tuple[int, ...]:
    """The first position of each input that has no entry."""
    first: dict[str, int] = {}
    for position, key in enumerate(keys):
        first.setdefault(key, position)
    return tuple(position for key, position in first.items() if key not in found)


def _too_few(outcome: Entry) -> FailedCall:
    why = "The provider did not give one embedding for each input that it was sent"
    return FailedCall(Error.of(Code.PROVIDER_ERROR, why), outcome.begun_at)
