"""The bucket: a second tier of answers, in S3, GCS, Azure or a folder.

Format 1: one object for each value, named `<namespace>/<kind>/<key>[.<end user>]`. It holds the
word `resay`, the byte 1, a CRC-32 of its name and the rest, its expiry as a double, and the entry.
"""

import asyncio
import base64
import re
import struct
import zlib
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from resay.backends.store.address import Address
from resay.core import jsontext
from resay.core.errors import CacheCommandError, CacheDown, ConfigError
from resay.core.memory import ByteReservation
from resay.core.settings import shown_url
from resay.core.telemetry.findings import Finding
from resay.core.telemetry.logs import Logger

if TYPE_CHECKING:
    from obstore.store import ObjectStore

log = Logger(__name__)

BucketProblem = Literal["down", "slow", "unwritable"]
KINDS = ("answer", "unfit", "vector")
QUICK_S = 0.5  # a bucket that takes longer over a read is slow

_MAGIC, _VERSION = b"resay", 1
_HEAD = struct.Struct(">5sBId")
_PLAIN = re.compile(r"[a-z0-9_-]{1,128}")
_NAME = re.compile(rf"(.+)/({'|'.join(KINDS)})/(v[0-9]+)-([0-9a-f]{{64}})(?:\.([0-9a-f]+))?")
_PROBE = "resay.probe"  # no namespace's folder has a dot

_AT_ONCE = 128
_PROBE_EVERY_S = 1
_SLOWEST_BYTES_PER_S = 250_000
_REFUSAL = re.compile(r"status code: (40[0-7])|Permission denied|Read-only file|Not a directory")
_CAUSES = (r"<Code>(\w+)</Code>", r"(status code: \d+)", r": ([\w -]+) \(os error")


class BucketObject(NamedTuple):
    """What the bucket has at an address."""

    value: bytes | None = None  # None if there is nothing, or if it is damaged
    expires_at: float = 0
    version: bytes = b""  # by which it can be replaced. It is empty if there is nothing
    is_later_format: bool = False  # if so, it is to be left alone


def name_of(address: Address) -> str:
    """A namespace that some file system would not keep as it is, is written in base 32."""
    kind, folder, key, detail = address
    if not _PLAIN.fullmatch(folder):
        encoded = base64.b32encode(folder.encode()).decode().rstrip("=").lower()
        folder = "~" + "/".join(re.findall(".{1,200}", encoded))
    return f"{folder}/{kind}/{key.replace(':', '-')}{detail and '.'}{detail}"


def address_of(name: str) -> Address | None:
    """None for an object that is not resay's."""
    with suppress(ValueError):
        if found := _NAME.fullmatch(name):
            folder, kind, version, digest, detail = found.groups("")
            if folder.startswith("~"):
                encoded = folder[1:].replace("/", "").upper()
                folder = base64.b32decode(encoded + "=" * (-len(encoded) % 8)).decode()
            address = Address(kind, folder, f"{version}:{digest}", detail)
            return address if name_of(address) == name else None
    return None


def pack(name: str, value: bytes, expires_at: float) -> bytes:
    checksum = zlib.crc32(value, zlib.crc32(name.encode() + struct.pack(">d", expires_at)))
    return _HEAD.pack(_MAGIC, _VERSION, checksum, expires_at) + value


def unpack(name: str, raw: bytes, version: bytes) -> BucketObject:
    if len(raw) > _HEAD.size:
        magic, form, _, expires_at = _HEAD.unpack_from(raw)
        if pack(name, value := raw[_HEAD.size :], expires_at) == raw:
            return BucketObject(value, expires_at, version)
        return BucketObject(None, 0, version, magic == _MAGIC and form > _VERSION)
    return BucketObject(None, 0, version)


