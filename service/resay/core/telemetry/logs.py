"""Structured logs. Prompts and credentials never reach them."""

import functools
import json
import logging
import sys
import time
import traceback
from datetime import UTC, datetime

# These write whole frames, request lines and URLs. resay logs their failures in its own words.
_SILENCED = ("aiormq", "aio_pika", "pamqp", "aiohttp")
_REPEAT_EVERY_S = 60
_OWN_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_encode = json.JSONEncoder(default=repr).encode


class Logger:
    """A logger of events with named facts.

    It writes through `logging`, so that a program using resay stays in charge.

    Facts become a record's extra fields. `facts` are those of every record.
    """

    def __init__(self, name: str, **facts: object) -> None:
        self._logger, self._facts = logging.getLogger(name), facts
        self.is_enabled_for = self._logger.isEnabledFor
        self.info = functools.partial(self.log, logging.INFO)
        self.warning = functools.partial(self.log, logging.WARNING)

    def log(self, level: int, event: str, **facts: object) -> None:
        self._logger.log(level, event, extra=self._facts | facts)

    def exception(self, event: str) -> None:
        self._logger.exception(event, extra=self._facts)


class Throttled:
    """Logs a fault that may repeat at once, and then once a minute with how often it came."""

    def __init__(self, logger: Logger) -> None:
        self._logger = logger
        self._events: dict[str, tuple[float, int]] = {}  # when each is next logged, and its count

    def warning(self, event: str, **facts: object) -> None:
        due, times = self._events.get(event, (0.0, 0))
        if (now := time.monotonic()) < due:
            self._events[event] = (due, times + 1)
        else:
            self._logger.warning(event, **facts, times=times + 1)
            self._events[event] = (now + _REPEAT_EVERY_S, 0)


class _JsonFormatter(logging.Formatter):
    """Writes a log record as one JSON object."""

    def format(self, record: logging.LogRecord) -> str:
        at = datetime.fromtimestamp(record.created, UTC).isoformat().replace("+00:00", "Z")
        extra = {name: value for name, value in vars(record).items() if name not in _OWN_FIELDS}
        line = {"event": record.getMessage(), **extra}
        line |= {"level": record.levelname.lower(), "timestamp": at}
        if (info := record.exc_info) and info[0]:
            # Only its type and stack, since an exception's message may quote a prompt.
            frames = traceback.extract_tb(info[2])[-20:]
            line["exception"] = info[0].__name__
            line["stack"] = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames]
            line["event"] = line["event"].partition("\n")[0]
        return _encode(line)


def configure(level: str) -> None:
    """Write one JSON object a line to standard error."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("resay").setLevel(level.upper())
    for name in _SILENCED:
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
