"""Reads an endpoint's API key and secret headers, which must never be logged or stored."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from resay.core.errors import ConfigError, InputError
from resay.core.files import open_text
from resay.core.settings.providers import HEADER_VALUE
from resay.core.settings.schema import BUILT_IN, Provider

_LONGEST_KEY = 16_384


class Secrets(NamedTuple):
    """An endpoint's API key and secret headers."""

    api_key: str
    headers: dict[str, str]

    @classmethod
    def of(cls, name: str, provider: Provider, environ: Mapping[str, str]) -> "Secrets":
        """Raises ConfigError."""
        headers = {}
        for header, variable in provider.headers_env.items():
            headers[header] = value = environ.get(variable, "").strip()
            if not (value and HEADER_VALUE.fullmatch(value)):
                where = f"providers.{name}.headers_env.{header}"
                raise ConfigError(f"{where} names {variable}; set that to one line of ASCII text")
        return cls(_api_key(name, provider, environ), headers)

    @property
    def values(self) -> tuple[str, ...]:
        return self.api_key, *self.headers.values()

    @property
    def fingerprint(self) -> str:
        """Tells one key from the next, and is too short to confirm a guess of it."""
        return hashlib.sha256(repr(self).encode()).hexdigest()[:6]


def _api_key(name: str, provider: Provider, environ: Mapping[str, str]) -> str:
    if provider.api_key_file:
        source = f"The file that providers.{name} names in api_key_file"
        key = _read_key(Path(provider.api_key_file), source)
    else:
        source = provider.api_key_env or ""
        key = environ.get(source, "").strip()
    if not (key.isascii() and key.isprintable()) or len(key) > _LONGEST_KEY:
        raise ConfigError(f"{source} holds more than a key; set it to the key alone")
    return key


def _read_key(path: Path, source: str) -> str:
    """An error does not show the path, in case that is the key itself."""
    try:
        with open_text(path) as file:
            key = file.read(2 * _LONGEST_KEY).rstrip("\x1a").strip()
    except InputError as error:
        raise ConfigError(f"{source} is of no use: {str(error).replace(str(path), 'it')}") from None
    if not key:
        raise ConfigError(f"{source} is empty; put the key in it")
    return key


def missing_key(name: str, provider: Provider, environ: Mapping[str, str]) -> str | None:
    """Why an endpoint cannot be called, if it is one that is known to need a key."""
    hosted = any(provider.base_url == known["base_url"] for known in BUILT_IN.values())
    if not hosted or provider.api_key_file or provider.headers_env or provider.auth:
        return None
    if _api_key(name, provider, environ):
        return None
    where = provider.api_key_env or f"the variable that providers.{name}.api_key_env names"
    return f"The provider {name} has no API key. Set {where} for the workers"
