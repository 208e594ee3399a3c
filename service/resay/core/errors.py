"""The exceptions that resay raises, and what each error code of a result means."""

from enum import Flag, StrEnum, auto
from typing import Self


class ResayError(Exception):
    """The base of every error that resay raises on purpose. Its message is fit for a user."""


class ConfigError(ResayError):
    """A setting is wrong, or something that it names cannot be used."""


class InputError(ResayError):
    """A file given to resay cannot be read."""


class BrokerDown(ResayError):
    """RabbitMQ cannot be reached."""


class CacheDown(ResayError):
    """Redis cannot be reached, or takes no writes."""


class CacheCommandError(CacheDown):
    """Redis is up, but failed one command. Waiting would not help."""


class ClientClosed(ResayError):
    """A client was used after its `async with` block had ended."""


class ResultTimeout(ResayError, TimeoutError):
    """No result came in time."""


class NotRecorded(ResayError):
    """A replay was asked for what its recording lacks, or for nothing at all."""


class Refused(ResayError):
    """A request that gets an error result without a provider being asked."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = str(code)


class _Is(Flag):
    """The traits of an error code."""

    PLAIN = 0
    RETRYABLE = auto()
    DEAD_LETTER = auto()
    HTTP_ONLY = auto()


class Code(StrEnum):
    """An error code. It is a string, and knows what follows from it."""

    http_status: int  # the gateway's, unless the provider gave one
    retryable: bool  # whether the same request may succeed later
    dead_letter: bool  # whether the request is kept for an operator
    in_results: bool  # if not, only the gateway and the transport give it

    def __new__(cls, code: str, http_status: int = 500, traits: _Is = _Is.PLAIN) -> Self:
        member = str.__new__(cls, code)
        member._value_, member.http_status = code, http_status
        member.retryable = _Is.RETRYABLE in traits
        member.dead_letter = _Is.DEAD_LETTER in traits
        member.in_results = _Is.HTTP_ONLY not in traits
        return member

    @classmethod
    def of(cls, code: str) -> "Code":
        """A code that this release does not know, from a later worker, counts as INTERNAL."""
        return cls.__members__.get(code.upper(), cls.INTERNAL)

    INVALID_REQUEST = "invalid_request", 400, _Is.DEAD_LETTER
    TOO_LARGE = "too_large", 413, _Is.DEAD_LETTER
    UNKNOWN_MODEL = "unknown_model", 404, _Is.DEAD_LETTER
    UNSUPPORTED = "unsupported", 400
    THREAD_UNSUPPORTED_REQUEST = "thread_unsupported_request", 400
    NOT_CACHED = "not_cached", 404
    EXPIRED = "expired", 504
    FORBIDDEN = "forbidden", 403
    OVER_BUDGET = "over_budget", 429, _Is.RETRYABLE
    UNKNOWN_PRICE = "unknown_price", 403
    CANCELLED = "cancelled", 409
    NO_RESULT = "no_result", 404
    CACHE_DOWN = "cache_down", 503, _Is.RETRYABLE
    NO_API_KEY = "no_api_key", 500, _Is.DEAD_LETTER
    PROVIDER_REJECTED = "provider_rejected", 400
    OUT_OF_QUOTA = "out_of_quota", 429, _Is.DEAD_LETTER
    RATE_LIMITED = "rate_limited", 429, _Is.RETRYABLE | _Is.DEAD_LETTER
    PROVIDER_ERROR = "provider_error", 502, _Is.RETRYABLE | _Is.DEAD_LETTER
    PROVIDER_UNREACHABLE = "provider_unreachable", 502, _Is.RETRYABLE | _Is.DEAD_LETTER
    PROVIDER_TIMEOUT = "provider_timeout", 504, _Is.RETRYABLE | _Is.DEAD_LETTER
    STREAM_CUT = "stream_cut", 502, _Is.RETRYABLE | _Is.DEAD_LETTER
    RESULT_TOO_LARGE = "result_too_large", 502, _Is.DEAD_LETTER
    WORKER_CRASHED = "worker_crashed", 500, _Is.DEAD_LETTER
    INTERNAL = "internal", 500, _Is.DEAD_LETTER
    INVALID_API_KEY = "invalid_api_key", 401, _Is.HTTP_ONLY
    NO_WORKER = "no_worker", 503, _Is.HTTP_ONLY | _Is.RETRYABLE
    NO_BROKER = "no_broker", 503, _Is.HTTP_ONLY | _Is.RETRYABLE
    OVERLOADED = "overloaded", 503, _Is.HTTP_ONLY | _Is.RETRYABLE
    TIMEOUT = "timeout", 504, _Is.HTTP_ONLY


RESULT_CODES = tuple(code for code in Code if code.in_results)


def invalid(why: str) -> Refused:
    return Refused(Code.INVALID_REQUEST, f"The request is not valid: {why}")
