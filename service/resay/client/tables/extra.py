"""The libraries of the extra `tables`, which CSV and JSON lines do without."""

import importlib
from typing import Any

from resay.core.errors import ConfigError


def needed(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ConfigError(
            "This needs resay's `tables` extra: pip install 'resay[tables]'"
        ) from None


def arrow() -> Any:
    return needed("pyarrow")
