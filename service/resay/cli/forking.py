"""Runs a server as several processes that start, drain and end as one."""

import asyncio
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Coroutine, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

from resay.cli.shell import complain, report, run, stop_on_signal
from resay.core.errors import ResayError
from resay.core.tasks import until_first

Serve = Callable[[asyncio.Event], Coroutine[Any, Any, None]]  # until the event is set


def run_forked(servers: Sequence[Serve]) -> int:
    """Give the exit code. If one process ends, all drain, and whatever runs resay restarts it."""
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=_child, args=(serve,)) for serve in servers]
    for child in children:
        child.start()
    run(_supervise(children))
    codes = [child.exitcode for child in children if child.exitcode != -signal.SIGTERM]
    failed = next(filter(None, codes), 0)
    if failed < 0:
        complain(f"Error: one of the processes was ended by {signal.Signals(-failed).name}")
    return 1 if failed < 0 else failed


async def _supervise(children: Sequence[BaseProcess]) -> None:
    await until_first(stop_on_signal().wait(), *map(_end_of, children))
    for child in children:
        child.terminate()
    for child in children:
        await _end_of(child)
        child.join()


async def _end_of(process: BaseProcess) -> None:
    ended, loop = asyncio.Event(), asyncio.get_running_loop()
    loop.add_reader(process.sentinel, ended.set)
    try:
        await ended.wait()
    finally:
        loop.remove_reader(process.sentinel)


def _child(serve: Serve) -> None:
    async def serve_while_parent_lives() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        asyncio.get_running_loop().add_reader(parent.sentinel, os._exit, 1)
        # Ctrl-C reaches it twice, from the terminal and from its parent.
        await serve(stop_on_signal(second_kills=False))

    try:
        run(serve_while_parent_lives())
    except ResayError as error:
        sys.exit(report(error))
