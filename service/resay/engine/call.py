"""One try at a provider, from a planned request to an entry, with its metrics and its span."""

import asyncio
import functools
import itertools
import random
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from resay.backends.providers import failures
from resay.backends.providers import prices as estimates
from resay.backends.providers.allowances import Allowance
from resay.backends.providers.auth import Keyring
from resay.backends.providers.failures import FailedTry
from resay.backends.providers.http import ProviderClient, Reply, Try
from resay.backends.providers.prices import Prices
from resay.backends.providers.streams import StreamListener
from resay.backends.store.entries import Entry, FailedCall
from resay.core import jsontext
from resay.core.clock import Clock
from resay.core.errors import Code
from resay.core.jsontext import Json
from resay.core.settings import FIRST_ENDPOINT, Provider, Secrets
from resay.core.tasks import Interrupted, Interruptible
from resay.core.telemetry.logs import Logger
from resay.core.telemetry.metrics import Metrics
from resay.core.telemetry.traces import Tracer
from resay.engine import retries as rules
from resay.engine.affinity import Placement, Placer
from resay.engine.hangs import Hangs, Watch
from resay.engine.lease import Twins
from resay.engine.limits.admission import AdmissionRequest, Throttle, Unavailable
from resay.engine.limits.ledger import Need, Reservation, Settlement
from resay.engine.limits.quota import Denied, Quota, Quotas
from resay.engine.limits.schedule import WaitQueueKey
from resay.engine.limits.tickets import Estimate, Ticket, Tokens
from resay.engine.pending import PendingRequest
from resay.engine.plan import Plan
from resay.engine.results import echo_of
from resay.engine.retries import RetryState
from resay.protocol import redaction
from resay.protocol.apis.base import PROVIDER_TOOLS
from resay.protocol.messages import Error, Usage
from resay.protocol.redaction import KnownSecrets

log = Logger(__name__)

_LARGE = 1 << 20

# What a request may use, for all that it says, when the most that it can cost is reserved.
_MOST_OUTPUT = 128_000  # tokens
_MOST_SEARCHES = 20


class Prepared(NamedTuple):
    """What all tries of one call share."""

    encoded: bytes
    decoded: Json | None  # a large body is decoded again after the call, and not held through it
    begun_at: float


class Answer(NamedTuple):
    entry: Entry
    allowances: dict[str, Allowance]
    unmetered_tokens: int


