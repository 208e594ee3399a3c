"""`resay.cached()`: a run inside the program's own process."""

import os
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from typing import Literal, TypeVar, get_args

from resay.core.errors import ConfigError, NotRecorded, ResayError
from resay.core.loop_thread import LoopThread, Reopening, result_of
from resay.core.settings.checks import check_rules
from resay.core.text import printable
from resay.gateway.run import make_run
from resay.gateway.run.base import Run, RunOptions
from resay.gateway.run.hooks import sitecustomize
from resay.gateway.run.hosts import check_host
from resay.gateway.run.proxy import Proxy, open_proxy
from resay.protocol.messages import Mode

_T = TypeVar("_T")

# It lasts as long as the process, since a client that is made in one block may outlive it. Its
# event loop has a thread of its own, since the program may block or have a loop.
_PROXY = Reopening(lambda: LoopThread(open_proxy, lambda: ResayError("Python is exiting")))


@contextmanager
def cached(
    *,
    record: str | Path | None = None,
    replay: str | Path | None = None,
    keep_on_failure: bool = False,
    hosts: str | Sequence[str] = (),
    ignore_fields: str | Sequence[str] = (),
    ignore_text: str | Sequence[str] = (),
    namespace: str | None = None,
    cache: Mode | None = None,
    sample: int | Literal["auto"] = "auto",
    fallbacks: bool | None = None,
) -> Iterator[None]:
    """Cache the model calls that this process makes inside a `with` block, as `resay run` does.

    Each entry is a new run. A replay that lacks a call, or answers none, raises NotRecorded.
    """
    if record and replay:
        raise ConfigError("Give `record` or `replay`, not both")
    if cache not in (None, *get_args(Mode)):
        raise ConfigError(f"`cache` is {cache!r}; use one of {', '.join(get_args(Mode))}")
    options = RunOptions(
        "resay.cached()",
        namespace,
        cache,
        sample,
        fallbacks,
        record=Path(record) if record else None,
        replay=Path(replay) if replay else None,
        keep_on_failure=keep_on_failure,
    )
    options = with_lists(options, "", hosts, ignore_fields, ignore_text)
    error = None
    with in_this_process(options) as run:
        try:
            yield
        except Exception as raised:
            error = raised
    first, *rest = _wait(lambda _: run.summary())
    ending = run.finish(failed=error is not None)
    told = [f"resay: {first}", *rest, *([] if ending.failed else ending.lines)]
    print("\n".join(map(printable, told)), file=sys.stderr)
    if ending.failed:
        raise NotRecorded("\n".join(map(printable, ending.lines or rest))) from error
    if error:
        raise error


def with_lists(
    options: RunOptions,
    where: str,
    hosts: str | Sequence[str],
    fields: str | Sequence[str],
    text: str | Sequence[str],
) -> RunOptions:
    """Check the hosts and ignore rules, and add them to the options. Raises ConfigError.

    Each list may be given as one string. `where` begins an error's message.
    """
    hosts, fields, text = (
        (each,) if isinstance(each, str) else tuple(each) for each in (hosts, fields, text)
    )
    check_rules(where, fields, text)
    for host in hosts:
        check_host(f"{where}hosts has one that", host)
    return options._replace(hosts=hosts, ignore_fields=fields, ignore_text=text)


@contextmanager
def in_this_process(options: RunOptions) -> Iterator[Run]:
    """Send this process's model calls through a run. Entering raises ConfigError or InputError."""
    opened = AsyncExitStack()

    async def begin(proxy: Proxy) -> tuple[Run, dict[str, str]]:
        run = make_run(options, os.environ, proxy)
        return run, await opened.enter_async_context(run.watching())

    sitecustomize.install()
    run, changes = _wait(begin)
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield run
    finally:
        for name, value in before.items():
            if os.environ.get(name) != changes[name]:  # the block has set it for itself
                continue
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
        _wait(lambda _: opened.aclose())


def _wait(work: Callable[[Proxy], Awaitable[_T]]) -> _T:
    return result_of(_PROXY.thread().use(work))
