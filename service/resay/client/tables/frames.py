"""`map_table`: a pandas, Polars or Arrow table in, and one of the same kind out."""

import asyncio
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from resay.client.batch.items import JobOptions, RunOptions
from resay.client.batch.tally import Tally
from resay.client.tables.answers import object_schema
from resay.client.tables.extra import arrow, needed
from resay.client.tables.job import Row, TableJob
from resay.client.tables.options import TableOptions
from resay.client.tables.question import Question
from resay.client.tables.writing import as_arrow
from resay.core.errors import InputError
from resay.core.jsontext import Json
from resay.core.settings import Settings
from resay.core.tasks import Stopping
from resay.core.text import dollars
from resay.engine.channel.base import Channel

DRAW_EVERY_S = 0.2


class FrameJob:
    """One call of `map_table`. Call `draw` on the caller's thread, which a notebook shows."""

    def __init__(self, frame: Any, model: str, options: TableOptions, settings: Settings) -> None:
        if unknown := options.keys() - TableOptions.__annotations__.keys():
            raise TypeError(f"map_table has no option {min(unknown)!r}")
        self._narwhals, given = needed("narwhals"), dict[str, Any](options)
        self._frame = self._narwhals.from_native(frame, eager_only=True)
        if (schema := given.pop("schema", None)) is not None:
            given["schema"] = object_schema(_described(schema))
        if not (given.get("samples", 1) >= 1 and given.get("concurrency", 1) >= 1):
            raise InputError("samples and concurrency must be at least 1")
        if (cap := given.get("max_cost")) is not None and not 0 < cap < math.inf:
            raise InputError("max_cost must be above 0")

        def some(*names: str) -> dict[str, Any]:
            return {name: given[name] for name in names if name in given}

        question = Question(model, **some("prompt", "system", "schema", "embed", "fields", "api"))
        shared = JobOptions(**some("namespace", "provider", "samples"))
        this_run = RunOptions(
            mode=given.get("cache"), **some("concurrency", "max_cost", "within_s")
        )
        self._names = list(map(str, self._frame.columns))
        self._job = TableJob(self._names, self._rows, question, shared, this_run, settings)
        self._tally: Tally | None = None
        total, shown = self._job.to_ask * self._job.samples, given.get("progress", True)
        self._bar = needed("tqdm").tqdm(total=total, unit=" rows", disable=not shown)

    def close(self) -> None:
        self.draw()
        self._bar.close()
        self._job.close()

    def _rows(self) -> Iterator[Row]:
        nulls = self._frame.select(self._narwhals.all().is_null())
        rows = zip(self._frame.iter_rows(), nulls.iter_rows(), strict=True)
        for number, (cells, missing) in enumerate(rows, 1):
            plain = (
                None if is_null else each for each, is_null in zip(cells, missing, strict=True)
            )
            yield Row(number, dict(zip(self._names, plain, strict=True)))

    async def run(self, channel: Channel) -> None:
        async def show(tally: Tally) -> None:
            self._tally = self._tally or tally  # asking again is not shown
            await asyncio.Future()

        with tempfile.TemporaryDirectory(prefix="resay-map-") as folder:
            await self._job.run(channel, Path(folder), Stopping(lambda _: None), show)

    def draw(self) -> None:
        if tally := self._tally:
            spent = max(tally.counts.dollars_spent, self._job.counts.dollars_spent)
            out = {"batches": len(tally.batches)} if tally.batches and tally.left else {}
            self._bar.set_postfix(out | {"spent": dollars(spent)}, refresh=False)
            self._bar.update(tally.total - tally.left - self._bar.n)

    async def keep_drawing(self) -> None:
        while True:
            self.draw()
            await asyncio.sleep(DRAW_EVERY_S)

    def result(self) -> Any:
        job, frame = self._job, self._frame
        table = arrow().table(as_arrow(job.added, list(job.cells())))
        added = self._narwhals.from_arrow(table, backend=frame.implementation)
        if job.samples > 1:
            frame = frame[[row for row in range(job.rows) for _ in range(job.samples)]]
        return frame.with_columns(*added.iter_columns()).to_native()


def _described(schema: Any) -> Json:
    if isinstance(schema, dict):
        return schema
    if hasattr(schema, "model_json_schema"):
        return dict(schema.model_json_schema())
    return msgspec.json.schema(schema)
