"""The `resay` command."""

import importlib
from collections import UserDict
from typing import Any, cast

import click

from resay.core.errors import ResayError

# Each command's module and function, and its line in `resay --help`, which imports none of them.
_COMMANDS = {
    "batch": ("batch:batch", "Answer a file of requests, at low priority."),
    "cancel": ("requests:cancel", "Cancel a request, or all requests of a run."),
    "dead": ("dead:dead", "List, retry or drop dead letters."),
    "demo": ("demo:demo", "Show misses, hits, twins and a batch on temporary servers."),
    "diff": ("explain:diff", "Name the differences between two requests."),
    "doctor": ("doctor:doctor", "Check the broker, the queues, Redis and the providers."),
    "explain": ("explain:explain", "Say whether a request would hit and, if not, why."),
    "export": ("transfer:export", "Write a namespace's cache to a file."),
    "gateway": ("serve:gateway", "Serve the providers' own HTTP routes."),
    "import": ("transfer:import_", "Load a file from `resay export`."),
    "key": ("requests:key", "Print the cache key of each request in a file."),
    "log": ("runs:log", "List the runs in the journal, the latest first."),
    "map": ("map:map_", "Answer a prompt for each row of a table."),
    "purge": ("purge:purge", "Remove stored answers or tool results."),
    "result": ("requests:result", "Print a request's kept result."),
    "run": ("run:run", "Run a command, and cache its calls to providers."),
    "scripted-provider": ("serve:scripted_provider", "Serve scripted answers, with no model."),
    "send": ("requests:send", "Publish requests, and print their results."),
    "show": ("runs:show", "Show a run step by step, and why each miss missed."),
    "stats": ("stats:stats", "Show requests, hits, tokens, dollars and queues."),
    "up": ("up:up", "Run RabbitMQ, Redis, a worker and a gateway."),
    "worker": ("serve:worker", "Answer requests from RabbitMQ."),
}


class _Commands(UserDict[str, Any]):
    """Imports each command when it is first used."""

    def __getitem__(self, name: str) -> click.Command:
        if isinstance(listed := self.data[name], tuple):
            module, _, function = listed[0].partition(":")
            self.data[name] = getattr(importlib.import_module(f"resay.cli.{module}"), function)
        return cast(click.Command, self.data[name])


class _Group(click.Group):
    """The group of all commands. It reports resay's own errors without a traceback."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        from resay.cli.shell import report
        from resay.core.telemetry import logs

        logs.configure("error")  # a command reports in its own words; a server sets its level
        try:
            return super().invoke(ctx)
        except ResayError as error:
            ctx.exit(report(error))
        except KeyboardInterrupt:
            ctx.exit(130)


@click.group(
    cls=_Group,
    commands=_Commands(_COMMANDS),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="resay")
def main() -> None:
    """A queue and a cache in front of LLM providers.

    Settings come from RESAY_* variables and resay.toml. To see it work, run `resay demo`.
    """
