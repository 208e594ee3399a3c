"""`resay stats`: what all workers and gateways have done, and what is waiting."""

import sys
from collections.abc import AsyncGenerator
from contextlib import aclosing

import click
from rich.console import Console
from rich.live import Live

from resay.admin.stats import reports
from resay.cli.options import checked_name
from resay.cli.shell import print_json, run, run_on_store, settings_here
from resay.cli.stats_view import render
from resay.core.clock import SYSTEM_CLOCK
from resay.core.jsontext import Json

_PIPE_WIDTH = 400  # a pipe has no edge to fold at


@click.command()
@click.option("--namespace", "-n", callback=checked_name, help="Only this namespace.")
@click.option("--watch", "-w", is_flag=True, help="Look again every two seconds, until Ctrl-C.")
@click.option("--reset", is_flag=True, help="Set all counts to zero. No answer is removed.")
@click.option("--json", "as_json", is_flag=True, help="Report as JSON, one line for each look.")
def stats(namespace: str | None, watch: bool, reset: bool, as_json: bool) -> None:
    """Show requests, hits, tokens, dollars and queues.

    The counts are those of all workers and gateways, by namespace and model, and of each cached
    tool. The exit code is 1 if a part is missing because a server could not be asked.

    \b
    Example:
      resay stats --watch
    """
    if reset and (namespace or watch or as_json):
        raise click.UsageError("--reset is for all namespaces, and takes no other option.")
    if reset:
        run_on_store(settings_here(), lambda store: store.stats.reset())
        click.echo("All counts are zero.")
        return
    sys.exit(run(_show(reports(settings_here(), namespace, SYSTEM_CLOCK), watch, as_json)))


async def _show(looks: AsyncGenerator[Json], watch: bool, as_json: bool) -> int:
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    async with aclosing(looks):
        if watch and console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                async for report in looks:
                    live.update(render(report), refresh=True)
        async for report in looks:
            if as_json:
                print_json(report)
            else:
                console.print(render(report))
            if not watch:
                return int(bool(report["problems"]))
    return 0
