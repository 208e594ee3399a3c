"""Traces, from real processes to a collector on loopback."""

import os
import sys

import pytest

from resay.cli.servers import free_port
from resay.testing import Http
from tests.deploy.collector import run_collector
from tests.support.bodies import CHAT, EMBEDDINGS, MESSAGES, RESPONSES, ask, text_of, with_tool
from tests.support.lab import eventually, run_program

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
PRIVATE = "the-private-prompt"

TRACED_PROGRAM = """
import asyncio, resay
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry import trace

provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)

async def main():
    async with resay.connect() as client:
        with trace.get_tracer("app").start_as_current_span("agent"):
            messages = [{"role": "user", "content": "ping"}]
            await client.request({"model": "gpt-4o-mini", "messages": messages})

asyncio.run(main())
"""


@pytest.fixture
async def collector():
    async with run_collector() as running:
        yield running


@pytest.fixture
def traced(collector):
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}


async def stop(*services):
    """A process sends its last spans as it ends."""
    for service in services:
        assert await service.process.stop() == 0


def calls(collector):
    return [span for span in collector.spans if "gen_ai.operation.name" in span.attributes]


def ancestry(collector, span):
    """The spans from the root down to this one."""
    parents = [it for it in collector.spans if (it.trace, it.id) == (span.trace, span.parent)]
    return [*(ancestry(collector, parents[0]) if parents else []), span]


def through_the_worker(lab):
    queues = ("requests", "dispatch.openai")
    names = [*(f"process {lab.name(queue)}" for queue in queues), "chat gpt-4o-mini"]
    return [("resay-worker", name) for name in names]


async def post(lab, gateway, body, **headers):
    url = f"{gateway.url}/v1/chat/completions"
    async with lab.http.post(url, json=body, headers=headers) as response:
        assert response.status == 200
        return await response.text()


async def test_one_trace_runs_from_a_client_to_the_provider(lab, collector, traced):
    worker = await lab.spawn(**traced)
    env = os.environ | lab.env | traced | {"OTEL_SERVICE_NAME": "app"}
    ran = await run_program(sys.executable, "-c", TRACED_PROGRAM, env=env)
    assert ran.code == 0, ran.err
    await stop(worker)

    (call,) = calls(collector)
    path = [(span.service, span.name) for span in ancestry(collector, call)]
    sent = ("app", f"send {lab.name('requests')}")
    assert path == [("app", "agent"), sent, *through_the_worker(lab)]
    assert lab.provider.requests[0].headers["traceparent"].startswith(f"00-{call.trace}-{call.id}")


@pytest.mark.parametrize("stream", [False, True])
async def test_one_trace_runs_from_the_gateway_s_caller_to_the_provider(
    lab, collector, traced, stream
):
    worker, gateway = await lab.spawn(**traced), await lab.spawn("gateway", **traced)
    await post(lab, gateway, ask(stream=stream), traceparent=f"00-{TRACE}-{CALLER}-01")
    await post(lab, gateway, ask(stream=stream), traceparent="not a context")
    await stop(gateway, worker)

    (call,) = calls(collector)
    spans = ancestry(collector, call)
    names = ("POST /v1/chat/completions", f"send {lab.name('requests')}")
    through_the_gateway = [("resay-gateway", name) for name in names]
    assert [(it.service, it.name) for it in spans] == through_the_gateway + through_the_worker(lab)
    assert (spans[0].trace, spans[0].parent) == (TRACE, CALLER)
    assert spans[-2].attributes["resay.outcome"] == "miss"
    (hit,) = [span for span in collector.spans if span.trace != TRACE]
    assert (hit.service, hit.attributes["resay.outcome"]) == ("resay-gateway", "hit")


async def test_a_call_has_genai_names_in_every_api(lab, collector, traced):
    worker, client = await lab.spawn(**traced), await lab.client()
    expected = []
    for api in (CHAT, RESPONSES, MESSAGES, EMBEDDINGS):
        usage = (await client.request(body := ask(api=api), api=api)).usage
        assert usage.input_tokens
        attributes = {
            "gen_ai.operation.name": "embeddings" if api == EMBEDDINGS else "chat",
            "gen_ai.provider.name": api.partition(".")[0],
            "gen_ai.request.model": body["model"],
            "gen_ai.usage.input_tokens": usage.input_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
        }
        expected.append(attributes)
    await stop(worker)

    assert [call.attributes for call in calls(collector)] == expected


