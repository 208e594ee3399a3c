"""Gets one answer from a provider: waits its turn, tries, and tries again."""

import asyncio
import os
import random
import time
from typing import NamedTuple

from resay import jsontext
from resay.answering.answerer import echo_of
from resay.answering.plan import Plan
from resay.jsontext import Json, as_text
from resay.messages import Error, Usage
from resay.provider import prices, retry
from resay.provider.http import ProviderClient, Try
from resay.provider.retry import FailedTry
from resay.settings import api_key, missing_key
from resay.store.entries import Entry, FailedCall
from resay.store.redis.limits import Verdict
from resay.telemetry.logs import get_logger
from resay.worker.miss import Miss
from resay.worker.stage import Shared
from resay.worker.throttle import Throttle
from resay.worker.waiting import Requeue

log = get_logger(__name__)

_LARGE = 1 << 20


class _Body(NamedTuple):
    encoded: bytes
    decoded: Json | None  # a large one is decoded again after the call, and not held through it


class Caller:
    def __init__(self, shared: Shared, name: str, throttle: Throttle) -> None:
        settings, metrics = shared.answerer.settings, shared.answerer.metrics
        self._name = name
        self._provider = provider = settings.providers[name]
        self._throttle = throttle
        self._until_drain = shared.until_drain
        self._tracer = shared.answerer.tracer
        self._missing_key = missing_key(name, provider, os.environ)
        key = api_key(provider, os.environ)
        self._client = ProviderClient(name, provider, key, settings.max_result_bytes)
        self._in_flight = metrics.in_flight.labels(name)
        self._seconds = metrics.call_seconds.labels(name)
        self._retries = metrics.retries.labels(name)
        self._errors = {
            code: metrics.provider_errors.labels(name, code) for code in retry.FAILURE_CODES
        }

    async def close(self) -> None:
        await self._client.close()

    async def call(self, miss: Miss) -> Entry | FailedCall:
        """Raises Requeue if the request is to wait in the queue, or has expired."""
        if self._missing_key:
            return FailedCall(Error.of("no_api_key", self._missing_key), time.time())
        async with self._throttle.until_pause.wait(miss.patience_s()):
            await self._throttle.slots.acquire(miss.priority)
        try:
            tokens = self._estimate(miss)
            async with self._throttle.until_pause.wait(miss.patience_s()):
                await self._throttle.admit(miss.priority, tokens)
            if not miss.delivery.held:
                raise Requeue
            return await self._try_until_done(miss, tokens)
        finally:
            self._throttle.slots.release()

    def _estimate(self, miss: Miss) -> int:
        if not (limit := self._provider.tokens_per_minute):
            return 0
        output = miss.plan.api.output_limit(miss.plan.request.body)
        return min(prices.estimate_tokens(miss.plan.upstream_body()) + output, limit)

    async def _try_until_done(self, miss: Miss, tokens: int) -> Entry | FailedCall:
        begun_at, deadline = time.time(), time.monotonic() + self._provider.deadline_s
        miss.begun, body = time.monotonic(), self._prepare(miss.plan)
        failures: list[FailedTry] = []
        while True:
            outcome = await self._try(miss, body, begun_at, deadline - time.monotonic())
            await self._report(outcome, tokens)
            if isinstance(outcome, Entry):
                return outcome
            failures.append(outcome)
            miss.hold.release()
            if not await self._ready_to_retry(miss, tokens, failures, deadline):
                return _failure(failures, begun_at)
            self._retries.inc()

    def _prepare(self, plan: Plan) -> _Body:
        sent = decoded = plan.upstream_body()
        if plan.streams and self._provider.stream_usage:
            plan.api.ask_for_usage(sent := dict(decoded))
        return _Body(jsontext.encode(sent), decoded if len(plan.raw) < _LARGE else None)

    async def _ready_to_retry(
        self, miss: Miss, tokens: int, failures: list[FailedTry], deadline: float
    ) -> bool:
        left_s = deadline - time.monotonic()
        wait_s = retry.next_wait_s(failures, self._provider.max_tries, left_s, random.random())
        if wait_s is None:
            return False
        async with self._until_drain.wait(min(miss.plan.time_left_s(time.time()), left_s + 1)):
            try:
                async with asyncio.timeout(left_s):
                    await asyncio.sleep(wait_s)
                    await self._throttle.admit(miss.priority, tokens)
            except TimeoutError:
                return False
        return True

    async def _try(
        self, miss: Miss, body: _Body, begun_at: float, left_s: float
    ) -> Entry | FailedTry:
        plan, api = miss.plan, miss.plan.api
        assembler = api.assembler(plan.request.body)
        attempt = Try(api, plan.headers, body.encoded, assembler, miss.relay, miss.hold)
        with self._tracer.span(f"{api.operation} {plan.model[:100]}", "CLIENT"):
            if self._tracer.on:
                attempt = attempt._replace(headers=plan.headers | self._tracer.headers())
            with self._in_flight.track_inprogress(), self._seconds.time():
                reply = await self._client.call(attempt, left_s)
            outcome = (
                reply if isinstance(reply, FailedTry) else self._entry(miss, body, reply, begun_at)
            )
            if self._tracer.on:
                self._tracer.note(_span_attributes(miss, outcome))
        return outcome

    def _entry(self, miss: Miss, body: _Body, answer: Json, begun_at: float) -> Entry:
        plan, api = miss.plan, miss.plan.api
        answered = as_text(answer.get("model"))
        return Entry(
            answer_id=miss.answer_id,
            api=api.name,
            model=plan.model,
            body=jsontext.encode(answer),
            begun_at=begun_at,
            stored_at=time.time(),
            usage=prices.usage(self._provider, plan.model, answered, api.tokens(answer)),
            has_calls=bool(api.calls(answer)),
            echo=echo_of(plan),
            flaw=api.uncacheable_reason(body.decoded or plan.upstream_body(), answer),
        )

    async def _report(self, outcome: Entry | FailedTry, estimate: int) -> None:
        if isinstance(outcome, Entry):
            usage = outcome.usage or Usage()
            used = usage.input_tokens + usage.output_tokens or estimate
            return await self._throttle.report("working", 0, used - estimate)
        self._errors[outcome.code].inc()
        log.warning(
            "try failed", provider=self._name, error=outcome.code, status=outcome.http_status
        )
        pause_s = retry.pause_s(outcome, self._provider.deadline_s)
        # A provider that refused the request counted none of its tokens.
        refund = estimate if outcome.retry == "free" or outcome.code == "provider_rejected" else 0
        return await self._throttle.report(_verdict(outcome), pause_s, -refund)


def _verdict(failed: FailedTry) -> Verdict:
    """What a failure says about the provider as a whole."""
    if failed.code in ("provider_rejected", "rate_limited"):
        return "working"
    return "failing" if failed.retry != "no" or failed.code == "provider_timeout" else "unknown"


def _failure(failures: list[FailedTry], begun_at: float) -> FailedCall:
    last = failures[-1]
    notes = [f"{len(failures)} tries"] if len(failures) > 1 else []
    if last.retry_after_s:
        notes.append(f"it asks for a wait of {last.retry_after_s:g} s")
    message = f"{last.message} ({'; '.join(notes)})" if notes else last.message
    error = Error.of(last.code, message, last.http_status)
    return FailedCall(error, begun_at, jsontext.encode(last.body))


def _span_attributes(miss: Miss, outcome: Entry | FailedTry) -> Json:
    asked: Json = {
        "gen_ai.operation.name": miss.plan.api.operation,
        "gen_ai.provider.name": miss.plan.provider,
        "gen_ai.request.model": miss.plan.model[:100],
    }
    if isinstance(outcome, FailedTry):
        return asked | {
            "error.type": outcome.code,
            "http.response.status_code": outcome.http_status,
        }
    usage = outcome.usage or Usage()
    return asked | {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
    }
