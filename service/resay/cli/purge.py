"""`resay purge`: removes what is stored, from every place that has it."""

import time
from collections import Counter
from collections.abc import AsyncIterator

import click

from resay.backends import open_broker
from resay.backends.broker.queues import Queues
from resay.backends.store import purging
from resay.backends.store.base import Address, Store
from resay.backends.store.purging import Selection
from resay.cli.dead_queue import Choice, DeadQueue, is_selected
from resay.cli.shell import checked_name, complain, print_json, run_on_store, settings_here
from resay.core.errors import BrokerDown, CacheDown, ConfigError, ResayError
from resay.core.files import names_on_disk
from resay.core.settings import Settings
from resay.core.text import counted
from resay.protocol import end_users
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
    "bucket": ("bucket_objects", "bucket object"),
    "dead": ("dead_letters", "dead letter"),
}


class Purge:
    """One pass through every place, which counts what is selected and may remove it."""

    def __init__(self, settings: Settings, selection: Selection, *, removes: bool) -> None:
        self.found: Counter[str] = Counter()  # by kind
        self.removed = 0
        self.unreached: list[str] = []
        self._settings = settings
        self._selection = selection
        self._removes = removes

    async def everywhere(self, store: Store) -> None:
        """Purge the bucket, the store and the dead letters, and note those not reached."""
        selection = self._selection
        if store.bucket and not selection.tool:
            await self._record(store)
            await self._bucket(store, purging.find_in_bucket(store.bucket, selection))
        await self._record(store)  # again, for what was copied from the bucket meanwhile
        await self._store(store)
        if not (self._settings.cache_file or selection.tool):
            try:
                await self._dead_letters()
            except (BrokerDown, ConfigError) as error:
                self.unreached.append(f"Dead letters were not reached. {error}")

    async def expired(self, store: Store) -> None:
        if store.bucket is None:
            raise ConfigError("--expired is for a bucket. Set RESAY_BUCKET_URL")
        namespace = self._selection.namespace
        await self._bucket(store, purging.find_expired(store.bucket, namespace, time.time()))

    async def _record(self, store: Store) -> None:
        """Record the purge, so that no call that is under way stores what it matches."""
        if self._removes:
            await purging.record(store, self._selection)

    async def _bucket(self, store: Store, batches: AsyncIterator[list[Address]]) -> None:
        assert store.bucket
        try:
            async for batch in batches:
                self.found["bucket"] += len(batch)
                if self._removes:
                    await store.bucket.remove(batch)
                    self.removed += len(batch)
        except CacheDown as down:
            self.unreached.append(str(down))

    async def _store(self, store: Store) -> None:
        with names_on_disk() as names:
            async for batch in purging.find(store, self._selection):
                self.found.update(at.kind for name, at in batch.items() if names.add(name))
            for step in names.in_steps() if self._removes else ():
                self.removed += await store.contents.remove(step)

    async def _dead_letters(self) -> None:
        settings = self._settings
        async with (
            open_broker(settings, "purge") as broker,
            DeadQueue(broker, Queues(settings.prefix)).letters(Choice()) as letters,
        ):
            async for letter in letters:
                if is_selected(letter, self._selection, settings):
                    self.found["dead"] += 1
                    if self._removes:
                        letter.remove()
                        self.removed += 1


@click.command()
@click.option(
    "--namespace",
    "-n",
    callback=checked_name,
    help="Look only here. With no other option, remove all of it.",
)
@click.option("--key", "keys", multiple=True, help="The answer with this key. Can be repeated.")
@click.option("--model", callback=checked_name, help="Answers to requests for this model.")
@click.option("--user", callback=checked_name, help="What was stored for this end user.")
@click.option("--tool", callback=checked_name, help="The cached results of this tool.")
@click.option("--expired", is_flag=True, help="The bucket's objects that are past their lifetime.")
@click.option("--dry-run", is_flag=True, help="Count, and remove nothing.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--json", "as_json", is_flag=True, help="Report as JSON.")
def purge(
    namespace: str | None,
    keys: tuple[str, ...],
    model: str | None,
    user: str | None,
    tool: str | None,
    expired: bool,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Remove stored answers or tool results.

    It counts what matches all the options, and asks before it removes that from the store, the
    bucket and the dead letters. Names are exact, never patterns. Without --namespace, it looks in
    every namespace.

    \b
    Examples:
      resay purge --namespace evals
      resay purge --user customer-42 --yes
      resay purge --key "$(resay key request.json)"
    """
    fingerprint = user and end_users.fingerprint(user)
    selection = Selection(namespace, frozenset(keys), model, tool, user=fingerprint)
    settings = settings_here()
    _check(selection, expired)

    def go_through(*, removes: bool) -> Purge:
        one = Purge(settings, selection, removes=removes)
        run_on_store(settings, one.expired if expired else one.everywhere)
        return one

    done = first = go_through(removes=yes and not dry_run)
    click.echo(_found_text(first.found), err=as_json)
    if not (yes or dry_run):
        if first.found.total():
            _confirm()
        done = go_through(removes=True)  # a call may have ended meanwhile
    if done.removed:
        click.echo("Removed.", err=as_json)
    if as_json:
        counts = {name: first.found[kind] for kind, (name, _) in _KINDS.items()}
        print_json({"found": counts, "removed": done.removed})
    if done.unreached:
        raise ResayError(f"{'. '.join(done.unreached)}. Run this again once that is mended")


def _check(selection: Selection, expired: bool) -> None:
    if expired and (selection.goes_by_contents or selection.tool):
        raise click.UsageError("--expired goes only with --namespace.")
    if selection == Selection() and not expired:
        raise click.UsageError("Say what to remove: --namespace, --key, --model, --user or --tool.")
    if selection.tool and selection.goes_by_contents:
        raise click.UsageError("A tool's results have no key, model or user. Purge them apart.")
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
