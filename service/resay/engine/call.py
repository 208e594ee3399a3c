"""Step 4: one call to a provider. Choose the endpoints, wait for admission, and make the tries."""

import asyncio
import functools
import itertools
import math
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from resay.backends.providers.auth import Caller, Keyring
from resay.backends.providers.failures import FAILURE_CODES, FailedTry
from resay.backends.providers.guess import Guess, estimate_tokens
from resay.backends.providers.http import ProviderClient, Reply, Try
from resay.backends.providers.prices import Prices
from resay.backends.providers.streams import StreamListener
from resay.backends.store.base import Store
from resay.backends.store.entries import Entry, FailedCall
from resay.backends.store.pins import Pins
from resay.core import jsontext
from resay.core.clock import Clock
from resay.core.errors import Code
from resay.core.jsontext import Json
from resay.core.network import Network
from resay.core.settings import FIRST_ENDPOINT, Settings, endpoints_of
from resay.core.tasks import Interruptible
from resay.core.telemetry.logs import Logger
from resay.core.telemetry.metrics import Metrics
from resay.core.telemetry.traces import Tracer
from resay.engine import prompt_cache, retries
from resay.engine.affinity import Placement, Placer
from resay.engine.hangs import Hangs, Watch, left_hanging
from resay.engine.lease import Twins
from resay.engine.limits import state
from resay.engine.limits.admission import (
    AdmissionRequest,
    NotAdmitted,
    Requeue,
    Throttle,
    Unavailable,
)
from resay.engine.limits.learning import TryReport
from resay.engine.limits.ledger import Need, Reservation, Settlement
from resay.engine.limits.quota import OverQuota, Quota, Quotas
from resay.engine.limits.schedule import WaitQueueKey
from resay.engine.limits.shared import SharedState
from resay.engine.limits.tickets import Estimate, Ticket, Tokens
from resay.engine.pending import PendingRequest
from resay.engine.plan import Plan
from resay.engine.results import echo_of
from resay.engine.retries import RetryState
from resay.engine.workload import Silence
from resay.protocol import redaction
from resay.protocol.apis.base import PROVIDER_TOOLS
from resay.protocol.messages import Error, Tier, Usage
from resay.protocol.redaction import KnownSecrets

log = Logger(__name__)

NotCalled = NotAdmitted | OverQuota
CallOutcome = Entry | FailedCall | NotCalled

_LARGE = 1 << 20  # a larger body is decoded again after the call, and not held through it
# The most that a request is taken to use, if it does not say, when its cost is reserved.
_MOST_OUTPUT = 128_000  # tokens
_MOST_SEARCHES = 20
_EXTRA_PLACES, _MOST_EXTRAS = 256, 16


@dataclass
class CallServices:
    """What the calls to all providers share."""

    store: Store
    pins: Pins
    quotas: Quotas
    prices: Prices
    secrets: KnownSecrets
    metrics: Metrics
    tracer: Tracer
    until_drain: Interruptible
    clock: Clock
    program: Network | None
    # Is told the provider, the team, the model and the dollars of answers that came too late.
    on_unclaimed: Callable[[str, str, str, float], None]


class _Call:
    """One call, over all its tries."""

    def __init__(
        self, request: PendingRequest, placement: Placement, tries: RetryState, number: int
    ) -> None:
        self.request = request
        self.placement = placement
        self.tries = tries
        self.rank = (-request.requester.priority, request.requester.arrived_at, number)
        self.estimate: Estimate = functools.cache(functools.partial(_estimate, request.plan))
        self.blocks_queue = request.requester.blocks_queue
        self.trying = False  # whether a try is under way
        # These are set at its first try.
        self.begun_at = 0.0
        self.encoded = b""
        self.decoded: Json | None = None

    def admission_request(self) -> AdmissionRequest:
        request, tries = self.request, self.tries
        line = WaitQueueKey.of(request.plan.limited_as, tries.allowed, request.plan.team)
        return AdmissionRequest(
            line._replace(home=self.placement.home, failed=tries.failed),
            self.rank,
            tries.allowed,
            self.estimate,
            may_leave=tries.only_limited,
            may_move=not tries.billed,
            blocks_queue=self.blocks_queue,
            has_fallback=request.terms.has_fallback,
            no_wait=request.requester.no_wait,
        )


