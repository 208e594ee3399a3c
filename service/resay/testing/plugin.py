"""The pytest plugin. Every project that has resay installed loads this, so it imports nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("resay").addoption(
        "--resay-record",
        action="store_true",
        help="Let tests that are marked `resay` call their provider, and write their recordings.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "resay(file=None, hosts=(), ignore_fields=(), ignore_text=()): replay this test's model "
        "calls from its recording, which --resay-record writes.",
    )


def pytest_collection_finish(session: pytest.Session) -> None:
    if any(item.get_closest_marker("resay") for item in session.items):
        from resay.testing.marked import MarkedTests

        session.config.pluginmanager.register(MarkedTests(session.config))
