"""`resay run`: a proxy for one program, which caches, records or replays its model calls.

proxy.py takes each request, and a `Run` decides what becomes of one that may be a model call.
"""

from collections.abc import Mapping

from resay.core.tasks import Stopping
from resay.gateway.run.base import Run, RunOptions
from resay.gateway.run.local import LocalRun
from resay.gateway.run.proxy import Proxy
from resay.gateway.run.remote import RemoteRun


def make_run(
    options: RunOptions, environ: Mapping[str, str], proxy: Proxy, stopping: Stopping | None = None
) -> Run:
    """Make the run that the options ask for, inside a running event loop.

    Raises ConfigError or InputError.
    """
    if options.gateway is not None:
        return RemoteRun(options, environ, proxy)
    return LocalRun(options, environ, proxy, stopping)
