"""Step 3: choose the cheapest way that is quick enough: a batch, flex or a standard call."""

import asyncio
import math
import re
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from resay.backends.providers.guess import Guess, estimate_tokens
from resay.backends.store.entries import Entry, FailedCall
from resay.core.errors import BrokerDown, CacheCommandError, CacheDown, Code
from resay.core.settings import BUILT_IN, Settings
from resay.core.tasks import Tasks
from resay.engine import prompt_cache
from resay.engine.call import CallOutcome, CallServices, ProviderCaller
from resay.engine.collected import LookAgain, Parked
from resay.engine.deferred.book import SharedBook, has_time
from resay.engine.deferred.deferrer import Deferrer
from resay.engine.deferred.workplace import Workplace
from resay.engine.limits.admission import MoveToLane, Requeue
from resay.engine.limits.holds import BatchBudgets
from resay.engine.limits.quota import OverQuota
from resay.engine.pending import PendingRequest, Requester
from resay.engine.plan import Plan
from resay.engine.prompt_cache import LIFE_S, Sharing, Sightings, Warming
from resay.protocol.messages import Tier

FLEX_LANE = 0

_FOR_STANDARD_S = 300  # of a request's time, or a third if that is less, is kept for stepping up
_LONG_FLEX_S = 300  # with more time than this, a flex request waits in a queue of its own
_FLEX_AGAIN_S = 2
_NO_FLEX_S = 3600
_SAYS_NO_FLEX = re.compile(r"flex|service_?tier", re.I)
_USUAL_OUTPUT = 300  # tokens, if a request allows more
_WARMING_S = 90


def due_at(plan: Plan, requester: Requester) -> float:
    return min(requester.sent_at + plan.within_s, plan.deadline)


def step_up_at(plan: Plan, requester: Requester) -> float:
    due = due_at(plan, requester)
    return due - min((due - requester.sent_at) / 3, _FOR_STANDARD_S)


def has_flex(plan: Plan) -> bool:
    models = plan.api.flex_models
    return plan.provider in BUILT_IN and models is not None and bool(models.match(plan.model))


def suits_a_batch(plan: Plan, settings: Settings) -> bool:
    api = plan.api
    is_batched = settings.providers[plan.provider].batch and api.batch_format and not api.free
    return bool(is_batched and not plan.streams and not api.tier_of(plan.parameters))