class ProviderCaller:
    """Makes the calls to one provider. Its methods follow one call, from top to bottom."""

    def __init__(
        self,
        name: str,
        settings: Settings,
        keyring: Keyring,
        services: CallServices,
        *,
        flex: bool = False,
    ) -> None:
        self._name, self._provider = name, settings.providers[name]
        self._settings, self.keyring, self._services = settings, keyring, services
        self._now, self._monotonic = services.clock
        self._is_flex, limited_as = flex, f"{name} flex" if flex else name
        shared = SharedState(services.store.limits, limited_as, state.FORMAT, services.clock)
        weights = {team: each.share for team, each in settings.teams.items()}
        self.throttle = Throttle(name, keyring, shared, weights)
        self.twins = Twins(services.until_drain)
        stands_in = any(
            to.provider == name for each in settings.providers.values() for to in each.fallbacks
        )
        self.placer = Placer(endpoints_of(self._provider), services.pins, is_fallback=stands_in)
        self.silence = Silence(self._monotonic)
        self._hangs = Hangs(self.throttle)
        self._clients: dict[str, ProviderClient] = {}  # each is opened at its first try
        self._numbers = itertools.count()
        self._has_answered = False
        metrics = services.metrics
        self._in_flight = metrics.in_flight.labels(name)
        self._seconds = metrics.call_seconds.labels(name)
        self._retries = metrics.retries.labels(name)
        self._tries = {
            each.name: metrics.endpoint_tries.labels(name, each.name) for each in keyring.usable
        }
        self._errors = {code: metrics.provider_errors.labels(name, code) for code in FAILURE_CODES}

    def places(self) -> list[int]:
        """How many misses to take from a queue at once, as parts that can be changed separately.

        They are enough to fill each slot as it frees, and more would hoard what other workers could
        do. A twin that waits for another's call uses no slot, so more are taken in its place.
        """
        if self.throttle.stopped or self._services.until_drain.closed:
            return []
        concurrency = self.throttle.concurrency
        extras = math.ceil((self.twins.waiting - concurrency) / _EXTRA_PLACES)
        return [2 * concurrency, *[_EXTRA_PLACES] * min(extras, _MOST_EXTRAS)]

    def is_up(self, model: str) -> bool:
        return self.throttle.any_up(model, self.throttle.targets)

    async def close(self) -> None:
        await self._hangs.left_open.cancel()
        for client in self._clients.values():
            await client.close()

    async def call(self, request: PendingRequest) -> CallOutcome:
        """Raises Interrupted if a wait ends early."""
        placement, missing = await self.placer.place(request.plan), self.keyring.missing
        if self._lends_key(request):
            placement = Placement([FIRST_ENDPOINT])
        if not (allowed := [name for name in placement.preference if name not in missing]):
            why = missing[placement.preference[0]]
            return FailedCall(Error.of(Code.NO_API_KEY, why), self._now())
        tries = RetryState(allowed, self._provider.max_tries)
        call, job = _Call(request, placement, tries, next(self._numbers)), request.requester.job
        call.blocks_queue &= not self._is_flex
        if request.plan.team in self._services.quotas.teams or (job and job.max_cost is not None):
            return await self._within_quotas(call)
        return await self._try_until_done(call)

    async def _within_quotas(self, call: _Call) -> CallOutcome:
        """The quotas come first, so that a request that waits for one holds no slot."""
        request, quotas, job = call.request, self._services.quotas, call.request.requester.job
        team = quotas.teams.get(request.plan.team)
        priced = bool(job or (team and team.limits.budget_usd is not None))
        need = await self.need_of(request.plan, priced=priced)
        waits = (
            (quotas.of_job(job), self.twins.waiting_for_others),
            (team, self._services.until_drain.wait),
        )
        outcome: CallOutcome | None = None
        reserved: dict[Quota, Reservation] = {}
        try:
            for quota, waiting in waits:
                if quota is None:
                    continue
                async with waiting(request.patience_s(self._now())):
                    verdict = await quota.reserve(need, call.rank)
                if isinstance(verdict, OverQuota):
                    return verdict if verdict.of_job else FailedCall(verdict.error, self._now())
                reserved[quota] = verdict
            outcome = await self._try_until_done(call)
        finally:
            told = [quota.settle(_settled(each, call, outcome)) for quota, each in reserved.items()]
        await asyncio.gather(*told)
        return outcome

    async def need_of(self, plan: Plan, *, priced: bool, tier: Tier = "standard") -> Need:
        api, tokens = plan.api, _estimate(plan, metered=False)
        model = f"{plan.provider}'s {plan.limited_as[:200]}"
        if api.free or not priced:
            return Need(model, sum(tokens), 0 if api.free else None)
        prices = await self._services.prices.load()
        price_of = functools.partial(prices.price_of, self._provider, plan.model)
        context = api.price_context(plan.parameters)
        searches = _MOST_SEARCHES * (api.bypass(plan.parameters) is not None)
        worst = (2 * tokens.input, tokens.output or _MOST_OUTPUT * api.generates)
        tier = "flex" if self._is_flex else tier
        likely = price_of(Guess(*tokens, tier, context=context))
        most = price_of(Guess(*worst, tier, searches=searches, context=context))
        return Need(model, sum(tokens), likely, most or 0)

    async def _try_until_done(self, call: _Call) -> CallOutcome:
        request = call.request
        while isinstance(ticket := await self._admit(call), Ticket):
            try:
                await request.terms.cancellation.before_try(self._now())
                if not call.tries.made:
                    if not request.requester.is_waiting():
                        return Requeue()
                    self._begin(call)
                if isinstance(outcome := await self._try(call, ticket), Entry):
                    return outcome
                if ended := await self._back_off(call, ticket, outcome):
                    return ended
            finally:
                self.throttle.release(ticket)
        return ticket

    async def _admit(self, call: _Call) -> Ticket | NotAdmitted | FailedCall:
        request, until_drain = call.request, self._services.until_drain
        if not call.tries.made:
            async with until_drain.wait(request.patience_s(self._now())):
                return await self.throttle.admit(call.admission_request())
        async with until_drain.wait(request.plan.deadline - self._now()):
            with suppress(TimeoutError):
                async with asyncio.timeout(self._left_s(request)):
                    return await self.throttle.admit(call.admission_request())
        return call.tries.given_up(call.begun_at)

    def _begin(self, call: _Call) -> None:
        request, plan = call.request, call.request.plan
        call.begun_at, request.begun = self._now(), self._monotonic()
        request.terms.deadline.begin(request.begun)
        prompt_cache.mark(plan, body := plan.upstream_body(), request.marks)
        if self._is_flex and not plan.api.tier_of(body):
            body[plan.api.tier_field] = "flex"
        sent = plan.api.as_sent(body, with_usage=self._asks_for_usage(plan))
        call.encoded = jsontext.encode(plan.api.fields_for(plan.headers) | sent)
        call.decoded = body if len(plan.raw) < _LARGE else None

    async def _try(self, call: _Call, ticket: Ticket) -> Entry | FailedTry:
        request, endpoint, began = call.request, ticket.target.name, self._monotonic()
        left_s, watch = self._left_s(request), Watch(request.stream, self.silence.end)

        def has_elsewhere() -> bool:
            return self._other_is_up(call, ticket) or request.terms.fallback_is_up()

        self._tries[endpoint].inc()
        if call.tries.made:
            self._retries.inc()
        elsewhere = has_elsewhere if request.terms.has_fallback or call.tries.allowed[1:] else None
        call.trying, work = True, self._send(call, endpoint, left_s, watch)
        outcome = await self._hangs.oversee(work, watch, request.plan, ticket, left_s, elsewhere)
        call.trying = False
        if outcome is None:
            outcome = left_hanging(self._name, self._monotonic() - began)
        if isinstance(outcome, FailedTry):
            self._errors[outcome.code].inc()
            facts = {"endpoint": endpoint, "error": outcome.code, "status": outcome.http_status}
            log.warning("try failed", provider=self._name, **facts)
            request.memory.release()
            return retries.judged_by_size(outcome, call.estimate)
        (entry, report), self._has_answered = outcome, True
        request.terms.cancellation.after_answer()
        self.throttle.report(ticket, report)
        await self.placer.remember(request.plan, call.placement, endpoint, entry)
        return entry

    async def _send(
        self, call: _Call, endpoint: str, left_s: float, listener: StreamListener
    ) -> tuple[Entry, TryReport] | FailedTry:
        request, plan, api = call.request, call.request.plan, call.request.plan.api
        tracer, prices = self._services.tracer, self._services.prices.load()
        secrets, caller = self.keyring.secrets[endpoint], self._caller_of(request)
        self._services.secrets.learn(secrets.values)  # a key file may have changed
        secrets, query = caller.sent_to(self.keyring, endpoint) if caller else (secrets, "")
        sign_in = self.keyring.sign_ins.get(endpoint)
        if caller and caller.lends_key(self.keyring):
            sign_in = caller.sign_in
        assembler = api.assembler(plan.parameters, asked_for_usage=self._asks_for_usage(plan))
        with tracer.span(f"{api.operation} {plan.model[:100]}", "CLIENT"):
            headers = (caller.headers if caller else {}) | plan.sent_headers | tracer.headers()
            attempt = Try(
                api,
                secrets,
                sign_in,
                headers,
                query,
                call.encoded,
                plan.parameters,
                assembler,
                listener,
                request.memory,
            )
            with self._in_flight.track_inprogress(), self._seconds.time(), self.silence:
                reply = await self.client(endpoint).call(attempt, left_s)
            if not isinstance(reply, FailedTry) or reply.http_status:
                self.silence.end()
            if isinstance(reply, FailedTry):
                tracer.note(_span_attributes(plan, reply))
                # A caller's own key says nothing of the endpoint, nor of the next caller's.
                return replace(reply, account_fault=None) if self._lends_key(request) else reply
            usage_of = (await prices).usage_of
            usage = usage_of(self._provider, api, plan.model, reply.answer, "standard")
            if tracer.on:
                tracer.note(_span_attributes(plan, usage))
        entry = entry_of(request, call.decoded, call.begun_at, reply, usage, self._services)
        entry.habit = assembler.habit if assembler else None
        unmetered = api.unmetered_tokens(reply.answer)
        return entry, retries.report_of_answer(usage, unmetered, reply.allowances)

    async def _back_off(
        self, call: _Call, ticket: Ticket, failure: FailedTry
    ) -> FailedCall | Unavailable | None:
        """Wait for the next try, or give the call's end.

        It keeps its slot while it waits, so that an outage begins no more requests.
        """
        request, repeated = call.request, call.tries.keeps_failing
        report = retries.report_of_failure(failure, self._provider.deadline_s, repeated=repeated)
        if report.verdict == "unreachable" and self._is_likely_misconfigured(call):
            report = report._replace(verdict="unknown")  # so that no request waits out an outage
        to_fallback = failure.left_after_s and not self._other_is_up(call, ticket)
        feedback = await self.throttle.report(ticket, report)
        waited_s = self._now() - request.requester.arrived_at
        wait_s = call.tries.after(
            failure,
            ticket.target.name,
            others_get_through=retries.others_get_through(feedback, waited_s),
            any_up=functools.partial(self.throttle.any_up, ticket.model),
            left_s=self._left_s(request),
            jitter=random.random(),
        )
        if not failure.relayed:
            request.terms.cancellation.after_failure()
        if to_fallback and request.terms.has_fallback:
            return Unavailable(hung=True)
        if wait_s is None:
            may_be_at_fault = feedback.among_first_few and not failure.blameless
            if report.cause and not (may_be_at_fault or failure.relayed):
                return Unavailable(report.cause)
            return call.tries.given_up(call.begun_at)
        async with self._services.until_drain.wait(request.plan.deadline - self._now()):
            await asyncio.sleep(wait_s)
        return None

    def _is_likely_misconfigured(self, call: _Call) -> bool:
        """Whether a program has never reached this provider, and has no other way to go."""
        has_way_out = call.request.terms.has_fallback or call.tries.allowed[1:]
        return call.request.requester.caller is not None and not (self._has_answered or has_way_out)

    def _other_is_up(self, call: _Call, ticket: Ticket) -> bool:
        return self.throttle.any_up(ticket.model, call.tries.others_than(ticket.target.name))

    def _left_s(self, request: PendingRequest) -> float:
        ends_at = min(request.begun + self._provider.deadline_s, request.terms.deadline.ends_at)
        return ends_at - self._monotonic()

    def _caller_of(self, request: PendingRequest) -> Caller | None:
        """What a program sent goes only where the program meant it to go."""
        caller = request.requester.caller
        return caller if caller and caller.provider == self._name else None

    def _lends_key(self, request: PendingRequest) -> bool:
        caller = self._caller_of(request)
        return caller is not None and caller.lends_key(self.keyring)

    def _asks_for_usage(self, plan: Plan) -> bool:
        return plan.streams and self._provider.stream_usage

    def client(self, endpoint: str) -> ProviderClient:
        if endpoint not in self._clients:
            access = next(each.settings for each in self.keyring.usable if each.name == endpoint)
            shown = (
                f"{self._name} (endpoint {endpoint})" if self._provider.endpoints else self._name
            )
            most, services = self._settings.max_result_bytes, self._services
            self._clients[endpoint] = ProviderClient(
                shown, access, most, services.clock, services.program
            )
        return self._clients[endpoint]


