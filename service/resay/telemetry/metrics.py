"""Prometheus metrics. Each label's values come from the code or the settings, never a message."""

import functools
from collections.abc import Callable, Container, Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_HIT_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_CALL_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)


class Metrics:
    """The metrics of one worker or gateway. docs/metrics.md lists them."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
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
        self.paused = gauge("provider_paused", "1 while a provider is paused", ["provider"])
        self.tokens_spent = counter("tokens_spent", "Tokens paid for", ["provider", "type"])
        self.tokens_saved = counter("tokens_saved", "Tokens not paid again", ["provider", "type"])
        self.dollars_spent = counter("dollars_spent", "US dollars paid", ["provider"])
        self.dollars_saved = counter("dollars_saved", "US dollars not paid again", ["provider"])
        self.ids = counter("tool_call_ids", "Tool call ids made", ["form"])
        self.attempt_conflicts = counter("attempt_conflicts", "Attempts that were already claimed")
        self.dead_letters = counter("dead_letters", "Messages sent to the dead queue", ["reason"])
        self.corrupt_entries = counter("corrupt_entries", "Stored answers that could not be read")
        self.cache_up = gauge("cache_up", "1 while Redis answers and takes writes")
        self.cache_problem = gauge("cache_problem", "1 while Redis has this problem", ["cause"])
        self.cache_command_errors = counter("cache_command_errors", "Commands that failed alone")
        self.held_answers = gauge("held_answers", "Paid answers that wait for Redis")
        self.lost_answers = counter("lost_answers", "Paid answers that Redis never got")
        self.held_bytes = gauge("held_bytes", "Bytes that count toward max_held_bytes", ["part"])
        self.broker_problem = gauge("broker_problem", "1 while RabbitMQ has it", ["cause"])
        self.queue_messages = gauge("queue_messages", "Messages waiting in a queue", ["queue"])
        self.queue_consumers = gauge("queue_consumers", "Consumers of a queue", ["queue"])
        self.http_responses = counter("gateway_responses", "HTTP responses", ["api", "status"])

    @staticmethod
    def watch(gauge: Gauge, causes: Iterable[str], present: Callable[[], Container[str]]) -> None:
        """Make each cause's series 1 while it is among those that are present."""

        def is_present(cause: str) -> bool:
            return cause in present()

        for cause in causes:
            gauge.labels(cause).set_function(functools.partial(is_present, cause))
