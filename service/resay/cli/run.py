"""`resay run`: a command, with its model calls cached."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import click

from resay.cli import shell
from resay.cli.serve import allow_many_connections
from resay.cli.shell import NumberOrAuto, checked_name, fallbacks_option, within_option
from resay.core.network import outside
from resay.core.settings.checks import check_field, check_pattern
from resay.core.tasks import Stopping
from resay.core.text import printable
from resay.gateway.run import child, make_run
from resay.gateway.run.base import RunOptions
from resay.gateway.run.hosts import check_host
from resay.gateway.run.proxy import open_proxy
from resay.protocol.messages import Mode

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("--record", type=_FILE, help="Also write the requests and answers to this file.")
@click.option("--replay", type=_FILE, help="Answer only from this recording, and call no provider.")
@click.option("--keep-on-failure", is_flag=True, help="Record even if the command fails.")
@click.option(
    "--host", "hosts", multiple=True, metavar="NAME", help="Also cache HTTPS calls to this host."
)
@click.option(
    "--ignore-field",
    "ignore_fields",
    multiple=True,
    metavar="PATH",
    help="Leave this field out of the key.",
)
@click.option(
    "--ignore-text", multiple=True, metavar="REGEX", help="Leave matching text out of the key."
)
@click.option("--namespace", "-n", callback=checked_name, help="[default: default]")
@click.option("--cache", "mode", type=click.Choice(get_args(Mode)), help="[default: use]")
@click.option(
    "--sample",
    type=NumberOrAuto(0, 2**31),
    default="auto",
    metavar="N|auto",
    help="With a number, identical requests share one answer.  [default: auto]",
)
@fallbacks_option
@within_option
@click.option("--gateway", metavar="URL", help="Use this shared gateway, and no cache file.")
def run(command: tuple[str, ...], **given: Any) -> None:
    """Run a command, and cache its model calls, wherever they go.

    It needs no server: answers are kept in .resay/cache.db, or in RESAY_CACHE_FILE. Identical
    requests in one run each get their own answer, and the next run gets the same ones. The exit
    code is the command's.

    \b
    Examples:
      resay run -- inspect eval task.py
      resay run --record agent.json -- python agent.py
      resay run --replay agent.json -- python agent.py
    """
    _check(options := RunOptions(child.label_of(command), **given))
    try:
        sys.exit(shell.run(_run(command, options)))
    except child.NotStarted as error:
        shell.complain(f"Error: {error}")
        sys.exit(error.exit_code)


def _check(options: RunOptions) -> None:
    if options.record and options.replay:
        raise click.UsageError("Give --record or --replay, not both.")
    if options.keep_on_failure and not options.record:
        raise click.UsageError("--keep-on-failure needs --record.")
    has_rules = options.ignore_fields or options.ignore_text
    if options.gateway is not None and (options.record or options.replay or has_rules):
        raise click.UsageError("Recordings and ignore rules cannot be used with --gateway.")
    for host in options.hosts:
        check_host("--host", host)
    for path in options.ignore_fields:
        check_field("--ignore-field", path)
    for pattern in options.ignore_text:
        check_pattern("--ignore-text", pattern)


async def _run(command: Sequence[str], options: RunOptions) -> int:
    stopping = Stopping(lambda message: shell.complain(f"resay: {message}"))
    async with open_proxy() as proxy:
        run = make_run(options, os.environ, proxy, stopping)
        async with run.watching() as changes:
            shell.tune_collector()
            env = outside(os.environ) | changes
            code = await child.run_child(command, env, allow_many_connections, stopping.asked.set)
            shell.set_on_signals(stopping.now)
    first, *rest = await run.summary()
    for line in (f"resay: {first}", *rest):
        shell.complain(printable(line))
    ending = run.finish(failed=bool(code))
    for line in ending.lines:
        shell.complain(printable(line))
    return code or int(ending.failed)