def entry_of(
    request: PendingRequest,
    sent: Json | None,
    begun_at: float,
    reply: Reply,
    usage: Usage,
    services: CallServices,
) -> Entry:
    plan, api, answer = request.plan, request.plan.api, reply.answer
    flaw = api.uncacheable_reason(sent or plan.upstream_body(), answer)
    perishable = api.used_provider_tools(answer)
    if perishable and not (flaw or plan.policy.ttl_s):
        flaw = PROVIDER_TOOLS.reason
    credentials = (*services.secrets.tokens, *redaction.in_fields(plan.parameters))
    body, masks = redaction.mask(jsontext.encode(answer), plan.raw, credentials)
    return Entry(
        answer_id=request.answer_id,
        api=api.name,
        model=plan.model,
        body=body,
        begun_at=begun_at,
        stored_at=services.clock.now(),
        usage=usage,
        has_calls=bool(api.calls(answer)),
        echo=echo_of(plan),
        flaw=flaw,
        payer=plan.id,
        request_id=reply.request_id,
        perishable=perishable,
        masks=masks,
        users=plan.users,
    )


def _settled(reservation: Reservation, call: _Call, outcome: CallOutcome | None) -> Settlement:
    billed = call.tries.billed + call.trying  # one that was cut short
    if not isinstance(outcome, Entry):
        tried = bool(billed or not call.tries.only_limited)
        return Settlement(reservation, tried, None if billed else 0, billed_tries=billed)
    usage = outcome.usage or Usage()
    tokens = usage.input_tokens + usage.output_tokens or None
    return Settlement(reservation, True, tokens, usage.cost_usd, answered=True, billed_tries=billed)


def _estimate(plan: Plan, *, metered: bool = True) -> Tokens:
    if plan.api.free:
        return Tokens(0, 0)
    body = plan.upstream_body()
    text = estimate_tokens(plan.api.metered_part(body) if metered else body)
    return Tokens(text, plan.api.output_limit(plan.parameters))


def _span_attributes(plan: Plan, outcome: Usage | FailedTry) -> Json:
    asked: Json = {
        "gen_ai.operation.name": plan.api.operation,
        "gen_ai.provider.name": plan.provider,
        "gen_ai.request.model": plan.model[:100],
    }
    if isinstance(outcome, FailedTry):
        return asked | {
            "error.type": outcome.code.value,
            "http.response.status_code": outcome.http_status,
        }
    return asked | {
        "gen_ai.usage.input_tokens": outcome.input_tokens,
        "gen_ai.usage.output_tokens": outcome.output_tokens,
    }
