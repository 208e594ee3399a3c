"""The settings. docs/reference/settings.md describes them."""

from resay.core.settings.checks import REDIS_SCHEMES, check_url, shown_url
from resay.core.settings.loading import (
    LOCAL_CACHE,
    client_settings,
    load_settings,
    names_a_place,
    require_servers,
)
from resay.core.settings.providers import base_url_variable
from resay.core.settings.schema import (
    BUILT_IN,
    FIRST_ENDPOINT,
    OTHERS,
    Endpoint,
    Fallback,
    Namespace,
    Price,
    Provider,
    Settings,
    Unlisted,
    endpoints_of,
    matches,
)
from resay.core.settings.secrets import Secrets, missing_key

__all__ = [
    "BUILT_IN",
    "FIRST_ENDPOINT",
    "LOCAL_CACHE",
    "OTHERS",
    "REDIS_SCHEMES",
    "Endpoint",
    "Fallback",
    "Namespace",
    "Price",
    "Provider",
    "Secrets",
    "Settings",
    "Unlisted",
    "base_url_variable",
    "check_url",
    "client_settings",
    "endpoints_of",
    "load_settings",
    "matches",
    "missing_key",
    "names_a_place",
    "require_servers",
    "shown_url",
]
