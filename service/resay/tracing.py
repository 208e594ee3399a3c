"""OpenTelemetry spans, with no prompt text. While tracing is off, nothing of it is imported."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

from resay.errors import ConfigError

CONTEXT_HEADERS = ("traceparent", "tracestate")

Kind = Literal["CLIENT", "SERVER", "PRODUCER", "CONSUMER"]
_NO_SPAN = nullcontext()


class Tracer:
    """Tracing that is off."""

    on = False

    def span(
        self, name: str, kind: Kind, parent: Mapping[str, Any] | None = None
    ) -> AbstractContextManager[None]:
        """Make a span current. `parent` holds the headers of the message that caused it."""
        return _NO_SPAN

    def note(self, attributes: Mapping[str, Any]) -> None:
        """Describe the current span. One that is given an `error.type` has failed."""

    def headers(self) -> dict[str, str]:
        """The headers that carry the current span to another process."""
        return {}


class _OpenTelemetry(Tracer):
    on = True

    def __init__(self) -> None:
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        self._trace = trace
        self._tracer = trace.get_tracer("resay")
        self._propagator = TraceContextTextMapPropagator()

    @contextmanager
    def span(
        self, name: str, kind: Kind, parent: Mapping[str, Any] | None = None
    ) -> Iterator[None]:
        given = parent or {}
        carried = {key: given[key] for key in CONTEXT_HEADERS if type(given.get(key)) is str}
        with self._tracer.start_as_current_span(
            name,
            None if parent is None else self._propagator.extract(carried),
            self._trace.SpanKind[kind],
            record_exception=False,  # its message may quote a prompt
            set_status_on_exception=False,
        ):
            yield

    def note(self, attributes: Mapping[str, Any]) -> None:
        span = self._trace.get_current_span()
        span.set_attributes({key: value for key, value in attributes.items() if value is not None})
        if attributes.get("error.type"):
            span.set_status(self._trace.StatusCode.ERROR)

    def headers(self) -> dict[str, str]:
        carried: dict[str, str] = {}
        self._propagator.inject(carried)
        return carried


def for_library() -> Tracer:
    """A client joins its program's traces, if that program has loaded an OpenTelemetry SDK."""
    return _OpenTelemetry() if "opentelemetry.sdk.trace" in sys.modules else Tracer()


def for_process(service: str) -> Tracer:
    """A worker or gateway exports spans if the standard variables name a collector."""
    variables = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    named = [variable for variable in variables if os.environ.get(variable)]
    if not named or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return Tracer()
    try:
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise ConfigError(f"{named[0]} is set. Install resay's `otel` extra, or unset it") from None
    resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME") or service})
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    return _OpenTelemetry()
