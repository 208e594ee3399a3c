"""The headers that resay reads on a request, and what they say."""

import hashlib
import secrets
from datetime import UTC, datetime
from typing import Literal

import msgspec

from resay.backends.broker.base import Delivery, Outgoing
from resay.core import jsontext
from resay.core.errors import invalid
from resay.core.jsontext import as_text
from resay.protocol.messages import JobTerms, Tier

# The header of a request whose caller is to be told of a fault in the set-up, at once.
FAIL_FAST = "resay-fail-fast"
# The header of a request whose caller is to be told of a refused key, and not wait for a new one.
NO_WAIT = "resay-no-wait"
# The header of a request whose caller wants empty chunks while its stream is silent.
KEEP_ALIVE = "resay-keep-alive"
# The header of a request that has been given its sample, which its `cache.sample` left open.
SAMPLE = "resay-sample"
# The header with the key that a gateway has computed. It counts only from resay's own user.
KEYED = "resay-keyed"
# When a request was published, and when intake took it. Microseconds, as text: AMQP's floats are
# too coarse.
SENT_AT, ARRIVED_AT = "resay-sent-at", "resay-arrived-at"
# The header with the `JobTerms` of a request, as JSON.
JOB = "resay-job"
# Who published a request that resay has passed on. It counts only from resay's own user.
ON_BEHALF_OF = "resay-for"
GATEWAY = "(gateway)"  # in that header, for a caller whom a gateway has let in
# The header of a request whose result is kept, and need not go to the results queue as well.
NO_REPLY = "resay-no-reply"
# On a request that a provider's batch has not answered: that batch, and the cheapest way left.
LEFT_BATCH, CHEAPEST = "resay-left-batch", "resay-cheapest"
# On a result's dead letter, for a purge: its request's model, and the fingerprints of its users.
MODEL, USERS = "resay-model", "resay-users"

_LONGEST_WAIT_S = 30 * 86400
_decode_job = msgspec.json.Decoder(JobTerms).decode

NO_REPLY_QUEUE = "no_reply_queue"  # the one reason that is not an error code

LetterKind = Literal["request", "result", "control"]


def stamp(time: float) -> str:
    return str(int(time * 1e6))


def arrival(delivery: Delivery, now: float) -> float:
    """When intake saw a forwarded request."""
    microseconds = _number(delivery, ARRIVED_AT)
    return now if microseconds is None else microseconds / 1e6


def published_at(delivery: Delivery, arrived_at: float) -> float:
    """When a request was published, by its publisher's clock, or else when it arrived."""
    microseconds = _number(delivery, SENT_AT)
    said = delivery.timestamp if microseconds is None else microseconds / 1e6
    return said if said and 0 <= arrived_at - said < _LONGEST_WAIT_S else arrived_at


def sample_of(delivery: Delivery) -> int | None:
    return _number(delivery, SAMPLE)


def cheapest_of(delivery: Delivery) -> Tier:
    said = delivery.headers.get(CHEAPEST)
    return "standard" if said == "standard" else "flex" if said == "flex" else "batch"


def job_header(job: JobTerms) -> dict[str, str]:
    return {JOB: jsontext.encode(job).decode()}


def job_of(delivery: Delivery) -> JobTerms | None:
    """Read a request's job. Raises Refused, since an unreadable cost cap must not be ignored."""
    if JOB not in delivery.headers:
        return None
    try:
        return _decode_job(as_text(delivery.headers[JOB]))
    except jsontext.UNREADABLE as error:
        raise invalid(f"its header {JOB} cannot be read ({str(error)[:200]})") from None


def sender_of(delivery: Delivery, own_user: str) -> str:
    """The user who first published a message, or nothing if it named none."""
    if delivery.user_id == own_user and ON_BEHALF_OF in delivery.headers:
        return as_text(delivery.headers[ON_BEHALF_OF])
    return delivery.user_id or ""


def _number(delivery: Delivery, header: str) -> int | None:
    text = as_text(delivery.headers.get(header))
    return int(text) if text.isdecimal() and len(text) < 19 else None


def dead_letter(
    message: Outgoing, kind: LetterKind, reason: str, detail: str, now: float
) -> Outgoing:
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
        self.model, self.users = self._header("model"), self._header("users").split()
        self.removed = False

    def remove(self) -> None:
        self.delivery.ack()
        self.removed = True

    def _header(self, name: str) -> str:
        return as_text(self.delivery.headers.get(f"resay-{name}"))
