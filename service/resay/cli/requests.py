"""The commands for single requests: `send`, `key`, `result` and `cancel`."""

import asyncio
import sys
import uuid
from contextlib import suppress

import click
from msgspec.structs import replace

from resay.cli.shell import checked_name, complain, print_json, run, settings_here, within_option
from resay.client.batch import formats
from resay.client.client import connect_with
from resay.core import jsontext
from resay.core.errors import InputError, Refused, ResayError
from resay.core.files import read_records
from resay.core.settings import load_settings
from resay.core.tasks import cancel_all
from resay.engine.channel.base import INTERACTIVE, Submission
from resay.engine.plan import make_plan
from resay.protocol.messages import Result, check_size, decode_request

_CONNECT_S = 5
_TIMEOUT_S = 60
_namespace = click.option(
    "--namespace", "-n", default="default", show_default=True, callback=checked_name
)


@click.command()
@click.argument("file")
def key(file: str) -> None:
    """Print the cache key of each request in FILE, offline.

    FILE holds one request a line, or one JSON document; - is standard input. A request is a
    message, a batch line or a bare body. A bad one is reported, and leaves an empty line.

    \b
    Example:
      echo '{"id": "1", "body": {"model": "gpt-4o-mini", "messages": []}}' | resay key -
    """
    settings, count, failed = load_settings(), 0, False
    for count, record in enumerate(read_records(file), 1):  # noqa: B007
        try:
            click.echo(make_plan(_message_in(record.raw), settings).key)
        except Refused as refusal:
            click.echo()
            complain(f"line {record.line}: {refusal}")
            failed = True
    if not count:
        raise InputError(f"{file} holds no request")
    sys.exit(failed)


@click.command()
@click.argument("file", required=False)
@click.option("--prompt", "-p", help="Send this as a chat request, in place of FILE.")
@click.option(
    "--model", "-m", default="gpt-4o-mini", show_default=True, help="The model for --prompt."
)
@click.option("--timeout", type=click.FloatRange(0, min_open=True), default=120, show_default=True)
@within_option
def send(
    file: str | None, prompt: str | None, model: str, timeout: float, within_s: float | None
) -> None:
    """Publish the requests in FILE one by one, and print each result as JSON.

    FILE is as for `resay key`, and is standard input by default. Requests that can wait go out
    together. The exit code is 1 if any result is an error.

    \b
    Examples:
      resay send request.json
      resay send --prompt ping
    """
    if prompt is not None and file is not None:
        raise click.UsageError("Give FILE or --prompt, not both.")
    if prompt is not None:
        body = {"model": model, "messages": [{"role": "user", "content": prompt}]}
        requests = [jsontext.encode({"id": uuid.uuid4().hex, "body": body})]
    elif file is None and sys.stdin.isatty():
        raise click.UsageError("Give FILE or --prompt.")
    else:
        requests = _checked_requests(file or "-")
    if within_s is not None:
        requests = [
            jsontext.encode(replace(decode_request(e), within_s=within_s)) for e in requests
        ]
    sys.exit(run(_send(requests, timeout)))


def _message_in(raw: bytes) -> bytes:
    """A request message, from a message, a batch line or a bare body. Raises Refused."""
    with suppress(Refused):
        decode_request(raw)
        return raw
    return jsontext.encode(formats.parse(raw, uuid.uuid4().hex).request)


def _checked_requests(file: str) -> list[bytes]:
    limit, requests = load_settings().max_request_bytes, []
    for record in read_records(file):
        try:
            check_size(len(record.raw), limit)
            decode_request(message := _message_in(record.raw))
        except Refused as refusal:
            raise InputError(f"line {record.line}: {refusal}") from None
        requests.append(message)
    if not requests:
        raise InputError(f"{file} holds no request")
    return requests


async def _send(requests: list[bytes], timeout_s: float) -> bool:
    failed, settings = False, settings_here()

    def within_s(message: bytes) -> float:
        given = (request := decode_request(message)).within_s
        return settings.namespace(request.namespace).within_s if given is None else given

    async def ask(request: bytes) -> Result:
        sent = Submission(request, INTERACTIVE, timeout_s + within_s(request), no_wait=True)
        async with client.channel.send(sent) as replies:
            return await replies.result()

    async with connect_with(settings, timeout_s, min(timeout_s, _CONNECT_S)) as client:
        if problem := await client.channel.why_no_worker():
            complain(f"{problem}. Waiting up to {timeout_s:g} s.")
        early = {n: asyncio.create_task(ask(e)) for n, e in enumerate(requests) if within_s(e)}
        try:
            for number, request in enumerate(requests):
                result = await (early.get(number) or ask(request))
                print_json(result, indent=sys.stdout.isatty())
                failed = failed or result.error is not None
        finally:
            await cancel_all(early.values())
    return failed


@click.command()
@click.argument("request_id", metavar="ID", callback=checked_name)
@_namespace
@click.option(
    "--wait",
    type=click.FloatRange(0),
    default=0,
    metavar="SECONDS",
    help="Wait this long for a result that is not there yet.",
)
def result(request_id: str, namespace: str, wait: float) -> None:
    """Print the kept result of a request that had keep_result_s.

    The exit code is 1 if there is none, or if it is an error.

    \b
    Example:
      resay result job-42 --wait 60
    """

    async def fetch() -> Result:
        async with connect_with(settings_here(), _TIMEOUT_S, _CONNECT_S) as client:
            if not (wait or await client.channel.has_control()):
                raise ResayError("No worker is running to fetch it. Start one with `resay worker`")
            return await client.result(request_id, namespace=namespace, timeout=wait, check=False)

    print_json(found := run(fetch()), indent=sys.stdout.isatty())
    sys.exit(found.error is not None)


@click.command()
@click.argument("request_id", metavar="[ID]", required=False, callback=checked_name)
@click.option(
    "--run",
    "run_id",
    metavar="RUN",
    callback=checked_name,
    help="Cancel this run, in place of one ID.",
)
@_namespace
def cancel(request_id: str | None, run_id: str | None, namespace: str) -> None:
    """Cancel a request, or all requests of a run.

    What has not begun costs nothing, and gets the error `cancelled`.

    \b
    Examples:
      resay cancel job-42
      resay cancel --run nightly-7 --namespace evals
    """
    if (request_id is None) == (run_id is None):
        raise click.UsageError("Give ID or --run.")

    async def send() -> bool:
        async with connect_with(settings_here(), _TIMEOUT_S, _CONNECT_S) as client:
            return await client.cancel(request_id, run=run_id, namespace=namespace)

    later = "No worker is running. Workers will take the cancel first when they start."
    click.echo("Cancelled, as far as it had not begun." if run(send()) else later)
