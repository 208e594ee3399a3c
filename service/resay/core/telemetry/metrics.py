"""Prometheus metrics. No message can add a label's value, but for a bounded number of models."""

import functools
from collections.abc import Callable, Container, Iterable

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

_HIT_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_CALL_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_WAIT_BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 120, 300, 900, 3600, 14400)


class Metrics:
    """The metrics of one worker or gateway. docs/reference/metrics.md lists them."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.before_scrape: list[Callable[[], None]] = []
        ProcessCollector(registry=self.registry)
        counter = functools.partial(Counter, namespace="resay", registry=self.registry)
        gauge = functools.partial(Gauge, namespace="resay", registry=self.registry)
        histogram = functools.partial(Histogram, namespace="resay", registry=self.registry)

        self.requests = counter("requests", "Results made", ["api", "provider", "outcome"])
        self.errors = counter("errors", "Error results", ["code"])
        self.not_stored = counter("not_stored", "Answers that were not cached", ["reason"])
        self.hit_seconds = histogram(
            "hit_duration_seconds", "Time to build a result from the cache", buckets=_HIT_BUCKETS
        )
        self.call_seconds = histogram(
            "provider_duration_seconds", "Time of each try", ["provider"], buckets=_CALL_BUCKETS
        )
        self.provider_errors = counter("provider_errors", "Failed tries", ["provider", "code"])
        self.retries = counter("provider_retries", "Tries after the first", ["provider"])
        self.in_flight = gauge("provider_calls_in_flight", "Calls under way", ["provider"])
        self.silent = gauge("provider_silent_seconds", "Since it last sent a byte", ["provider"])
        self.paused = gauge("provider_paused", "1 while a provider is paused", ["provider"])
        at = ["provider", "endpoint"]
        self.endpoint_tries = counter("endpoint_tries", "Tries at each endpoint", at)
        self.endpoint_up = gauge("endpoint_up", "1 unless an endpoint is left out", at)
        self.endpoint_problem = gauge("endpoint_problem", "1 while it is out", [*at, "cause"])
        self.learned_limit = gauge(
            "learned_limit_per_minute", "What an endpoint allows", [*at, "model", "kind", "source"]
        )
        self.fallbacks = counter("fallbacks", "Results from a fallback", ["provider", "fallback"])
        self.tokens_spent = counter("tokens_spent", "Tokens paid for", ["provider", "type"])
        self.tokens_saved = counter("tokens_saved", "Tokens not paid again", ["provider", "type"])
        self.dollars_spent = counter("dollars_spent", "US dollars paid", ["provider"])
        self.dollars_saved = counter("dollars_saved", "US dollars not paid again", ["provider"])
        by = ["provider"]
        self.saved_by_waiting = counter("dollars_saved_by_waiting", "By batches and flex", by)
        self.saved_by_prompts = counter("dollars_saved_by_prompt_cache", "By reading prefixes", by)
        self.spent_on_prompts = counter("dollars_spent_on_prompt_cache", "On writing them", by)
        self.batches = gauge("provider_batches", "Batches that requests wait for", by)
        self.deferred = gauge("deferred_requests", "Requests that wait for them", by)
        team = ["resay_namespace"]  # Kubernetes has the label `namespace`
        self.team_requests = counter("namespace_requests", "Results made", [*team, "outcome"])
        self.team_dollars_spent = counter("namespace_dollars_spent", "US dollars paid", team)
        self.team_dollars_saved = counter("namespace_dollars_saved", "US dollars saved", team)
        self.team_not_stored = counter("namespace_not_stored", "Not cached", [*team, "reason"])
        whose = [*team, "provider"]
        self.held = gauge("held_requests", "Misses inside this process", [*whose, "state"])
        self.oldest = gauge("oldest_request_seconds", "The age of the oldest miss", whose)
        self.budget = gauge("budget_dollars", "The budget of each day or month", team)
        self.budget_left = gauge("budget_left_dollars", "What is not spent of it yet", team)
        self.queue_seconds = histogram(
            "queue_duration_seconds", "From publish to the first try", team, buckets=_WAIT_BUCKETS
        )
        self.result_seconds = histogram(
            "result_duration_seconds", "From publish to the result", team, buckets=_WAIT_BUCKETS
        )
        self.ids = counter("tool_call_ids", "Tool call ids made", ["form"])
        self.attempt_conflicts = counter("attempt_conflicts", "Attempts that were already claimed")
        self.dead_letters = counter("dead_letters", "Messages sent to the dead queue", ["reason"])
        self.corrupt_entries = counter("corrupt_entries", "Stored answers that could not be read")
        self.cache_up = gauge("cache_up", "1 while Redis answers and takes writes")
        self.cache_problem = gauge("cache_problem", "1 while Redis has this problem", ["cause"])
        self.cache_command_errors = counter("cache_command_errors", "Commands that failed alone")
        self.cache_fill = gauge("cache_memory_ratio", "The part of maxmemory that is used")
        self.evicted = counter("evicted_answers", "Answers removed from Redis to make room")
        self.held_answers = gauge("held_answers", "Paid answers that wait for Redis or the bucket")
        self.lost_answers = counter("lost_answers", "Paid answers that Redis never got")
        self.bucket_hits = counter("bucket_hits", "Hits that Redis alone could not give")
        self.bucket_problem = gauge("bucket_problem", "1 while the bucket has it", ["cause"])
        self.bucket_lost = counter("bucket_lost_answers", "Paid answers that the bucket never got")
        self.held_bytes = gauge("held_bytes", "Bytes that count toward max_held_bytes", ["part"])
        self.broker_problem = gauge("broker_problem", "1 while RabbitMQ has it", ["cause"])
        self.queue_messages = gauge("queue_messages", "Messages waiting in a queue", ["queue"])
        self.queue_consumers = gauge("queue_consumers", "Consumers of a queue", ["queue"])
        self.http_responses = counter("gateway_responses", "HTTP responses", ["api", "status"])

    def exposition(self) -> bytes:
        for refresh in self.before_scrape:
            refresh()
        return generate_latest(self.registry)

    @staticmethod
    def watch(gauge: Gauge, causes: Iterable[str], present: Callable[[], Container[str]]) -> None:
        """Make each cause's series 1 while it is among those that are present."""

        def is_present(cause: str) -> bool:
            return cause in present()

        for cause in causes:
            gauge.labels(cause).set_function(functools.partial(is_present, cause))
