"""`resay run`: a command, with its model calls cached."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import click

from resay.cli import shell
from resay.cli.serve import allow_many_connections
from resay.cli.shell import NumberOrAuto, checked_name, fallbacks_option
from resay.core.settings import LOCAL_CACHE, Settings, load_settings
from resay.core.settings.checks import check_field, check_pattern
from resay.core.tasks import Stopping
from resay.core.text import printable
from resay.gateway.run import child, recording
from resay.gateway.run.local import LocalRun, RunDefaults, new_run_id, open_listener, with_rules
from resay.gateway.run.remote import RemoteRun
from resay.protocol.messages import Mode

_FILE = click.Path(dir_okay=False, path_type=Path)
_ONLY_EMBEDDED = ("record", "replay", "ignore_field", "ignore_text")


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("--record", type=_FILE, help="Also write the requests and answers to this file.")
@click.option("--replay", type=_FILE, help="Answer only from this recording, and call no provider.")
@click.option(
    "--ignore-field", multiple=True, metavar="PATH", help="Leave this field out of the key."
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
@click.option("--gateway", metavar="URL", help="Use this shared gateway, and no cache file.")
def run(command: tuple[str, ...], **given: Any) -> None:
    """Run a command, and cache its calls to the APIs of OpenAI, Anthropic and Gemini.

    It needs no server: answers are kept in .resay/cache.db, or in RESAY_CACHE_FILE. Identical
    requests in one run each get their own answer, and the next run gets the same ones. The exit
    code is the command's.

    \b
    Examples:
      resay run -- inspect eval task.py
      resay run --record agent.json -- python agent.py
      resay run --replay agent.json -- python agent.py
    """
    _check(given)
    environ = child.for_resay(os.environ)
    settings = load_settings(environ, cache_file=LOCAL_CACHE)
    settings = with_rules(settings, given["ignore_field"], given["ignore_text"])
    try:
        sys.exit(shell.run(_run(command, settings, environ, given)))
    except child.NotStarted as error:
        shell.complain(f"Error: {error}")
        sys.exit(error.exit_code)


def _check(given: dict[str, Any]) -> None:
    if given["record"] and given["replay"]:
        raise click.UsageError("Give --record or --replay, not both.")
    if given["gateway"] is not None and any(given[name] for name in _ONLY_EMBEDDED):
        raise click.UsageError("Recordings and ignore rules cannot be used with --gateway.")
    for path in given["ignore_field"]:
        check_field("--ignore-field", path)
    for pattern in given["ignore_text"]:
        check_pattern("--ignore-text", pattern)
    if given["record"]:
        recording.require_replaceable(given["record"])


async def _run(
    command: Sequence[str], settings: Settings, environ: dict[str, str], given: dict[str, Any]
) -> int:
    stopping = Stopping(lambda message: shell.complain(f"resay: {message}"))
    session = _session(settings, environ, given, stopping)
    needs_keys = not (given["replay"] or given["gateway"])
    async with session.serving(child.label_of(command)) as handler, open_listener() as listener:
        listener.handler = handler
        changes = child.for_program(environ, listener.url, settings, needs_keys=needs_keys)
        shell.tune_collector()
        hooks = (allow_many_connections, stopping.asked.set)
        code = await child.run_child(command, os.environ | changes, *hooks)
        shell.set_on_signals(stopping.now)
    first, *rest = await session.summary()
    if not (session.counts.requests or rest):
        rest.append("If it calls a model, it may set a base URL of its own.")
    for line in (f"resay: {first}", *rest):
        shell.complain(printable(line))
    return _finish(session, given["record"], code) if isinstance(session, LocalRun) else code


def _session(
    settings: Settings, environ: dict[str, str], given: dict[str, Any], stopping: Stopping
) -> LocalRun | RemoteRun:
    fallbacks = {None: "same_model", True: "on", False: "off"}[given["fallbacks"]]
    terms = RunDefaults(new_run_id(), given["namespace"], given["mode"], given["sample"], fallbacks)
    if given["gateway"] is not None:
        return RemoteRun(given["gateway"], environ, terms)
    replays = given["replay"] and recording.read(given["replay"])
    return LocalRun(
        settings, environ, terms, records=bool(given["record"]), replays=replays, stopping=stopping
    )


def _finish(session: LocalRun, record: Path | None, code: int) -> int:
    if record and record.exists() and (code or not session.recorder):
        why = "the command failed" if code else "there is nothing to record"
        shell.complain(f"{record} is left as it was, since {why}.")
    elif record:
        session.recorder.write(record)
    return code or int(bool(session.unrecorded))  # a command may hide the error that it was given
