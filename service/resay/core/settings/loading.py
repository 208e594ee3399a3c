"""Reads the settings: the environment first, then resay.toml, then defaults."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from resay.core.errors import ConfigError, InputError
from resay.core.files import open_text
from resay.core.jsontext import Json
from resay.core.settings.checks import (
    REDIS_SCHEMES,
    build,
    build_each,
    check_bucket_url,
    check_name,
    check_patterns,
    check_rules,
    check_url,
)
from resay.core.settings.providers import read_providers
from resay.core.settings.schema import MAX_TTL_S, GatewayKey, Namespace, Settings

LOCAL_CACHE = ".resay/cache.db"
_TABLES = ("gateway_keys", "providers", "namespaces")
_SERVERS = ("amqp_url", "redis_url")

_MOST_NAMESPACES = 1000  # each has its own series of metrics


def load_settings(
    environ: Mapping[str, str] = os.environ, *, cache_file: str | None = None
) -> Settings:
    """Read and check the settings, or raise ConfigError with the name of the one at fault.

    `cache_file` is used unless the settings name one.
    """
    values, labels = _given(environ)
    if cache_file := values.get("cache_file") or cache_file:
        # A disk has room, and nobody expects to pay again for a week-old eval.
        values = {"ttl_s": MAX_TTL_S} | values | {"cache_file": cache_file}
    values["providers"] = read_providers(values.get("providers", {}), environ)
    values["namespaces"] = read_namespaces(values.get("namespaces", {}))
    values["gateway_keys"] = build_each(GatewayKey, values.get("gateway_keys", {}), "gateway_keys")
    settings = build(Settings, values, "", labels)
    check_url(labels.get("amqp_url", "amqp_url"), settings.amqp_url, ("amqp", "amqps"))
    check_url(labels.get("redis_url", "redis_url"), settings.redis_url, REDIS_SCHEMES)
    if url := settings.sessions_redis_url:
        check_url(labels.get("sessions_redis_url", "sessions_redis_url"), url, REDIS_SCHEMES)
    if url := settings.bucket_url:
        check_bucket_url(labels.get("bucket_url", "bucket_url"), url)
    check_name(labels.get("prefix", "prefix"), settings.prefix)
    return settings


def names_a_place(environ: Mapping[str, str] = os.environ) -> bool:
    """Whether the user has said where the cache is, in a file or on servers."""
    return any(map(_given(environ)[0].get, ("cache_file", *_SERVERS)))


def require_servers(settings: Settings, who: str) -> None:
    if settings.cache_file:
        raise ConfigError(
            f"{who} needs RabbitMQ and Redis, and the cache file {settings.cache_file} is used in "
            "their place. Unset cache_file (RESAY_CACHE_FILE), and set RESAY_AMQP_URL"
        )


def _given(environ: Mapping[str, str]) -> tuple[Json, dict[str, str]]:
    """The values, and the name of each variable that gave one."""
    values, labels = _read_file(environ.get("RESAY_CONFIG")), {}
    for name in Settings.__struct_fields__:
        variable = f"RESAY_{name.upper()}"
        if name not in _TABLES and (value := environ.get(variable, "").strip()):
            values[name], labels[name] = value, variable
    return values, labels


def client_settings(amqp_url: str | None, prefix: str | None) -> Settings:
    """The settings, with the broker's URL and the prefix that a program has given."""
    settings = load_settings()
    if amqp_url is not None:
        check_url("The broker's URL", amqp_url, ("amqp", "amqps"))
        settings = replace(settings, amqp_url=amqp_url, cache_file=None)
    return replace(settings, prefix=prefix or settings.prefix)


def _read_file(named: str | None) -> Json:
    path = Path(named or "resay.toml")
    if not named and not path.exists():
        return {}
    try:
        with open_text(path) as file:
            text = file.read().rstrip("\x1a")
        text.encode()
        return tomllib.loads(text)
    except InputError as error:
        raise ConfigError(f"{error}. Check RESAY_CONFIG") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8. Save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None


def read_namespaces(configured: object) -> dict[str, Namespace]:
    namespaces = build_each(Namespace, configured, "namespaces")
    if len(namespaces) > _MOST_NAMESPACES:
        raise ConfigError(f"namespaces has too many; name up to {_MOST_NAMESPACES:,}")
    for name, namespace in namespaces.items():
        if not 0 < len(name) <= 128:
            raise ConfigError(f"A namespace is named {name[:40]!r}; use 1 to 128 characters")
        check_patterns(f"namespaces.{name}.models", namespace.models)
        check_rules(f"namespaces.{name}.", namespace.ignore_fields, namespace.ignore_text)
    return namespaces
