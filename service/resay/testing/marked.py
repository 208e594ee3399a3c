"""Records or replays each test that is marked `resay`."""

import hashlib
import os
import re
import tempfile
from collections.abc import Coroutine, Generator, Sequence
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from typing import Any, TypeVar

import pytest
from msgspec.structs import asdict, replace

from resay.core.errors import ResayError
from resay.core.loop_thread import LoopThread
from resay.core.settings import LOCAL_CACHE, Settings, load_settings
from resay.core.settings.checks import check_rules
from resay.core.text import printable
from resay.engine.explain.causes import Rules
from resay.gateway.run import child, recording
from resay.gateway.run.local import LocalRun, RunDefaults, new_run_id, open_listener, with_rules

_T = TypeVar("_T")

_RECORD = "To record it, run it with --resay-record."
_UNUSED = (
    "This test is marked `resay`, but no request came through resay. Make its client inside the "
    "test or a fixture, and not on import, and give it no base URL."
)


class _Marker:
    """The arguments of `pytest.mark.resay`."""

    def __init__(
        self,
        file: str | Path | None = None,
        *,
        ignore_fields: str | Sequence[str] = (),
        ignore_text: str | Sequence[str] = (),
    ) -> None:
        self.file = file
        self.fields = (ignore_fields,) if isinstance(ignore_fields, str) else tuple(ignore_fields)
        self.text = (ignore_text,) if isinstance(ignore_text, str) else tuple(ignore_text)
        check_rules("The marker's ", self.fields, self.text)


class MarkedTests:
    """Serves the tests that are marked `resay`.

    One port serves them all, since a fixture's client may outlive its first test.

    Its event loop has a thread of its own, since a test may block or have a loop.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._records: bool = config.getoption("--resay-record")
        self._root = config.rootpath
        self._scratch = tempfile.TemporaryDirectory(prefix="resay-")
        self._thread = LoopThread(open_listener, lambda: ResayError("pytest has ended"))
        self._listener = self._wait(self._thread.resource())
        self._present: tuple[LocalRun, Path] | None = None
        self._for_test = ExitStack()
        self._passed = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        problem = None
        if mark := item.get_closest_marker("resay"):
            try:
                self._begin(item, _Marker(*mark.args, **mark.kwargs))
            except ResayError as error:
                problem = str(error)
        if problem:
            pytest.fail(problem, pytrace=False)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None]:
        try:
            yield
        except Exception:
            if not (why := self._unrecorded()):
                raise
        else:
            unused = self._present and not self._present[0].counts.requests
            why = self._unrecorded() or (_UNUSED if unused else None)
        if why:  # even if the test has hidden the error that it was given
            pytest.fail(why, pytrace=False)
        self._passed = True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None]:
        try:
            return (yield)
        finally:
            self._end()

    def pytest_unconfigure(self) -> None:
        self._for_test.close()
        self._thread.close().result()
        self._scratch.cleanup()

    def _begin(self, item: pytest.Item, marker: _Marker) -> None:
        path = item.path.parent / (marker.file or _file_of(item))
        environ = child.for_resay(os.environ)
        settings = with_rules(self._settings(environ), marker.fields, marker.text)
        opened = AsyncExitStack()
        self._for_test.callback(lambda: self._wait(opened.aclose()))
        session = self._wait(self._open(settings, environ, path, item.nodeid, opened))
        self._present, self._passed = (session, path), False
        url, patch = self._listener.url, self._for_test.enter_context(pytest.MonkeyPatch.context())
        changes = child.for_program(environ, url, settings, needs_keys=self._records)
        for name, value in changes.items():
            patch.setenv(name, value)

    def _settings(self, environ: dict[str, str]) -> Settings:
        """Recording again pays only for what has changed. A replay leaves nothing behind."""
        settings = load_settings(environ, cache_file=str(self._root / LOCAL_CACHE))
        scratch = f"{self._scratch.name}/db"
        return settings if self._records else replace(settings, cache_file=scratch)

    async def _open(
        self,
        settings: Settings,
        environ: dict[str, str],
        path: Path,
        label: str,
        opened: AsyncExitStack,
    ) -> LocalRun:
        replays = None
        if self._records:
            recording.require_replaceable(path)
        else:
            replays = recording.read(path) if path.exists() else recording.recording_of()
        terms = RunDefaults(new_run_id())
        session = LocalRun(settings, environ, terms, records=self._records, replays=replays)
        self._listener.handler = await opened.enter_async_context(session.serving(label))
        return session

    def _unrecorded(self) -> str | None:
        if not (self._present and self._present[0].unrecorded):
            return None
        session, path = self._present
        if not path.exists():
            return f"This test has no recording at {path}. {_RECORD}"
        lines = (f"A request is not in {path}.", *session.unrecorded[0].lines(_as_marker), _RECORD)
        return "\n".join(map(printable, lines))

    def _end(self) -> None:
        present, self._present, self._listener.handler = self._present, None, None
        self._for_test.close()
        if present and present[0].recorder and (self._passed or not present[1].exists()):
            present[0].recorder.write(present[1])

    def _wait(self, work: Coroutine[Any, Any, _T]) -> _T:
        return self._thread.submit(lambda: work).result()


def _as_marker(rules: Rules) -> str:
    given = (f"{name}={value!r}" for name, value in asdict(rules).items() if value)
    return f"@pytest.mark.resay({', '.join(given)})"


def _file_of(item: pytest.Item) -> Path:
    """A name that is not plain gets a hash, so that no two share a file on any file system."""
    names = [each.name for each in item.listchain() if isinstance(each, pytest.Class)]
    name = ".".join([*names, item.name])
    plain = re.sub(r"[^A-Za-z0-9_.-]+", "-", name)[:100].rstrip("-")
    if plain != name:
        plain += "-" + hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return Path("recordings", item.path.stem, f"{plain}.json")
