"""Answers a table's rows as batch jobs: one for all, and one for each round of asking again."""

import asyncio
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

from msgspec.structs import replace

from resay.backends.store.records import Counts, plus
from resay.client.batch.items import JobOptions, RunOptions
from resay.client.batch.run import Show, Source, run_job
from resay.client.batch.runner import Stop
from resay.client.batch.tally import Tally
from resay.client.tables.answers import AnswerReader, Column
from resay.client.tables.question import Question, unknown_column
from resay.core import jsontext
from resay.core.errors import InputError, Refused
from resay.core.files import Record
from resay.core.jsontext import Json
from resay.core.settings import Settings
from resay.core.tasks import Stopping
from resay.core.text import counted
from resay.engine.channel.base import Channel
from resay.protocol.messages import Result, check_size, decode_reply

_TRIES = 3
_REMARK = "\n\nAnswer {} did not fit the JSON Schema: {}. Answer again, with JSON that fits it."
_LAST_COLUMNS = [Column("error", "string"), Column("cache", "string"), Column("cost_usd", "number")]


class Row(NamedTuple):
    """One row of a table, with its line, or its number where it has no lines."""

    line: int
    cells: Mapping[str, Any]


class TableJob:
    """Asks one question of every row of a table, and keeps the answers in a temporary file.

    Making it checks every row, and it must be closed. All of its methods raise InputError.
    """

    def __init__(
        self,
        names: Iterable[str],
        rows: Callable[[], Iterator[Row]],
        question: Question,
        shared: JobOptions,
        this_run: RunOptions,
        settings: Settings,
    ) -> None:
        self._rows, self._question, self._settings = rows, question, settings
        self._shared, self._this_run = shared, this_run
        self._reader, self.samples = AnswerReader(question), self._shared.per_line
        self.added = [Column("sample", "integer")] * (self.samples > 1)
        self.added += [*self._reader.columns, *_LAST_COLUMNS]
        self._check_columns(list(names))
        self.rows = self.to_ask = 0
        self.first_body: Json | None = None
        for row in rows():
            self._check_row(row)
        self.counts, self.asked_again = Counts(), 0  # of this run
        self.stopped: Stop | None = None
        self._spent = 0.0  # by all runs
        self._answers = sqlite3.connect("", check_same_thread=False)
        columns = "row, sample, cells, error, misfit, cache, cost, PRIMARY KEY (row, sample)"
        self._answers.execute(f"CREATE TABLE answers ({columns})")

    def close(self) -> None:
        self._answers.close()

    def _check_columns(self, names: list[str]) -> None:
        if not self._question.columns <= set(names):
            raise unknown_column(self._question.columns, names)
        taken = {name.casefold() for name in names}
        for name in (each.name for each in self.added):
            if name.casefold() in taken:
                raise InputError(
                    f"The output would have two columns named {name[:80]!r}. Rename the table's "
                    "column, or the schema's field"
                )
            taken.add(name.casefold())

    def _check_row(self, row: Row) -> None:
        try:
            body = self._question.body_for(row.cells)
            check_size(len(jsontext.encode(body)), self._settings.max_request_bytes - 1000)
        except UnicodeError:
            raise InputError(f"line {row.line}: its prompt is not UTF-8") from None
        except (InputError, Refused) as error:
            raise InputError(f"line {row.line}: {error}") from None
        self.rows, self.to_ask = self.rows + 1, self.to_ask + bool(body)
        self.first_body = self.first_body or body

    # Asking

    def source(self) -> Source:
        """The input of the first round, which has a line for each row with a prompt."""
        return Source(self._records, self._shared, self._this_run, self._settings)

    def output_in(self, folder: Path, tried: int = 0) -> Path:
        """A round's output file. A job's options are fixed, so other options get another file."""
        return folder / f"{zlib.crc32(jsontext.encode(self._shared)):08x}-{tried}.jsonl"

    async def run(self, channel: Channel, folder: Path, stopping: Stopping, show: Show) -> None:
        began, source, count = time.monotonic(), self.source(), self.to_ask
        for tried in range(_TRIES):
            tally = Tally(count, source.shared.per_line, stopping.say)
            log = self.output_in(folder, tried)
            ran = await run_job(channel, source, log, tally, stopping, show)
            self.counts, self.stopped = plus(self.counts, tally.counts), ran.stopped
            self._spent += ran.spent
            if self.stopped == "interrupted":
                return
            await self._take_answers(log)
            [count] = self._answers.execute("SELECT count(misfit) FROM answers").fetchone()
            if self.stopped or not count or tried + 1 == _TRIES:
                return
            stopping.say(f"Asking again for {counted(count, 'answer')} that broke the schema.")
            self.asked_again += count
            source = self._again(tried + 1, time.monotonic() - began)

    def _again(self, tried: int, taken_s: float) -> Source:
        """The input of a later round, limited to the time and the money that are left."""
        left = self._this_run
        if left.within_s:
            left = left._replace(within_s=max(left.within_s - taken_s, 0))
        if left.max_cost is not None:
            left = left._replace(max_cost=max(left.max_cost - self._spent, 1e-12))
        records = partial(self._misfits, tried)
        return Source(records, replace(self._shared, samples=1), left, self._settings)

    def _records(self) -> Iterator[Record]:
        for number, row in enumerate(self._rows()):
            if body := self._question.body_for(row.cells):
                yield self._record(str(number), row, body)

    def _misfits(self, tried: int) -> Iterator[Record]:
        """Ask again for answers that broke the schema. The remark gives each try its own key."""
        select = "SELECT sample, misfit FROM answers WHERE row = ? AND misfit NOT NULL"
        for number, row in enumerate(self._rows()):
            for sample, misfit in self._answers.execute(select, (number,)).fetchall():
                body = self._question.body_for(row.cells, _REMARK.format(tried, misfit))
                yield self._record(f"{number}#{sample}", row, body)

    def _record(self, id: str, row: Row, body: Json | None) -> Record:
        message = {"id": id, "api": self._question.api.name, "body": body}
        return Record(row.line, jsontext.encode(message))

    # The answers

    async def _take_answers(self, log: Path) -> None:
        with log.open("rb") as lines:
            for passed, line in enumerate(lines):
                self._take(cast(Result, decode_reply(line)))
                if passed % 100 == 0:  # a long file must not starve the connection
                    await asyncio.sleep(0)

    def _take(self, result: Result) -> None:
        row, _, sample = result.id.partition("#")
        values, error, misfit = self._reader.cells_of(result)
        outcome = result.cache.outcome if result.cache else None
        cost = result.usage.cost_usd if result.usage and outcome not in ("hit", "shared") else 0
        self._answers.execute(
            "REPLACE INTO answers VALUES (?1, ?2, ?3, ?4, ?5, ?6,"
            " ?7 + ifnull((SELECT cost FROM answers WHERE row = ?1 AND sample = ?2), 0))",
            (int(row), int(sample or 0), jsontext.encode(values), error, misfit, outcome, cost),
        )

    @property
    def answered(self) -> int:
        [count] = self._answers.execute("SELECT count(*) - count(error) FROM answers").fetchone()
        return int(count)

    def cells(self) -> Iterator[list[Any]]:
        """The cells of the `added` columns, for each sample of each row in turn."""
        select = "SELECT cells, error, cache, cost FROM answers WHERE row = ? AND sample = ?"
        why = f"the job stopped ({self.stopped})" if self.stopped else "its prompt is empty"
        for row in range(self.rows):
            for sample in range(self.samples):
                found = self._answers.execute(select, (row, sample)).fetchone()
                packed, error, cache, cost = found or (b"{}", f"not_asked: {why}", None, 0)
                values = map(jsontext.decode(packed).get, (e.name for e in self._reader.columns))
                last = [error, cache, None if cost is None else float(cost)]
                yield [*[sample] * (self.samples > 1), *values, *last]