async def test_each_try_is_a_span_and_no_text_or_key_is_in_any(lab, collector, traced):
    worker = await lab.spawn(OPENAI_API_KEY=f"{PRIVATE}-key", **traced)
    gateway, client = await lab.spawn("gateway", **traced), await lab.client()
    quoting = {"error": {"message": f"cannot answer {PRIVATE}"}}
    lab.provider.then(Http(quoting, 500), Http(quoting, 400))
    failed = await client.request(ask(PRIVATE), check=False)
    assert PRIVATE in await post(lab, gateway, ask(PRIVATE), authorization=f"Bearer {PRIVATE}")
    await client.request(with_tool(PRIVATE))
    await lab.publish({"id": "bad", "body": ask(), PRIVATE: 1})
    assert (await lab.result())["error"]["code"] == "invalid_request"
    await stop(gateway, worker)

    tries = [(it.failed, it.attributes.get("http.response.status_code")) for it in calls(collector)]
    assert tries == [(True, 500), (True, 400), (False, None), (False, None)]
    assert (
        ancestry(collector, calls(collector)[1])[-2].attributes["error.type"] == failed.error.code
    )
    assert PRIVATE in failed.error.message
    assert PRIVATE.encode() not in collector.received


async def test_a_span_that_ends_in_an_exception_has_its_type_and_not_its_text(collector, traced):
    program = (
        "from resay.core.telemetry.traces import for_process\n"
        f"with for_process('test').span('work', 'CLIENT'): raise ValueError('{PRIVATE}')"
    )
    await run_program(sys.executable, "-c", program, env=os.environ | traced)

    (span,) = collector.spans
    assert (span.failed, span.attributes) == (True, {"error.type": "ValueError"})
    assert PRIVATE.encode() not in collector.received


async def test_a_collector_that_is_away_stops_no_request(lab):
    worker = await lab.spawn(
        OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{free_port()}",
        OTEL_EXPORTER_OTLP_HEADERS=f"authorization={PRIVATE}",
        OTEL_EXPORTER_OTLP_TIMEOUT="1",
        OTEL_BSP_SCHEDULE_DELAY="50",
    )
    client = await lab.client()
    await client.request(ask("first"))
    await eventually(lambda: "export" in worker.logs())
    assert text_of(await client.request(ask("second"))) == "You said: second"
    await stop(worker)
    assert PRIVATE not in worker.logs()


async def test_no_tracer_is_imported_or_run_while_it_is_off(lab):
    env = {"PYTHONPROFILEIMPORTTIME": "1"}
    worker, gateway = await lab.spawn(**env), await lab.spawn("gateway", **env)
    await post(lab, gateway, ask(), traceparent=f"00-{TRACE}-{CALLER}-01")
    request = b'{"id": "1", "body": {"model": "m", "messages": [{"role": "user", "content": "a"}]}}'
    sent = await lab.cli("send", "-", stdin=request, **env)
    assert sent.code == 0, sent.out
    await stop(gateway, worker)

    for imports in (worker.logs(), gateway.logs(), sent.err):
        assert "resay.core.telemetry.traces" in imports
        # Not the whole package: redis-py imports its metrics half wherever it is installed.
        assert "opentelemetry.sdk.trace" not in imports and "opentelemetry.exporter" not in imports
    assert ["traceparent" in each.headers for each in lab.provider.requests] == [False, False]


@pytest.mark.parametrize(
    "off",
    [
        {"OTEL_EXPORTER_OTLP_ENDPOINT": ""},
        {"OTEL_SDK_DISABLED": "true"},
        {"OTEL_TRACES_EXPORTER": "none"},
    ],
)
async def test_each_way_to_turn_it_off_imports_nothing(traced, off):
    program = (
        "import sys; from resay.core.telemetry.traces import for_library, for_process\n"
        "before = set(sys.modules)\n"
        "print(for_process('test').on, for_library().on, sys.modules.keys() - before)"
    )
    ran = await run_program(sys.executable, "-c", program, env=os.environ | traced | off)
    assert ran.out == "False False set()\n"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "{at}"),
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"http://user:{PRIVATE}@{{at}}/v1/traces"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
    ],
)
async def test_a_collector_that_cannot_work_is_refused_by_name(lab, collector, traced, name, value):
    value = value.format(at=collector.url.removeprefix("http://"))
    ran = await lab.cli("worker", **traced | {name: value})
    assert ran.code == 2 and ran.err.startswith(f"Error: {name} is")
    assert PRIVATE not in ran.err


async def test_without_the_extra_it_says_what_to_install(lab, traced):
    program = "import sys, resay.cli; sys.modules['opentelemetry'] = None; resay.cli.main()"
    env = os.environ | lab.env | traced
    ran = await run_program(sys.executable, "-c", program, "worker", env=env)
    assert ran.code == 2 and "`otel` extra" in ran.err
