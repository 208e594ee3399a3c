"""A queue and a cache in front of LLM providers."""

from resay.client import Client, Run, Stream, connect
from resay.errors import BrokerDown, ConfigError, Refused, ResayError, ResultTimeout
from resay.messages import RequestFailed, Result, StreamBroken, ToolCall

__all__ = [
    "BrokerDown",
    "Client",
    "ConfigError",
    "Refused",
    "RequestFailed",
    "ResayError",
    "Result",
    "ResultTimeout",
    "Run",
    "Stream",
    "StreamBroken",
    "ToolCall",
    "connect",
]
