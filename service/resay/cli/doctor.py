"""`resay doctor`: check a set-up, and say what to fix."""

import os
import sys

import click

from resay.admin.doctor import examine
from resay.cli.shell import print_json, run, settings_here
from resay.core.text import printable

_COLORS = {"ok": "green", "warn": "yellow", "fail": "red"}


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def doctor(as_json: bool) -> None:
    """Check the broker, the queues, Redis and the providers.

    Run it with the workers' settings. It changes no queue and calls no model. The exit code is 1
    if a check fails.

    \b
    Example:
      resay doctor
    """
    findings = run(examine(settings_here(), os.environ))
    if as_json:
        print_json(findings)
    for each in [] if as_json else findings:
        level = click.style(f"{each.level:<5}", fg=_COLORS[each.level])
        click.echo(f"{level}{printable(each.subject)}: {printable(each.found)}")
        if each.fix:
            click.echo(f"     {printable(each.fix)}")
    sys.exit(any(each.level == "fail" for each in findings))
