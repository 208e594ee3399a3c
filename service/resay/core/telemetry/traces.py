"""OpenTelemetry spans, with no prompt text. While tracing is off, this imports none of it."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

from resay.core.errors import ConfigError

CONTEXT_HEADERS = ("traceparent", "tracestate")

SpanKind = Literal["CLIENT", "SERVER", "PRODUCER", "CONSUMER"]
_NO_SPAN = nullcontext()


class Tracer:
    """Makes spans. This base class does nothing, and is used while tracing is off."""

    on = False

    def span(
        self, name: str, kind: SpanKind, parent: Mapping[str, Any] | None = None
    ) -> AbstractContextManager[None]:
        """Make a span current. `parent` holds the headers of the message that caused it."""
        return _NO_SPAN

    def note(self, attributes: Mapping[str, Any]) -> None:
        """Describe the current span. One that is given an `error.type` has failed."""

    def headers(self) -> dict[str, str]:
        """The headers that carry the current span to another process."""
        return {}


class _OpenTelemetry(Tracer):
    """The Tracer while tracing is on."""

    on = True

    def __init__(self) -> None:
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        self._trace = trace
        self._tracer = trace.get_tracer("resay")
        self._propagator = TraceContextTextMapPropagator()

    @contextmanager
    def span(
        self, name: str, kind: SpanKind, parent: Mapping[str, Any] | None = None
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
            try:
                yield
            except Exception as error:
                self.note({"error.type": type(error).__name__})
                raise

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
    if not named or _turned_off():
        return Tracer()
    _check_collector(named)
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


def _turned_off() -> bool:
    switches = {"OTEL_SDK_DISABLED": "true", "OTEL_TRACES_EXPORTER": "none"}
    return any(os.environ.get(name, "").lower() == off for name, off in switches.items())


def _check_collector(variables: list[str]) -> None:
    """The exporter would accept these mistakes, and then lose every span."""
    for name in variables:
        # Not shown, and with no password: the exporter's own logs quote the URL.
        if not re.fullmatch(r"https?://[^/@?\s]+(/[^?\s]*)?", os.environ[name]):
            raise ConfigError(
                f"{name} is not a plain URL; write it as http://host:4318, and put any "
                "credentials in OTEL_EXPORTER_OTLP_HEADERS"
            )
    for name in ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"):
        if protocol := os.environ.get(name):
            if protocol != "http/protobuf":
                raise ConfigError(f"{name} is {protocol!r}; use http/protobuf, on port 4318")
            return
