"""`resay result` and `resay cancel`."""

import sys

import click

from resay.cli.options import checked_name
from resay.cli.shell import print_json, run, settings_here
from resay.client.client import connect_with
from resay.core.errors import ResayError
from resay.protocol.messages import Result

_CONNECT_S = 5
_TIMEOUT_S = 60
_namespace = click.option(
    "--namespace", "-n", default="default", show_default=True, callback=checked_name
)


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
            if not (wait or await client.line.has_control()):
                raise ResayError("No worker is running to fetch it. Start one with `resay worker`")
            return await client.result(request_id, namespace=namespace, timeout=wait, check=False)

    print_json(found := run(fetch()), indent=sys.stdout.isatty())
    sys.exit(found.error is not None)


@click.command()
@click.argument("request_id", metavar="[ID]", required=False, callback=checked_name)
@click.option("--run", "run_id", metavar="RUN", callback=checked_name, help="In place of ID.")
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
