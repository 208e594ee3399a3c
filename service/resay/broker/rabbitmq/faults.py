"""What an error from RabbitMQ means, in words for an operator."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import contextmanager

from aiormq.exceptions import AMQPError, ChannelAccessRefused

from resay.broker.base import NotAllowed
from resay.core.errors import BrokerDown, ResayError

_USER = re.compile(r" for user '.*", re.S)


def cause_of(error: BaseException) -> str:
    """The broker's own words where it gave some, without the user's name."""
    name = type(error).__name__
    said = str(error.args[-1] or "") if isinstance(error, AMQPError) and error.args else ""
    text = _USER.sub("", said).encode(errors="replace").decode()
    return f"{name}: {text}" if text else name


def as_broker_down(error: BaseException) -> BaseException:
    """What to raise for an error from aiormq, which ends a lost channel's waits with any type."""
    task = asyncio.current_task()
    cancelled = isinstance(error, asyncio.CancelledError) and task and task.cancelling()
    if cancelled or isinstance(error, ResayError):
        return error
    if isinstance(error, ChannelAccessRefused):
        what = cause_of(error).partition(" - ")[2].removesuffix(" refused")
        return NotAllowed(
            f"RabbitMQ refuses {what}. Give the user in RESAY_AMQP_URL that permission"
        )
    return BrokerDown(f"The connection to RabbitMQ failed ({cause_of(error)})")


@contextmanager
def broker_errors() -> Iterator[None]:
    try:
        yield
    except (Exception, asyncio.CancelledError) as error:
        raise as_broker_down(error) from error.__cause__


def alarm_text(reason: str) -> str:
    """`reason` is the broker's, such as "low on memory"."""
    return (
        f"RabbitMQ has an alarm ({reason}), and takes no messages until it ends. "
        "Give it more memory or disk, or empty the queues that nobody reads"
    )


def too_old(version: str) -> str | None:
    """Why a worker must not use this version of RabbitMQ, if it must not."""
    if not version.startswith(("1.", "2.", "3.")):
        return None
    return (
        f"RabbitMQ is version {version}. Before 4.0 it drops a request that a worker hands back, "
        "so upgrade it to 4.0 or later"
    )