class Ways:
    """One provider's ways. Its methods follow one request, from top to bottom."""

    def __init__(
        self,
        name: str,
        settings: Settings,
        standard: ProviderCaller,
        services: CallServices,
        warming: Warming,
    ) -> None:
        self._name, self._provider, self._settings = name, settings.providers[name], settings
        self._standard, self._services, self._warming = standard, services, warming
        self._now = services.clock.now
        book = SharedBook(services.store.limits, name)
        budgets = BatchBudgets(settings, services.store.limits, services.clock)
        self.workplace = Workplace(name, settings, standard, services, warming, book, budgets)
        self.deferrer = Deferrer(self.workplace)
        self._sightings = Sightings()
        self._flex: ProviderCaller | None = None
        self._no_flex_until: dict[str, float] = {}  # by model
        self._tasks = Tasks()

    async def close(self) -> None:
        await self.deferrer.close()
        await self._tasks.cancel()
        if self._flex:
            await self._flex.close()

    async def pay(self, request: PendingRequest) -> CallOutcome | Parked | LookAgain:
        """Raises Interrupted if a wait ends early."""
        plan, requester, flex_until = request.plan, request.requester, self._flex_until(request)
        # Twins that can wait choose their way under a lease for which no urgent twin waits.
        if flex_until > self._now() and not (request.is_flex or plan.bypass):
            request.is_flex, request.stops_waiting_at = True, flex_until
            return LookAgain()
        if plan.within_s and self._may_batch(request) and (parked := await self._defer(request)):
            return parked
        is_long = flex_until - self._now() > _LONG_FLEX_S
        if is_long and requester.blocks_queue and not requester.no_wait:
            return MoveToLane(FLEX_LANE)
        async with self._prefix_written(request) as written:
            outcome = await self._by_flex(request, flex_until) if flex_until > self._now() else None
            outcome = outcome or await self._standard.call(request)
            written.append(isinstance(outcome, Entry))
            return outcome

    # A batch

    def _may_batch(self, request: PendingRequest) -> bool:
        """A program's own key is never stored, so nobody could collect a batch that it paid for."""
        plan, requester = request.plan, request.requester
        if requester.caller or request.terms.stands_in:
            return False
        left_s = due_at(plan, requester) - self._now()
        return has_time(self._provider, left_s) and suits_a_batch(plan, self._settings)

    async def _defer(self, request: PendingRequest) -> Parked | LookAgain | Requeue | None:
        """It waits for a server that is away, since its line may be in a batch already."""
        due = due_at(request.plan, request.requester)
        try:
            if joined := await self.deferrer.join_twin(request, due):
                return joined
            if request.requester.cheapest != "batch":  # it may share a line, but gets no new one
                return None
            dollars = await self._price_in_batch(request)
            return Parked() if dollars and await self.deferrer.add(request, due, dollars) else None
        except CacheCommandError:
            return None
        except (CacheDown, BrokerDown):
            async with self._services.until_drain.wait():
                await asyncio.sleep(1)
            return Requeue()

    async def _price_in_batch(self, request: PendingRequest) -> tuple[float, float] | None:
        """What it is likely to cost, and the most. None if it should not go into a batch."""
        plan, dollars = request.plan, (0.0, 0.0)
        if self.workplace.budgets.apply_to(plan.team, request.requester.job):
            need = await self._standard.need_of(plan, priced=True, tier="batch")
            if need.price is None:
                return None
            dollars = (need.price, need.most)
        cache = prompt_cache.cache_for(plan)
        if cache and not cache.in_batches and (shared := self._sharing(request).prefix):
            output = min(plan.api.output_limit(plan.parameters) or _USUAL_OUTPUT, _USUAL_OUTPUT)
            guess = Guess(estimate_tokens(plan.upstream_body()), output)
            price_of = (await self._services.prices.load()).price_of
            tier: Tier = "flex" if has_flex(plan) else "standard"
            ways = (guess._replace(cached=shared.tokens, tier=tier), guess._replace(tier="batch"))
            live, batch = (price_of(self._provider, plan.model, each) or 0 for each in ways)
            return None if live < batch else dollars
        return dollars

    # Flex

    def _flex_until(self, request: PendingRequest) -> float:
        """A request that asks for flex itself never steps up."""
        plan, requester = request.plan, request.requester
        if tier := plan.api.tier_of(plan.parameters):
            return math.inf if tier == "flex" else 0
        if not (plan.within_s and has_flex(plan)) or plan.api.free:
            return 0
        if requester.cheapest == "standard" or self._no_flex_until.get(plan.model, 0) > self._now():
            return 0
        return step_up_at(plan, requester)

    async def _by_flex(self, request: PendingRequest, until: float) -> CallOutcome | None:
        """None if it is to step up. Meanwhile the worker takes other requests in its place."""
        terms, loop = request.terms, asyncio.get_running_loop()

        def step_up() -> None:
            if not (request.stream.has_begun or terms.cancellation.answered):
                scope.reschedule(0)

        async with AsyncExitStack() as stack:
            if request.requester.blocks_queue:
                stack.enter_context(self._standard.twins.making_room())
            if until == math.inf:
                return await self._flex_caller().call(request)
            stack.callback(loop.call_later(until - self._now(), step_up).cancel)
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as scope:
                    if outcome := await self._try_flex(request):
                        return outcome
        terms.cancellation.after_failure()
        terms.deadline.ends_at = math.inf
        return Requeue() if request.patience_s(self._now()) <= 0 else None

    async def _try_flex(self, request: PendingRequest) -> CallOutcome | None:
        """Until it is answered, or fails for more than a lack of room."""
        while True:
            outcome = await self._flex_caller().call(request)
            if request.stream.has_begun or isinstance(outcome, Entry | Requeue | OverQuota):
                return outcome
            if not isinstance(outcome, FailedCall):
                return None
            if (error := outcome.error).code not in (Code.RATE_LIMITED, Code.PROVIDER_ERROR):
                if error.code == Code.PROVIDER_REJECTED and _SAYS_NO_FLEX.search(error.message):
                    latest = dict(list(self._no_flex_until.items())[-100:])
                    self._no_flex_until = latest | {request.plan.model: self._now() + _NO_FLEX_S}
                return None
            request.terms.deadline.ends_at = math.inf
            async with self._services.until_drain.wait():
                await asyncio.sleep(_FLEX_AGAIN_S)

    def _flex_caller(self) -> ProviderCaller:
        """It has slots, limits and health of its own, so that flex holds back no standard call."""
        if self._flex is None:
            keyring = self._standard.keyring
            self._flex = ProviderCaller(
                self._name, self._settings, keyring, self._services, flex=True
            )
            self._flex.throttle.fallbacks_paused = lambda: False
            self._tasks.start(self._flex.throttle.run())
        return self._flex

    # The prompt cache

    def _sharing(self, request: PendingRequest) -> Sharing:
        """It counts as one sighting, however often it is asked."""
        plan = request.plan
        if request.sharing is None:
            request.sharing = Sharing()
            if cache := prompt_cache.cache_for(plan):
                prefixes = prompt_cache.prefixes_of(plan, plan.upstream_body(), cache)
                if prompt_cache.has_own_markers(plan):
                    request.sharing = Sharing(next((e for e in prefixes if e.marked), None))
                else:
                    seen = self._sightings.note(plan, prefixes, self._now())
                    request.sharing = seen if cache.marker else Sharing(seen.prefix)
                    if not (cache.automatic or seen.marks):
                        request.sharing = Sharing()
        return request.sharing

    @asynccontextmanager
    async def _prefix_written(self, request: PendingRequest) -> AsyncIterator[list[bool]]:
        """Mark what a request shares. If it can wait, another may be writing that first."""
        plan, requester = request.plan, request.requester
        cache = prompt_cache.cache_for(plan) if self._provider.prompt_cache else None
        can_wait = bool(plan.within_s or (requester.job and not requester.caller))
        # Where the cache is automatic, a conversation gains more from that than from markers.
        if cache and (can_wait or not cache.automatic):
            prefix, request.marks = self._sharing(request)
            if prefix and can_wait and await self._leads(request, prefix):
                async with self._warming.writing(plan.namespace, prefix, LIFE_S) as written:
                    yield written
                return
        yield []

    async def _leads(self, request: PendingRequest, prefix: prompt_cache.Prefix) -> bool:
        plan, at = request.plan, (request.plan.namespace, prefix, LIFE_S)
        if self._warming.is_warm(*at):
            return False
        left_s = (due_at(plan, request.requester) if plan.within_s else plan.deadline) - self._now()
        with self._standard.twins.making_room(), suppress(TimeoutError):
            async with asyncio.timeout(min(_WARMING_S, left_s / 3)):
                return await self._warming.wait_for_turn(*at)
        return False
