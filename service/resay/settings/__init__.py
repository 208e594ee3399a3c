"""The settings. docs/settings.md describes them."""

from resay.settings.checks import REDIS_SCHEMES, check_url, shown_url
from resay.settings.endpoints import FIRST_ENDPOINT, Endpoint, endpoints_of
from resay.settings.loading import (
    LOCAL_CACHE,
    client_settings,
    load_settings,
    names_a_place,
    require_servers,
)
from resay.settings.providers import base_url_variable
from resay.settings.schema import (
    BUILT_IN,
    OTHERS,
    Fallback,
    Namespace,
    Price,
    Provider,
    Settings,
    matches,
)
from resay.settings.secrets import Secrets, missing_key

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
