"""Dead letters: the message as it was, with headers that say what happened."""

import hashlib
import secrets
from datetime import UTC, datetime
from typing import Literal

from resay.broker.base import Delivery, Outgoing
from resay.core.jsontext import as_text

NO_REPLY_QUEUE = "no_reply_queue"  # the one reason that is not an error code

Kind = Literal["request", "result", "control"]


def dead_letter(message: Outgoing, kind: Kind, reason: str, detail: str, now: float) -> Outgoing:
    headers = {
        "resay-version": 1,
        "resay-letter": secrets.token_hex(5),
        "resay-kind": kind,
        "resay-reason": reason,
        "resay-detail": detail[:1000],  # headers must fit in one frame
        "resay-died-at": datetime.fromtimestamp(now, UTC).isoformat(timespec="seconds"),
    }
    return message._replace(headers=(message.headers or {}) | headers, signed=True)


class Letter:
    """A dead letter that is being looked at. Anyone may have put it there."""

    def __init__(self, delivery: Delivery) -> None:
        self.delivery = delivery
        self.id = self._header("letter") or hashlib.sha256(delivery.body).hexdigest()[:10]
        self.kind = self._header("kind") or "request"
        self.reason = self._header("reason") or "unknown"
        self.detail = self._header("detail")
        self.died_at = self._header("died-at")

    def _header(self, name: str) -> str:
        return as_text(self.delivery.headers.get(f"resay-{name}"))
