"""The exceptions that resay raises, and what each error code of a result means."""

from typing import NamedTuple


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


class Refused(ResayError):
    """A request that gets an error result without a provider being asked."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Meaning(NamedTuple):
    http_status: int  # the gateway's, unless the provider gave one
    retryable: bool  # whether the same request may succeed later
    dead_letter: bool  # whether the request is kept for an operator


CODES = {
    "invalid_request": Meaning(400, False, True),
    "too_large": Meaning(413, False, True),
    "unsupported": Meaning(400, False, False),
    "thread_unsupported_request": Meaning(400, False, False),
    "not_cached": Meaning(404, False, False),
    "expired": Meaning(504, False, False),
    "cache_down": Meaning(503, True, False),
    "no_api_key": Meaning(500, False, True),
    "provider_rejected": Meaning(400, False, False),
    "out_of_quota": Meaning(429, False, True),
    "rate_limited": Meaning(429, True, True),
    "provider_error": Meaning(502, True, True),
    "provider_unreachable": Meaning(502, True, True),
    "provider_timeout": Meaning(504, True, True),
    "stream_cut": Meaning(502, True, True),
    "result_too_large": Meaning(502, False, True),
    "worker_crashed": Meaning(500, False, True),
    "internal": Meaning(500, False, True),
}
