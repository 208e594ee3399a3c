"""`resay demo`: the main job, on real servers, in one screen."""

import asyncio
import os
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path

import click
import msgspec
from msgspec.structs import replace

from resay.backends.store.records import Counts
from resay.cli.servers import run_servers
from resay.cli.shell import run, stop_on_signal
from resay.client.client import Client, connect
from resay.core.jsontext import Json, as_object
from resay.core.settings import Settings, check_url, load_settings, shown_url
from resay.core.tasks import until_first
from resay.core.text import dollars, printable
from resay.protocol.messages import Result
from resay.testing.billing import Billing

_QUESTION = {"role": "user", "content": "When is high tide in Brest? Use the tool."}
_TWINS = 100
_TICKETS = 300


def _tool(description: str) -> Json:
    port = {"type": "string", "enum": ["Brest", "Oban"]}
    parameters = {"type": "object", "properties": {"port": port}, "required": ["port"]}
    function = {"name": "get_tide", "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


@click.command()
@click.option("--base-url", help="A real OpenAI-compatible server, with its /v1.")
@click.option("--model", help="The model to ask there.")
def demo(base_url: str | None, model: str | None) -> None:
    """Show misses, hits, twins and a batch on a temporary RabbitMQ and Redis.

    The provider is scripted, unless you name a real one. A real one gets about four short calls,
    and OPENAI_API_KEY if that is set.

    \b
    Examples:
      resay demo
      resay demo --base-url http://127.0.0.1:8000/v1 --model qwen3
    """
    if (base_url is None) != (model is None):
        raise click.UsageError("Give --base-url and --model together.")
    if base_url:
        check_url("--base-url", base_url, ("http", "https"))
    run(_until_signal(base_url, model or "gpt-4o-mini"))


async def _until_signal(base_url: str | None, model: str) -> None:
    stop = stop_on_signal()
    await until_first(_demo(base_url, model), stop.wait())
    if stop.is_set():
        raise click.exceptions.Exit(130)


async def _demo(base_url: str | None, model: str) -> None:
    from resay.testing import Asked, ScriptedProvider, default_script
    from resay.testing.script import ScriptedReply
    from resay.worker import Worker

    async def unhurried(asked: Asked) -> ScriptedReply:
        await asyncio.sleep(0.3)
        return default_script(asked)

    click.echo("Starting RabbitMQ, Redis and a worker on free ports...")
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="resay-demo-"))
        servers = await stack.enter_async_context(run_servers(Path(folder)))
        if base_url:
            bill = None
            click.echo(f"The provider is {printable(model)} at {shown_url(base_url)}.")
        else:
            provider = await stack.enter_async_context(ScriptedProvider(unhurried))
            base_url, bill = provider.openai_url, provider.bill
            click.echo("The provider is scripted: a local HTTP server with no model behind it.")
        settings = _settings(servers.rabbitmq.url, servers.redis.url, base_url)
        worker = Worker(settings)

        def calls() -> int:
            name, labels = "resay_provider_duration_seconds_count", {"provider": "openai"}
            return int(worker.metrics.registry.get_sample_value(name, labels) or 0)

        client = await stack.enter_async_context(connect(settings.amqp_url, prefix=settings.prefix))
        await until_first(worker.run(asyncio.Event()), _Show(client, model, calls, bill).all())


def _settings(amqp_url: str, redis_url: str, base_url: str) -> Settings:
    chosen = {"RESAY_CONFIG": os.devnull, "RESAY_OPENAI_BASE_URL": base_url}
    settings = load_settings(chosen | {"RESAY_ANTHROPIC_BASE_URL": base_url.removesuffix("/v1")})
    providers = {name: replace(its, batch_poll_s=0.2) for name, its in settings.providers.items()}
    urls = {"amqp_url": amqp_url, "redis_url": redis_url}
    return replace(settings, **urls, metrics_port=0, providers=providers)


class _Show:
    """The scenes of the demo."""

    def __init__(
        self, client: Client, model: str, calls: Callable[[], int], bill: Billing | None
    ) -> None:
        self._bill = bill  # if the provider is scripted
        self._client = client
        self._model = model
        self._calls = calls

    async def all(self) -> None:
        scenes = (
            ("A conversation that uses a tool", self._conversation),
            ("The same again: hits, with new tool call ids", self._conversation),
            ("One word of the tool's description changed: a miss", self._changed_tool),
            (f"{_TWINS} identical requests at once", self._twins),
        )
        for number, (title, scene) in enumerate(scenes, 1):
            click.secho(f"\n{number}. {title}", bold=True)
            before = self._calls()
            await scene()
            click.echo(f"   provider calls: {self._calls() - before}")
        if self._bill:
            click.secho(f"\n5. {_TICKETS} tickets share an instruction, and can wait", bold=True)
            await self._tickets(self._bill)

    async def _ask(self, messages: list[Json], description: str = "The next high tide") -> Result:
        body = {"model": self._model, "messages": messages, "tools": [_tool(description)]}
        return await self._client.request(body)

    async def _conversation(self) -> None:
        _report(first := await self._ask([_QUESTION]))
        if not first.tool_calls:
            click.echo("   (The model chose not to call the tool.)")
            return
        tides = [
            {"role": "tool", "tool_call_id": id, "content": "14:10"} for id in first.tool_calls
        ]
        _report(await self._ask([_QUESTION, _message(first), *tides]))

    async def _changed_tool(self) -> None:
        _report(await self._ask([_QUESTION], "The next low tide"))

    async def _twins(self) -> None:
        question = {"role": "user", "content": "And in Oban? Use the tool."}
        results = await asyncio.gather(*(self._ask([question]) for _ in range(_TWINS)))
        outcomes = Counter(result.cache.outcome for result in results if result.cache)
        ids = [call_id for result in results for call_id in result.tool_calls]
        counts = ", ".join(f"{count} {name}" for name, count in sorted(outcomes.items()))
        click.echo(f"   {counts}; {len(ids)} tool calls with {len(set(ids))} different ids")

    async def _tickets(self, bill: Billing) -> None:
        bill.counts_tokens, bill.dollars = True, 0
        start = {"model": "claude-sonnet-4-5", "max_tokens": 100, "system": "Sort it. " * 1200}
        asked = ({"role": "user", "content": f"Ticket {number}"} for number in range(_TICKETS))
        bodies, counts = (start | {"messages": [each]} for each in asked), Counts()
        async for result in self._client.map(bodies, api="anthropic.messages", within_s=12 * 3600):
            counts.add(result.usage, paid=True, failed=result.error is not None)
        saved = counts.dollars_saved_by_waiting + counts.dollars_saved_by_prompt_cache
        full = dollars(counts.dollars_spent + saved)
        click.echo(
            f"   a batch and the prompt cache: the bill is {dollars(bill.dollars)}, not {full}"
        )


def _message(result: Result) -> Json:
    return as_object(as_object(result.body)["choices"][0]["message"])


def _report(result: Result) -> None:
    assert result.cache is not None
    color = "green" if result.cache.outcome == "hit" else "yellow"
    outcome = click.style(f"{result.cache.outcome:<5}", fg=color)
    said = " ".join(str(_message(result).get("content")).split())
    lines = [
        f"{call.name}({msgspec.json.encode(call.arguments).decode()})  {call_id}"
        for call_id, call in result.tool_calls.items()
    ]
    for line in lines or [f'"{said[:66]}"']:
        click.echo(f"   {outcome} {printable(line)}")
    if result.cache.reason:
        click.echo(f"         not stored: {result.cache.reason}")
