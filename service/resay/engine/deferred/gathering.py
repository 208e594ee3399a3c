"""The lines of a batch that has not been submitted yet, and what they are sent as."""

import asyncio
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

from resay.backends.providers.batches import BatchApi
from resay.core import jsontext
from resay.core.jsontext import Json
from resay.engine.collected import Member
from resay.engine.deferred.book import Batch
from resay.engine.prompt_cache import Prefix
from resay.protocol.apis.base import Api

_AROUND_A_LINE = 300  # bytes: its id, its route and its markers
_LEAST_READERS = 5  # an hour's write costs as much as four reads save
_LEAST_IF_AUTOMATIC = 50  # such a cache may be cold again by the time that the batch is run
_KEPT_PREFIXES = 4  # how many of a line's first prefixes are kept, and of its last
_LINES_AT_ONCE = 50
_LOOK_AGAIN_S = 1


class Line(NamedTuple):
    """One request of a batch."""

    id: str
    member: Member
    tokens: int
    dollars: tuple[float, float]  # what it is likely to cost, and the most
    prefixes: Sequence[Prefix]
    inputs: int = 1
    offset: int = 0
    size: int = 0


class Gathering:
    """Collects the lines of an open batch in a temporary file. Close it.

    It ends when it is full, when no line has come for `quiet_s`, or after `longest_s`. `times`
    gives those two, and the shortest that it has given count.
    """

    def __init__(
        self, batch: Batch, limits: type[BatchApi], times: Callable[[], tuple[float, float]]
    ) -> None:
        self.batch = batch
        self.lines: dict[str, Line] = {}
        self.refusals = 0
        self._limits = limits
        self._clock = asyncio.get_running_loop().time
        self._times = times
        self._quiet_s, self._longest_s = times()
        self._opened_at = self._added_at = self._clock()
        self._inputs = self._bytes = self._coming = 0
        self._ended = asyncio.Event()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def close(self) -> None:
        self.end()
        self._file.close()

    def end(self) -> None:
        """Take no more lines."""
        self._ended.set()

    def takes(self, size: int, inputs: int) -> bool:
        """Whether one more line fits. If it does not, the gathering ends."""
        limits, size = self._limits, size + _AROUND_A_LINE
        if self._inputs + inputs > limits.most_lines or self._bytes + size > limits.most_bytes:
            self.end()
        return not self._ended.is_set()

    @contextmanager
    def adding(self, line: Line, body: bytes) -> Iterator[None]:
        """The line is added once the block has parked its request."""
        self._inputs += line.inputs
        self._bytes += len(body) + _AROUND_A_LINE
        self._coming += 1
        try:
            yield
            if not self._file.closed:  # else another process has taken over, and releases it
                ends = {*line.prefixes[:_KEPT_PREFIXES], *line.prefixes[-_KEPT_PREFIXES:]}
                offset, size = self._file.seek(0, 2), self._file.write(body)
                self.lines[line.id] = line._replace(prefixes=tuple(ends), offset=offset, size=size)
                self.batch.requests = len(self.lines)
        finally:
            self._coming, self._added_at = self._coming - 1, self._clock()

    async def complete(self) -> None:
        while (left_s := self._left_s()) > 0:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ended.wait(), min(left_s, _LOOK_AGAIN_S))
                break
        self.end()
        while self._coming:
            await asyncio.sleep(0.01)

    def _left_s(self) -> float:
        quiet_s, longest_s = self._times()
        self._quiet_s = min(self._quiet_s, quiet_s)
        self._longest_s = min(self._longest_s, longest_s)
        ends_at = min(self._added_at + self._quiet_s, self._opened_at + self._longest_s)
        return ends_at - self._clock()

    def body_of(self, line: Line, api: Api, mark: tuple[Prefix, bool] | None) -> Json:
        """A line's body. `mark` says which prefix is to be marked, and whether for an hour."""
        self._file.seek(line.offset)
        body: Json = jsontext.decode(self._file.read(line.size))
        if mark and not mark[0].marked:
            api.mark_prefix(body, list(api.prompt_blocks(body))[mark[0].block], for_an_hour=mark[1])
        return body

    async def write(
        self, to: IO[bytes], lines: Sequence[Line], as_sent: Callable[[Line], bytes]
    ) -> None:
        for number, line in enumerate(lines):
            to.write(as_sent(line))
            if number % _LINES_AT_ONCE == 0:
                await asyncio.sleep(0)


def within_quota(lines: Sequence[Line], room: float, *, alone: bool) -> Sequence[Line]:
    """The first lines that fit in `room` tokens.

    A batch that is `alone` tries at least one line, since the quota is only an estimate.
    """
    for count, line in enumerate(lines):
        if (room := room - line.tokens) < 0:
            return lines[: max(count, alone)]
    return lines


def shared_prefixes(lines: Sequence[Line], *, automatic: bool) -> Mapping[str, Prefix]:
    """For each line, the prefix that is worth the most, if enough of the others have it too."""
    counts = Counter(prefix.digest for line in lines for prefix in line.prefixes)
    least = _LEAST_IF_AUTOMATIC if automatic else _LEAST_READERS
    return {
        line.id: max(shared, key=lambda each: counts[each.digest] * each.tokens)
        for line in lines
        if (shared := [each for each in line.prefixes if counts[each.digest] >= least])
    }
