"""A receiver of OTLP over HTTP, on loopback, that keeps what it is sent."""

from contextlib import asynccontextmanager
from typing import NamedTuple

from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from resay.core.telemetry import health


class Span(NamedTuple):
    service: str
    name: str
    trace: str
    id: str
    parent: str
    failed: bool
    attributes: dict


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


def _span(service, span):
    ids = (span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex())
    failed = span.status.code == span.status.STATUS_CODE_ERROR
    return Span(service, span.name, *ids, failed, _values(span.attributes))


class Collector:
    def __init__(self):
        self.url = ""
        self.spans = []
        self.received = b""

    async def receive(self, request):
        body = await request.read()
        self.received += body
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            service = _values(batch.resource.attributes)["service.name"]
            self.spans += [_span(service, it) for scope in batch.scope_spans for it in scope.spans]
        return web.Response(content_type="application/x-protobuf")


@asynccontextmanager
async def run_collector():
    collector, app = Collector(), web.Application()
    app.router.add_post("/v1/traces", collector.receive)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        port = await health.listen(runner, "127.0.0.1", 0, "the collector's port")
        collector.url = f"http://127.0.0.1:{port}"
        yield collector
    finally:
        await runner.cleanup()
