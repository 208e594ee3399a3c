"""Records or replays each test that is marked `resay`."""

import hashlib
import re
import tempfile
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from pathlib import Path

import pytest
from msgspec.structs import asdict

from resay.core.errors import ResayError
from resay.core.settings import LOCAL_CACHE
from resay.core.text import printable
from resay.engine.explain.causes import Rules
from resay.gateway.run.base import RunOptions
from resay.gateway.run.cached import in_this_process, with_lists
from resay.gateway.run.local import LocalRun

_RECORD = "To record it, run it with --resay-record."
_UNUSED = (
    "This test is marked `resay`, but no request came through resay. If it calls a model over "
    "HTTPS at a host that resay does not know, give the marker `hosts`."
)


class MarkedTests:
    """Runs each test that is marked `resay` as `resay.cached()` would."""

    def __init__(self, config: pytest.Config) -> None:
        self._records: bool = config.getoption("--resay-record")
        self._scratch = tempfile.TemporaryDirectory(prefix="resay-")
        # Recording again pays only for what has changed. A replay leaves nothing behind.
        folder = config.rootpath if self._records else Path(self._scratch.name)
        self._cache_file = str(folder / LOCAL_CACHE)
        self._run: LocalRun | None = None
        self._for_test = ExitStack()
        self._passed = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        problem = None
        if mark := item.get_closest_marker("resay"):
            try:
                self._begin(item, *mark.args, **mark.kwargs)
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
            why = self._unrecorded() or (_UNUSED if self._run and self._run.saw_no_call else None)
        if why:  # even if the test has hidden the error that it was given
            pytest.fail(why, pytrace=False)
        self._passed = True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None]:
        try:
            return (yield)
        finally:
            run, self._run = self._run, None
            self._for_test.close()
            if run and run.recorder and not run.recorder.is_empty:
                run.finish(failed=not self._passed)

    def pytest_unconfigure(self) -> None:
        self._for_test.close()
        self._scratch.cleanup()

    def _begin(
        self,
        item: pytest.Item,
        file: str | Path | None = None,
        *,
        hosts: str | Sequence[str] = (),
        ignore_fields: str | Sequence[str] = (),
        ignore_text: str | Sequence[str] = (),
    ) -> None:
        """Start recording or replaying a test. The arguments after `item` are the marker's."""
        path = item.path.parent / (file or _file_of(item))
        options = RunOptions(item.nodeid, cache_file=self._cache_file, test=item.nodeid)
        options = options._replace(record=path) if self._records else options._replace(replay=path)
        options = with_lists(options, "The marker's ", hosts, ignore_fields, ignore_text)
        run = self._for_test.enter_context(in_this_process(options))
        assert isinstance(run, LocalRun)
        self._run, self._passed = run, False

    def _unrecorded(self) -> str | None:
        replay = self._run and self._run.replay
        if not (self._run and replay and replay.unrecorded and (path := self._run.options.replay)):
            return None
        if not path.exists():
            return f"This test has no recording at {path}. {_RECORD}"
        first = replay.unrecorded[0]
        lines = (f"A request is not in {path}.", *first.lines(_as_marker), _RECORD)
        return "\n".join(map(printable, lines))


def _as_marker(rules: Rules) -> str:
    given = (f"{name}={value!r}" for name, value in asdict(rules).items() if value)
    return f"@pytest.mark.resay({', '.join(given)})"


def _file_of(item: pytest.Item) -> Path:
    """The path of a test's recording. A name that must be altered gets a hash to stay unique."""
    names = [each.name for each in item.listchain() if isinstance(each, pytest.Class)]
    name = ".".join([*names, item.name])
    plain = re.sub(r"[^A-Za-z0-9_.-]+", "-", name)[:100].rstrip("-")
    if plain != name:
        plain += "-" + hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return Path("recordings", item.path.stem, f"{plain}.json")
