"""The options of `map_table`. They are apart so that the client need not import the table code."""

from collections.abc import Mapping
from typing import Any, TypedDict

from resay.protocol.messages import Mode


class TableOptions(TypedDict, total=False):
    """The options of `map_table`, which mean the same as those of `resay map`."""

    prompt: str
    system: str
    schema: Any  # a Pydantic model, a msgspec Struct or a JSON Schema
    embed: str
    fields: Mapping[str, Any]
    api: str
    provider: str
    namespace: str
    cache: Mode
    samples: int
    concurrency: int
    max_cost: float
    within_s: float
    progress: bool
