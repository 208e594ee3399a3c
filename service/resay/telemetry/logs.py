"""Structured logs. Prompts and credentials never reach them."""

import logging
import sys
import time
import traceback
from typing import cast

import structlog
from structlog.stdlib import BoundLogger, ProcessorFormatter
from structlog.typing import EventDict

# These write whole frames, request lines and URLs. resay logs their failures in its own words.
_SILENCED = ("aiormq", "aio_pika", "pamqp", "aiohttp")
_REPEAT_EVERY_S = 60


def get_logger(name: str) -> BoundLogger:
    """A logger that writes through `logging`, so that a program using resay stays in charge."""
    steps = [structlog.stdlib.filter_by_level, structlog.stdlib.render_to_log_kwargs]
    logger = structlog.wrap_logger(logging.getLogger(name), steps, BoundLogger)
    return cast(BoundLogger, logger.bind())


class Throttled:
    """Logs a fault that may repeat at once, and then once a minute with how often it came."""

    def __init__(self, logger: BoundLogger) -> None:
        self._logger = logger
        self._events: dict[str, tuple[float, int]] = {}  # when each is next logged, and its count

    def warning(self, event: str, **facts: object) -> None:
        due, times = self._events.get(event, (0.0, 0))
        if (now := time.monotonic()) < due:
            self._events[event] = (due, times + 1)
        else:
            self._logger.warning(event, **facts, times=times + 1)
            self._events[event] = (now + _REPEAT_EVERY_S, 0)


def _without_exception_text(_logger: object, _method: str, event: EventDict) -> EventDict:
    """Keep an exception's type and stack. Its message may quote a prompt."""
    if info := event.pop("exc_info", None):
        frames = traceback.extract_tb(info[2])[-20:]
        event["exception"] = info[0].__name__
        event["stack"] = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames]
        event["event"] = str(event["event"]).partition("\n")[0]
    return event


def configure(level: str) -> None:
    """Write one JSON object a line to standard error."""
    handler = logging.StreamHandler(sys.stderr)
    steps = (
        structlog.stdlib.ExtraAdder(),
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        _without_exception_text,
        ProcessorFormatter.remove_processors_meta,
        structlog.processors.JSONRenderer(),
    )
    handler.setFormatter(ProcessorFormatter(processors=steps))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("resay").setLevel(level.upper())
    for name in _SILENCED:
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