class Trier:
    def __init__(
        self,
        name: str,
        provider: Provider,
        clients: Mapping[str, ProviderClient],
        keyring: Keyring,
        known: KnownSecrets,
        prices: Prices,
        metrics: Metrics,
        tracer: Tracer,
        clock: Clock,
    ) -> None:
        self._name = name
        self._provider = provider
        self._clients = clients
        self._keyring = keyring
        self._known = known
        self._prices = prices
        self._tracer = tracer
        self._now = clock.now
        self._in_flight = metrics.in_flight.labels(name)
        self._seconds = metrics.call_seconds.labels(name)
        self._retries = metrics.retries.labels(name)
        self._tries = {each: metrics.endpoint_tries.labels(name, each) for each in clients}
        self._errors = {
            code: metrics.provider_errors.labels(name, code) for code in failures.FAILURE_CODES
        }

    def prepare(self, plan: Plan) -> Prepared:
        decoded = plan.upstream_body()
        sent = plan.api.as_sent(decoded, with_usage=self._asks_for_usage(plan))
        kept = decoded if len(plan.raw) < _LARGE else None
        return Prepared(jsontext.encode(sent), kept, self._now())

    async def try_once(
        self,
        request: PendingRequest,
        call: Prepared,
        endpoint: str,
        left_s: float,
        listener: StreamListener,
        *,
        again: bool,
    ) -> Answer | FailedTry:
        self._tries[endpoint].inc()
        if again:
            self._retries.inc()
        plan, tracer = request.plan, self._tracer
        with tracer.span(f"{plan.api.operation} {plan.model[:100]}", "CLIENT"):
            outcome = await self._send(request, call, endpoint, left_s, listener)
            if tracer.on:
                tracer.note(_span_attributes(plan, outcome))
        return self._noted(endpoint, outcome) if isinstance(outcome, FailedTry) else outcome

    def left_hanging(self, endpoint: str, silent_s: float) -> FailedTry:
        why = f"The provider {self._name} sent nothing for {silent_s:.0f} s"
        failure = FailedTry(
            Code.PROVIDER_TIMEOUT, why, "billed", stalled=True, left_after_s=silent_s
        )
        return self._noted(endpoint, failure)

    def _noted(self, endpoint: str, failure: FailedTry) -> FailedTry:
        self._errors[failure.code].inc()
        facts = {"endpoint": endpoint, "error": failure.code, "status": failure.http_status}
        log.warning("try failed", provider=self._name, **facts)
        return failure

    async def _send(
        self,
        request: PendingRequest,
        call: Prepared,
        endpoint: str,
        left_s: float,
        listener: StreamListener,
    ) -> Answer | FailedTry:
        plan, api, prices = request.plan, request.plan.api, self._prices.load()
        secrets = self._secrets(request, endpoint)
        self._known.learn(secrets.values)  # a key file may have changed
        assembler = api.assembler(plan.parameters, asked_for_usage=self._asks_for_usage(plan))
        sent = (plan.headers | self._tracer.headers(), call.encoded, plan.parameters)
        attempt = Try(api, secrets, *sent, assembler, listener, request.memory)
        with self._in_flight.track_inprogress(), self._seconds.time():
            reply = await self._clients[endpoint].call(attempt, left_s)
        if isinstance(reply, FailedTry):
            # A caller's own key says nothing of the endpoint, nor of the next caller's.
            lent = secrets.api_key == "" and secrets != self._keyring.secrets[endpoint]
            return replace(reply, account_fault=None) if lent else reply
        usage = (await prices).usage_of(self._provider, api, plan.model, reply.answer)
        entry = self._entry(request, call, reply, usage, assembler.habit if assembler else None)
        return Answer(entry, reply.allowances, api.unmetered_tokens(reply.answer))

    def _secrets(self, request: PendingRequest, endpoint: str) -> Secrets:
        """A caller's key goes only where the caller meant it to go."""
        own, sent = self._keyring.secrets[endpoint], request.requester.credentials
        meant = self._name == request.plan.api.default_provider and endpoint == FIRST_ENDPOINT
        return own.or_callers(sent) if sent and meant else own

    def _asks_for_usage(self, plan: Plan) -> bool:
        return plan.streams and self._provider.stream_usage

    def _entry(
        self, request: PendingRequest, call: Prepared, reply: Reply, usage: Usage, habit: str | None
    ) -> Entry:
        plan, api, answer = request.plan, request.plan.api, reply.answer
        flaw = api.uncacheable_reason(call.decoded or plan.upstream_body(), answer)
        perishable = api.used_provider_tools(answer)
        if perishable and not (flaw or plan.policy.ttl_s):
            flaw = PROVIDER_TOOLS.reason
        credentials = (*self._known.tokens, *redaction.in_fields(plan.parameters))
        body, masks = redaction.mask(jsontext.encode(answer), plan.raw, credentials)
        return Entry(
            answer_id=request.answer_id,
            api=api.name,
            model=plan.model,
            body=body,
            begun_at=call.begun_at,
            stored_at=self._now(),
            usage=usage,
            has_calls=bool(api.calls(answer)),
            echo=echo_of(plan),
            flaw=flaw,
            habit=habit,
            payer=plan.id,
            request_id=reply.request_id,
            perishable=perishable,
            masks=masks,
        )


def _span_attributes(plan: Plan, outcome: Answer | FailedTry) -> Json:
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
    usage = outcome.entry.usage or Usage()
    return asked | {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
    }


