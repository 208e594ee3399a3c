"""A queue and a cache in front of LLM providers.

Each name is imported when it is first used, so that a command loads only what it needs.
"""

from typing import TYPE_CHECKING

from resay.core import lazy

if TYPE_CHECKING:
    from resay.client.client import Client, Run, Stream, connect
    from resay.client.sessions import Sessions
    from resay.client.sync import SyncClient, SyncRun, SyncStream, connect_sync
    from resay.client.tools.outcomes import ToolOutcome
    from resay.client.tools.toolbox import Toolbox
    from resay.core.errors import (
        BrokerDown,
        CacheDown,
        ClientClosed,
        ConfigError,
        InputError,
        NotRecorded,
        Refused,
        ResayError,
        ResultTimeout,
    )
    from resay.core.settings import Settings, load_settings
    from resay.gateway.run.cached import cached
    from resay.protocol.messages import (
        CacheInfo,
        CachePolicy,
        Cancel,
        Chunk,
        Error,
        FallbackInfo,
        Fetch,
        PublishedToolCall,
        Request,
        RequestFailed,
        Result,
        RunRef,
        StreamBroken,
        ToolCall,
        Usage,
    )
else:
    __getattr__ = lazy.exports(
        __name__,
        {
            "resay.client.client": "Client Run Stream connect",
            "resay.client.sync": "SyncClient SyncRun SyncStream connect_sync",
            "resay.core.errors": "BrokerDown CacheDown ClientClosed ConfigError InputError "
            "NotRecorded Refused ResayError ResultTimeout",
            "resay.protocol.messages": "CacheInfo CachePolicy Cancel Chunk Error FallbackInfo "
            "Fetch PublishedToolCall Request RequestFailed Result RunRef StreamBroken ToolCall "
            "Usage",
            "resay.gateway.run.cached": "cached",
            "resay.client.sessions": "Sessions",
            "resay.core.settings": "Settings load_settings",
            "resay.client.tools.outcomes": "ToolOutcome",
            "resay.client.tools.toolbox": "Toolbox",
        },
    )

__all__ = [
    "BrokerDown",
    "CacheDown",
    "CacheInfo",
    "CachePolicy",
    "Cancel",
    "Chunk",
    "Client",
    "ClientClosed",
    "ConfigError",
    "Error",
    "FallbackInfo",
    "Fetch",
    "InputError",
    "NotRecorded",
    "PublishedToolCall",
    "Refused",
    "Request",
    "RequestFailed",
    "ResayError",
    "Result",
    "ResultTimeout",
    "Run",
    "RunRef",
    "Sessions",
    "Settings",
    "Stream",
    "StreamBroken",
    "SyncClient",
    "SyncRun",
    "SyncStream",
    "ToolCall",
    "ToolOutcome",
    "Toolbox",
    "Usage",
    "cached",
    "connect",
    "connect_sync",
    "load_settings",
]
