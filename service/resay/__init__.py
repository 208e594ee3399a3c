"""A queue and a cache in front of LLM providers."""

from resay.client import Client, Run, Stream, Toolbox, connect
from resay.errors import (
    BrokerDown,
    CacheDown,
    ClientClosed,
    ConfigError,
    InputError,
    Refused,
    ResayError,
    ResultTimeout,
)
from resay.messages import PublishedToolCall, RequestFailed, Result, StreamBroken, ToolCall
from resay.store.redis.tool_outcomes import ToolOutcome

__all__ = [
    "BrokerDown",
    "CacheDown",
    "Client",
    "ClientClosed",
    "ConfigError",
    "InputError",
    "PublishedToolCall",
    "Refused",
    "RequestFailed",
    "ResayError",
    "Result",
    "ResultTimeout",
    "Run",
    "Stream",
    "StreamBroken",
    "ToolCall",
    "ToolOutcome",
    "Toolbox",
    "connect",
]