class _Call:
    def __init__(
        self, request: PendingRequest, placement: Placement, tries: RetryState, number: int
    ) -> None:
        self.request = request
        self.placement = placement
        self.tries = tries
        self.trying = False  # whether a try is under way
        self.rank = (-request.requester.priority, request.requester.arrived_at, number)
        self.estimate: Estimate = functools.cache(functools.partial(_estimate, request.plan))

    def ask(self) -> AdmissionRequest:
        request, tries = self.request, self.tries
        line = WaitQueueKey.of(request.plan.limited_as, tries.allowed, request.plan.team)
        return AdmissionRequest(
            line._replace(home=self.placement.home, failed=tries.failed),
            self.rank,
            tries.allowed,
            self.estimate,
            may_leave=tries.only_limited,
            may_move=not tries.billed,
            blocks_queue=request.requester.blocks_queue,
            has_fallback=request.terms.has_fallback,
            no_wait=request.requester.no_wait,
        )


class Admission(NamedTuple):
    throttle: Throttle
    quotas: Quotas
    twins: Twins
    prices: Prices
    hangs: Hangs


class Caller:
    """`missing_keys` says why an endpoint cannot be called at all, for each that cannot."""

    def __init__(
        self,
        provider: Provider,
        missing_keys: Mapping[str, str],
        placer: Placer,
        admission: Admission,
        trier: Trier,
        until_drain: Interruptible,
        clock: Clock,
    ) -> None:
        self._provider = provider
        self._missing_keys = missing_keys
        self._placer = placer
        self._throttle, self._quotas, self._twins, self._prices, self._hangs = admission
        self._trier = trier
        self._until_drain = until_drain
        self._now, self._monotonic = clock
        self._numbers = itertools.count()

    async def call(self, request: PendingRequest) -> Entry | FailedCall:
        """Raises Interrupted if the request cannot go on now, or has expired."""
        placement = await self._placer.place(request.plan)
        allowed = [name for name in placement.preference if name not in self._missing_keys]
        if not allowed:
            why = self._missing_keys[placement.preference[0]]
            return FailedCall(Error.of(Code.NO_API_KEY, why), self._now())
        tries = RetryState(allowed, self._provider.max_tries)
        call = _Call(request, placement, tries, next(self._numbers))
        quotas, job = self._quotas, request.requester.job
        if request.plan.team in quotas.teams or (job and job.max_cost is not None):
            return await self._call_within_quotas(call)
        return await self._admit_and_try(call)

    async def _call_within_quotas(self, call: _Call) -> Entry | FailedCall:
        """The quotas come first, so that a request that waits for one holds no slot."""
        request, outcome, reserved = call.request, None, dict[Quota, Reservation]()
        team, job = self._quotas.teams.get(request.plan.team), request.requester.job
        priced = bool(job or (team and team.limits.budget_usd is not None))
        need = await self._need_of(call, priced=priced)
        try:
            if cap := self._quotas.of_job(job):
                async with self._twins.waiting_for_others(request.patience_s(self._now())):
                    reserved[cap] = await cap.reserve(need, call.rank)
            if team:
                async with self._until_drain.wait(request.patience_s(self._now())):
                    reserved[team] = await team.reserve(need, call.rank)
            outcome = await self._admit_and_try(call)
        except Denied as denied:
            outcome = FailedCall(denied.error, self._now())
        finally:
            told = [quota.settle(_settled(each, call, outcome)) for quota, each in reserved.items()]
        await asyncio.gather(*told)
        return outcome

    async def _need_of(self, call: _Call, *, priced: bool) -> Need:
        plan, tokens = call.request.plan, _estimate(call.request.plan, metered=False)
        model, api = f"{plan.provider}'s {plan.limited_as[:200]}", plan.api
        if api.free or not priced:
            return Need(model, sum(tokens), 0 if api.free else None)
        price_of = functools.partial(
            (await self._prices.load()).price_of, self._provider, plan.model
        )
        tier = api.price_context(plan.parameters)
        searches = _MOST_SEARCHES * (api.bypass(plan.parameters) is not None)
        worst = (2 * tokens.input, tokens.output or _MOST_OUTPUT * api.generates)
        likely, most = price_of(tokens, tier, 0), price_of(worst, tier, searches)
        return Need(model, sum(tokens), likely, most or 0)

    async def _admit_and_try(self, call: _Call) -> Entry | FailedCall:
        async with self._until_drain.wait(call.request.patience_s(self._now())):
            ticket = await self._throttle.admit(call.ask())
        return await self._try_until_done(call, ticket)

    async def _try_until_done(self, call: _Call, ticket: Ticket) -> Entry | FailedCall:
        request, prepared = call.request, None
        while True:
            try:
                await request.requester.cancellation.before_try(self._now())
                prepared = prepared or self._begin(request)
                outcome = await self._try(call, prepared, ticket)
                if isinstance(outcome, Entry):
                    return outcome
                again = await self._ready_to_retry(call, ticket, outcome)
            finally:
                self._throttle.release(ticket)
            if not (again and (admitted := await self._admit_again(call))):
                return call.tries.given_up(prepared.begun_at)
            ticket = admitted

    def _begin(self, request: PendingRequest) -> Prepared:
        if not request.requester.waiting:
            raise Interrupted
        request.begun = self._monotonic()
        request.terms.deadline.begin(request.begun)
        return self._trier.prepare(request.plan)

    async def _try(self, call: _Call, prepared: Prepared, ticket: Ticket) -> Entry | FailedTry:
        request, endpoint, again = call.request, ticket.target.name, call.tries.made > 0
        left_s, watch = self._left_s(request), Watch(request.stream)

        def has_elsewhere() -> bool:
            return self._other_is_up(call, ticket) or request.terms.fallback_is_up()

        call.trying, began = True, self._monotonic()
        work = self._trier.try_once(request, prepared, endpoint, left_s, watch, again=again)
        outcome = await self._hangs.oversee(
            work, watch, request.plan, ticket, left_s, has_elsewhere
        )
        call.trying = False
        outcome = outcome or self._trier.left_hanging(endpoint, self._monotonic() - began)
        if isinstance(outcome, FailedTry):
            request.memory.release()
            return rules.judged_by_size(outcome, call.estimate)
        request.requester.cancellation.after_answer()
        report = rules.report_of_answer(
            outcome.entry.usage, outcome.unmetered_tokens, outcome.allowances
        )
        self._throttle.report(ticket, report)
        await self._placer.remember(request.plan, call.placement, endpoint, outcome.entry)
        return outcome.entry

    def _other_is_up(self, call: _Call, ticket: Ticket) -> bool:
        return self._throttle.any_up(ticket.model, call.tries.others_than(ticket.target.name))

    def _left_s(self, request: PendingRequest) -> float:
        ends_at = min(request.begun + self._provider.deadline_s, request.terms.deadline.ends_at)
        return ends_at - self._monotonic()

    async def _ready_to_retry(self, call: _Call, ticket: Ticket, failure: FailedTry) -> bool:
        """It keeps its slot while it backs off, so that an outage begins no more requests."""
        request, repeated = call.request, call.tries.keeps_failing
        report = rules.report_of_failure(failure, self._provider.deadline_s, repeated=repeated)
        to_fallback = failure.left_after_s and not self._other_is_up(call, ticket)
        standing = await self._throttle.report(ticket, report)
        waited_s = self._now() - request.requester.arrived_at
        wait_s = call.tries.after(
            failure,
            ticket.target.name,
            others_get_through=rules.others_get_through(standing, waited_s),
            any_up=functools.partial(self._throttle.any_up, ticket.model),
            left_s=self._left_s(request),
            jitter=random.random(),
        )
        if not failure.relayed:
            request.requester.cancellation.after_failure()
        if to_fallback and request.terms.has_fallback:
            raise Unavailable(None, hung=True)
        if wait_s is None:
            if report.cause and not (standing.among_first_few or failure.relayed):
                raise Unavailable(report.cause)
            return False
        async with self._until_drain.wait(request.plan.deadline - self._now()):
            await asyncio.sleep(wait_s)
        return True

    async def _admit_again(self, call: _Call) -> Ticket | None:
        async with self._until_drain.wait(call.request.plan.deadline - self._now()):
            try:
                async with asyncio.timeout(self._left_s(call.request)):
                    return await self._throttle.admit(call.ask())
            except TimeoutError:
                return None


def _settled(
    reservation: Reservation, call: _Call, outcome: Entry | FailedCall | None
) -> Settlement:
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
    text = estimates.estimate_tokens(plan.api.metered_part(body) if metered else body)
    return Tokens(text, plan.api.output_limit(plan.parameters))
