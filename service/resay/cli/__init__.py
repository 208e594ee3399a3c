"""The `resay` command."""

import click

from resay.cli import dead, demo, diff, doctor, explain, purge, requests, serve, stats, transfer, up
from resay.cli.batch.command import batch
from resay.cli.shell import Commands


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="resay")
def main() -> None:
    """A queue and a cache in front of LLM providers.

    Settings come from RESAY_* variables and resay.toml. To see it work, run `resay demo`.
    """


for _command in (
    demo.demo,
    up.up,
    serve.worker,
    serve.gateway,
    serve.scripted_provider,
    requests.send,
    requests.key,
    dead.dead,
    doctor.doctor,
    batch,
    diff.diff,
    explain.explain,
    stats.stats,
    purge.purge,
    transfer.export,
    transfer.import_,
):
    main.add_command(_command)
