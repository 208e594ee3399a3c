"""`resay purge`: removes stored answers."""

from collections import Counter

import click

from resay.backends.store import purging
from resay.backends.store.base import Store
from resay.backends.store.purging import Selection
from resay.cli.shell import checked_name, complain, print_json, run_on_store, settings_here
from resay.core.errors import ResayError
from resay.core.files import NameSet, names_on_disk
from resay.core.text import counted
from resay.protocol.keys import KEY

_KINDS = {  # each kind's name in JSON, and in words
    "answer": ("answers", "answer"),
    "unfit": ("unfit_answers", "unfit answer"),
    "vector": ("vectors", "embedding"),
    "receipt": ("receipts", "redelivery receipt"),
    "tool": ("tool_results", "cached tool result"),
    "outcome": ("tool_outcomes", "tool call outcome"),
    "recent": ("digest_lists", "digest list"),
    "result": ("kept_results", "kept result"),
    "journal": ("journal_runs", "journal run"),
}


async def collect(
    store: Store, selection: Selection, names: NameSet, *, record: bool
) -> Counter[str]:
    """Add the names of what is selected, and count the new ones by kind.

    With `record`, no call that is under way will store what the selection matches.
    """
    if record:
        await purging.record(store, selection)
    found: Counter[str] = Counter()
    async for batch in purging.find(store, selection):
        found.update(address.kind for name, address in batch.items() if names.add(name))
    return found


async def remove(store: Store, names: NameSet) -> int:
    return sum([await store.contents.remove(step) for step in names.in_steps()])


@click.command()
@click.option("--namespace", "-n", callback=checked_name, help="Alone: all of this namespace.")
@click.option("--key", "keys", multiple=True, help="The answer with this key. Can be repeated.")
@click.option("--model", callback=checked_name, help="Answers to requests for this model.")
@click.option("--tool", callback=checked_name, help="The cached results of this tool.")
@click.option("--dry-run", is_flag=True, help="Count, and remove nothing.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--json", "as_json", is_flag=True, help="Report as JSON.")
def purge(
    namespace: str | None,
    keys: tuple[str, ...],
    model: str | None,
    tool: str | None,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Remove stored answers or tool results.

    It counts what matches all the options, and asks before it removes that. Names are exact, never
    patterns. Without --namespace, it looks in every namespace.

    \b
    Examples:
      resay purge --namespace evals
      resay purge --model gpt-4o-mini --yes
      resay purge --key "$(resay key request.json)"
    """
    selection, settings = Selection(namespace, frozenset(keys), model, tool), settings_here()
    _check(selection)
    with names_on_disk() as names:

        def find(*, record: bool) -> Counter[str]:
            return run_on_store(
                settings, lambda store: collect(store, selection, names, record=record)
            )

        certain = yes and not dry_run
        found, removed = find(record=certain), 0
        click.echo(_found_text(found), err=as_json)
        if not (certain or dry_run):
            if found:
                _confirm()
            find(record=True)  # a call may have ended meanwhile
        if not dry_run:
            removed = run_on_store(settings, lambda store: remove(store, names))
        if found and not dry_run:
            click.echo("Removed.", err=as_json)
    if as_json:
        counts = {name: found[kind] for kind, (name, _) in _KINDS.items()}
        print_json({"found": counts, "removed": removed})


def _check(selection: Selection) -> None:
    if selection == Selection():
        raise click.UsageError("Say what to remove: --namespace, --key, --model or --tool.")
    if selection.tool and (selection.keys or selection.model):
        raise click.UsageError("A tool's results have no key or model. Purge them separately.")
    for key in selection.keys:
        if not KEY.fullmatch(key):
            raise click.UsageError(f"{key!r} is not a key. Give all of what `resay key` prints.")


def _found_text(found: Counter[str]) -> str:
    counts = [counted(found[kind], noun) for kind, (_, noun) in _KINDS.items() if found[kind]]
    return f"Found {', '.join(counts)}." if counts else "Nothing stored matches."


def _confirm() -> None:
    try:
        if click.confirm("Remove them?", err=True):
            return
    except click.Abort as abort:
        complain("")
        if isinstance(abort.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
    raise ResayError("Nothing was removed. Answer y, or give --yes")
