"""From the lines of the input to the requests that are still to be answered."""

import hashlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from resay.client.batch import formats
from resay.client.batch.tally import Tally
from resay.core import jsontext
from resay.core.errors import Refused, invalid
from resay.core.files import NameSet, Record
from resay.core.jsontext import Json, as_object
from resay.core.settings import Settings
from resay.engine.repeats import Repeats
from resay.protocol import apis
from resay.protocol.messages import MAX_ID_BYTES, Mode, Request, Result, check_size, decode_request


class JobOptions(Struct, frozen=True):
    """The options that change what a job's requests ask. A job keeps them to its end."""

    namespace: str | None = None
    provider: str | None = None
    samples: int | Literal["auto"] = 1  # "auto" means 1; `per_line` is always a number
    model: str | None = None
    fallbacks: bool = True
    sample: int | None = None
    other_models: bool = False  # whether a fallback may answer with another model

    def __post_init__(self) -> None:
        force_setattr(self, "samples", self.per_line)

    @property
    def per_line(self) -> int:
        return 1 if self.samples == "auto" else self.samples


class RunOptions(NamedTuple):
    """The options that may differ between runs of one job."""

    concurrency: int = 256
    timeout_s: float = 3600
    max_cost: float | None = None
    mode: Mode | None = None
    within_s: float | None = None


class Item(NamedTuple):
    """One request of a job."""

    line: int
    name: str  # the user's id, with the sample's number if there are several
    namespace: str
    message: bytes  # empty once a request that can wait has been sent
    checksum: int  # of what it asks
    format: formats.Format
    echo: bytes = b""
    within_s: float | None = None

    @property
    def tag(self) -> str:
        """A hash of the name, which may itself be too long for a correlation id."""
        return hashlib.sha256(self.name.encode()).hexdigest()[:32]

    def is_same(self, checksum: int | None) -> bool:
        """Whether a recorded checksum is that of this request.

        A job's record may hold only the low 32 bits, which leave out the order of properties.
        """
        return checksum in (self.checksum, self.checksum & 0xFFFF_FFFF)

    def flaw_of(self, result: Result) -> str | None:
        """Why an answer is unfit to use. For a bypass, `cache.reason` does not say."""
        if not (result.cache and result.cache.reason):
            return None
        if self.message:
            api, dialect = apis.find((request := decode_request(self.message)).api)
            if not dialect:  # else its request is not in the API's own shape
                return api.uncacheable_reason(request.body, as_object(result.body))
        return None if result.cache.outcome in ("bypass", "degraded") else result.cache.reason


class ItemReader:
    """Turns a job's input lines into its requests."""

    def __init__(
        self,
        job_id: str,
        shared: JobOptions,
        this_run: RunOptions,
        settings: Settings,
        repeats: NameSet,
    ) -> None:
        self._job_id = job_id
        self._shared = shared
        self._this_run = this_run
        self._settings = settings
        self._repeats = Repeats(settings, repeats)

    def items(
        self, records: Iterable[Record], seen: NameSet, tally: Tally
    ) -> Iterator[Item | None]:
        """A bad line yields None, so that a long run of them cannot block the event loop."""
        for record in records:
            try:
                parsed = formats.parse(record.raw, str(record.line), self._shared.model)
                if not seen.add(name := parsed.request.id, record.line):
                    raise invalid(f"its id {name[:80]!r} is on line {seen.number_of(name)} too")
                yield from self._samples(record.line, parsed, tally)
            except Refused as refusal:
                tally.bad_line(record.line, str(refusal))
                yield None

    def _samples(self, line: int, parsed: formats.Parsed, tally: Tally) -> Iterator[Item]:
        request, count = self._with_options(parsed.request), self._shared.per_line
        if self._shared.samples != 1 and request.cache.sample:
            raise invalid("it sets cache.sample, and so cannot be used with --samples")
        repeat = self._repeats.number(jsontext.encode(replace(request, id="-")))
        tally.repeats += bool(repeat)
        checksum = _checksum(request, repeat)
        for sample in range(count):
            name, cache = request.id if count == 1 else f"{request.id}#{sample}", request.cache
            if count > 1 or repeat is not None:
                cache = replace(cache, sample=(repeat or 0) * count + sample)
            message = jsontext.encode(replace(request, id=self._request_id(name), cache=cache))
            check_size(len(message), self._settings.max_request_bytes)
            yield Item(
                line,
                name,
                request.namespace,
                message,
                checksum,
                parsed.format,
                parsed.echo,
                request.within_s,
            )

    def _with_options(self, request: Request) -> Request:
        request.namespace = self._shared.namespace or request.namespace
        request.provider = self._shared.provider or request.provider
        if not self._shared.fallbacks:
            request.fallbacks = False
        elif request.fallbacks is None and not self._shared.other_models:
            request.fallbacks = "same_model"
        if request.cache.sample is None:
            request.cache = replace(request.cache, sample=self._shared.sample)
        if self._this_run.mode:
            request.cache = replace(request.cache, mode=self._this_run.mode)
        if self._this_run.within_s is not None:
            request.within_s = self._this_run.within_s
        if request.body.get("stream") is True:  # a file holds whole answers
            del request.body["stream"]
            request.body.pop("stream_options", None)
        return request

    def _request_id(self, name: str) -> str:
        """An id that is the same in every run, so that a request sent twice is paid for once."""
        if len((plain := f"{self._job_id}-{name}").encode()) <= MAX_ID_BYTES:
            return plain
        return f"{self._job_id}.{hashlib.sha256(name.encode()).hexdigest()}"


def _checksum(request: Request, number: int | None) -> int:
    scope = (request.api, request.namespace, request.provider, number or request.cache.sample or 0)
    fields = jsontext.encode_sorted((scope, request.headers, request.body))
    order = "\n".join(_property_names(request.body)) if b'"properties"' in fields else ""
    return zlib.crc32(order.encode()) >> 1 << 32 | zlib.crc32(fields)


def _property_names(body: Json) -> Iterator[str]:
    """The names of all schema properties, in their order, which affects the model's answer."""
    left: list[object] = [body]
    while left:
        if isinstance(value := left.pop(), dict):
            yield from as_object(value.get("properties"))
            left += [value[name] for name in sorted(value)]
        elif isinstance(value, list):
            left += value


def still_due(
    items: Iterable[Item | None], answered: Callable[[str], int | None], tally: Tally
) -> Iterator[Item | None]:
    """Replace with None each item whose result is in the output already.

    `answered` gives the checksum of the request that the output answers under a name.
    """
    for item in items:
        is_answered = item is not None and item.is_same(answered(item.name))
        tally.earlier += is_answered
        yield None if is_answered else item