class Bucket:
    """Reads and writes the bucket's objects. Its methods raise CacheDown.

    Once it is down they fail at once, until `watch` finds it back. Making it raises ConfigError.
    """

    def __init__(self, url: str, timeout_s: float) -> None:
        self.address = shown_url(url)
        self.problems: dict[BucketProblem, str] = {}  # each with its words for an operator
        self.on_damaged: Callable[[], None] = lambda: None
        self._objects, self._root = _open(url)
        self._timeout_s = timeout_s
        self._slots = asyncio.Semaphore(_AT_ONCE)

    async def get_many(
        self, addresses: Sequence[Address], memory: ByteReservation | None = None
    ) -> list[BucketObject]:
        """Read the objects in order, including those that have expired."""
        reads = [asyncio.create_task(self._get(name_of(each), memory)) for each in addresses]
        try:
            return await asyncio.gather(*reads)
        finally:
            for read in reads:
                read.cancel()

    async def _get(self, name: str, memory: ByteReservation | None) -> BucketObject:
        async with self._request():
            try:
                found = await self._objects.get_async(self._root + name)
            except FileNotFoundError as error:
                if re.search("NoSuchBucket|ContainerNotFound", str(error)):
                    raise
                return BucketObject()
        meta = found.meta
        size = meta["size"]
        version = {"e_tag": meta["e_tag"], "version": meta["version"]}
        if memory:
            await memory.cover(size)
        async with self._request(size):
            raw = (await found.bytes_async()).to_bytes()
        got = unpack(name, raw, jsontext.encode({k: v for k, v in version.items() if v}))
        if got.value is None and not got.is_later_format:
            self.on_damaged()
        return got

    async def put(self, address: Address, value: bytes, expires_at: float, seen: bytes) -> bool:
        """Write unless the object has changed since it had the version that was `seen`."""
        mode: Any = "create"
        if seen:  # a folder cannot compare versions, so there the last repair wins
            mode = "overwrite" if self._root else jsontext.decode(seen)
        return await self._put(name := name_of(address), pack(name, value, expires_at), mode)

    async def put_many(self, values: Mapping[Address, bytes], expires_at: float) -> None:
        """Replace whatever is there."""
        named = ((name_of(address), value) for address, value in values.items())
        await asyncio.gather(
            *(self._put(name, pack(name, value, expires_at), "overwrite") for name, value in named)
        )

    async def _put(self, name: str, raw: bytes, mode: Any) -> bool:
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        async with self._request(len(raw), writes=True):
            try:
                await self._objects.put_async(
                    self._root + name, raw, mode=mode, use_multipart=False
                )
            except (AlreadyExistsError, PreconditionError):
                return False
        self._clear("unwritable")
        return True

    async def remove(self, addresses: Sequence[Address]) -> None:
        await asyncio.gather(*(self._remove(name_of(each)) for each in addresses))

    async def _remove(self, name: str) -> None:
        async with self._request(writes=True):
            with suppress(FileNotFoundError):
                await self._objects.delete_async(self._root + name)

    async def scan(self, namespace: str | None) -> AsyncIterator[dict[Address, int]]:
        """Batches of addresses, each with its size in bytes."""
        folder = "" if namespace is None else name_of(Address("", namespace)).rstrip("/")
        pages = self._objects.list(self._root + folder or None, chunk_size=1000)
        while True:
            async with self._request(1 << 20):
                page = await anext(pages, None)
            if page is None:
                return
            found = ((address_of(e["path"].removeprefix(self._root)), e["size"]) for e in page)
            yield {at: size for at, size in found if at and namespace in (None, at.namespace)}

    # Its health

    @asynccontextmanager
    async def _request(self, size: int = 0, *, writes: bool = False) -> AsyncIterator[None]:
        from obstore.exceptions import BaseError

        async with self._slots:  # waiting for one is outside the timeout
            if down := self.problems.get("down"):
                raise CacheDown(down)
            try:
                async with asyncio.timeout(self._timeout_s + size / _SLOWEST_BYTES_PER_S):
                    yield
            except (BaseError, OSError) as error:
                if writes and _REFUSAL.search(str(error)):
                    words = f"refuses writes ({_cause(error)})"
                    raise CacheCommandError(self._note("unwritable", words)) from None
                raise CacheDown(self._note("down", f"cannot be used ({_cause(error)})")) from None

    def note_slow(self) -> str:
        return self._note("slow", f"takes over {QUICK_S} s to answer")

    async def watch(self) -> None:
        """Find out when it is back, or quick again. It runs until it is cancelled."""
        from obstore.exceptions import BaseError

        clock = asyncio.get_running_loop().time
        while True:
            await asyncio.sleep(_PROBE_EVERY_S)
            if self.problems.keys() & {"down", "slow"}:
                with suppress(BaseError, OSError):
                    async with asyncio.timeout(self._timeout_s):
                        began = clock()
                        await self._objects.list(self._root + _PROBE).collect_async()
                    self._clear("down")
                    if clock() - began < QUICK_S:
                        self._clear("slow")

    async def examine(self) -> Finding:
        """What `resay doctor` says."""
        try:
            await self._put(_PROBE, b"", "overwrite")
            overwrites = await self._put(_PROBE, b"", "create")
            async with self._request():
                await self._objects.list(self._root + _PROBE).collect_async()
            await self._remove(_PROBE)
        except CacheDown as down:
            fix = "Check RESAY_BUCKET_URL, and credentials that may read, write, list and delete."
            return Finding("fail", "bucket", str(down), fix)
        if overwrites:
            found = f"{self.address} has no conditional writes, so the last write wins"
            return Finding("warn", "bucket", found, "Upgrade its server.")
        return Finding("ok", "bucket", f"{self.address} takes writes")

    def _note(self, problem: BucketProblem, words: str) -> str:
        if problem not in self.problems:
            self.problems[problem] = f"The bucket {self.address} {words}"
            log.warning(f"bucket {problem}", cause=self.problems[problem])
        return self.problems[problem]

    def _clear(self, problem: BucketProblem) -> None:
        if self.problems.pop(problem, None):
            log.info(f"bucket no longer {problem}", bucket=self.address)


def _open(url: str) -> tuple["ObjectStore", str]:
    """Make the client, with no I/O. A folder is reached from the root, since it may not exist."""
    try:
        from obstore.exceptions import BaseError
        from obstore.store import LocalStore, from_url
    except ImportError:
        why = "bucket_url needs resay's `bucket` extra: pip install obstore"
        raise ConfigError(why) from None
    parts = urlsplit(url)
    if parts.scheme == "file":
        return LocalStore(), unquote(parts.path).strip("/") + "/"
    options: dict[str, Any] = {
        "config": dict(parse_qsl(parts.query)),
        "client_options": {"allow_http": True, "timeout": timedelta(hours=1)},
        "retry_config": {"max_retries": 2},
    }
    try:
        return from_url(url.partition("?")[0], **options), ""
    except (BaseError, ValueError) as error:
        why = str(error).splitlines()[0]
        fix = "Check its options, and that this machine has root certificates"
        raise ConfigError(f"bucket_url cannot be used ({why}). {fix}") from None


def _cause(error: Exception) -> str:
    """An error's whole text is never shown, since it may quote a signed URL."""
    if isinstance(error, TimeoutError):
        return "no reply in time"
    text = str(error)
    if found := next(filter(None, (re.search(each, text) for each in _CAUSES)), None):
        return found[1]
    return "no credentials" if re.search("169.254|metadata|token", text) else "no connection"
