"""One try at a provider, from a planned request to an entry, with its metrics and its span."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from resay.answering.plan import Plan
from resay.answering.results import echo_of
from resay.backends.providers import failures
from resay.backends.providers.allowances import Allowance
from resay.backends.providers.auth import Keyring
from resay.backends.providers.failures import FailedTry
from resay.backends.providers.http import ProviderClient, Reply, Try
from resay.backends.providers.prices import Prices
from resay.backends.providers.streams import Listener
from resay.backends.store.entries import Entry
from resay.core import jsontext
from resay.core.clock import Clock
from resay.core.errors import Code
from resay.core.jsontext import Json
from resay.core.settings import FIRST_ENDPOINT, Provider, Secrets
from resay.core.telemetry.logs import Logger
from resay.core.telemetry.metrics import Metrics
from resay.core.telemetry.traces import Tracer
from resay.dispatch.pending import PendingRequest
from resay.protocol import redaction
from resay.protocol.apis.base import PROVIDER_TOOLS
from resay.protocol.messages import Usage
from resay.protocol.redaction import KnownSecrets

log = Logger(__name__)

_LARGE = 1 << 20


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
        listener: Listener,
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
        listener: Listener,
    ) -> Answer | FailedTry:
        plan, api, prices = request.plan, request.plan.api, self._prices.load()
        secrets = self._secrets(request, endpoint)
        self._known.learn(secrets.values)  # a key file may have changed
        assembler = api.assembler(plan.parameters, asked_for_usage=self._asks_for_usage(plan))
        sent = (plan.headers | self._tracer.headers(), call.encoded, plan.parameters)
        attempt = Try(api, secrets, *sent, assembler, listener, request.hold)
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
