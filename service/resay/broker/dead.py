"""The form of a dead letter: the message as it was, with headers that say what happened."""

from datetime import UTC, datetime
from typing import Literal

from resay.broker.publisher import Outgoing

REASON = "resay-reason"  # an error code, or NO_REPLY_QUEUE
DETAIL = "resay-detail"
KIND = "resay-kind"
DIED_AT = "resay-died-at"
VERSION = "resay-version"

NO_REPLY_QUEUE = "no_reply_queue"

Kind = Literal["request", "result"]


def dead_letter(message: Outgoing, kind: Kind, reason: str, detail: str) -> Outgoing:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    # Headers must fit in one frame.
    headers = {REASON: reason, DETAIL: detail[:1000], KIND: kind, DIED_AT: now, VERSION: 1}
    return message._replace(headers=headers)
