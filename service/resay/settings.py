"""Settings: the environment first, then resay.toml, then defaults. See docs/settings.md."""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta, Struct, field

from resay.errors import ConfigError, InputError
from resay.files import open_text
from resay.jsontext import Json
from resay.messages import MAX_TTL_S, Name

MIB = 1 << 20
BUILT_IN = {
    "openai": {"base_url": "https://api.openai.com/v1", "api_key_env": "OPENAI_API_KEY"},
    "anthropic": {"base_url": "https://api.anthropic.com", "api_key_env": "ANTHROPIC_API_KEY"},
}
REDIS_SCHEMES = (
    *("redis", "redis+cluster", "redis+sentinel"),
    *("rediss", "rediss+cluster", "rediss+sentinel"),
    "unix",
)
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")

Port = Annotated[int, Meta(ge=0, le=65535)]
Seconds = Annotated[float, Meta(gt=0, le=86400)]
Bytes = Annotated[int, Meta(ge=1024, le=500 * MIB)]
Dollars = Annotated[float, Meta(ge=0, le=1e6)]
Rate = Annotated[int, Meta(ge=1)]


class Price(Struct, frozen=True):
    """Dollars per million tokens."""

    input: Dollars
    output: Dollars = 0
    cached_input: Dollars | None = None


class Provider(Struct, frozen=True):
    base_url: str
    api_key_env: str | None = None
    account: str | None = None
    models: tuple[str, ...] = ()
    concurrency: Annotated[int, Meta(ge=1, le=10_000)] = 64
    requests_per_minute: Rate | None = None
    tokens_per_minute: Rate | None = None
    max_tries: Annotated[int, Meta(ge=1, le=100)] = 5
    # With the ten minutes that a request may wait, this is inside RabbitMQ's consumer timeout.
    deadline_s: Annotated[float, Meta(gt=0, le=1140)] = 900
    anthropic_version: str = "2023-06-01"
    stream_usage: bool = True
    prices: dict[str, Price] = field(default_factory=dict)


class GatewayKey(Struct, frozen=True):
    key_env: str
    namespaces: Annotated[tuple[Name, ...], Meta(min_length=1)]


class Settings(Struct, frozen=True):
    amqp_url: str = "amqp://guest:guest@127.0.0.1/"
    redis_url: str = "redis://127.0.0.1:6379/0"
    prefix: str = "resay"
    ttl_s: Annotated[float, Meta(gt=0, le=MAX_TTL_S)] = 7 * 86400
    on_cache_down: Literal["call", "wait"] = "call"
    redis_timeout_s: Seconds = 2
    lease_s: Annotated[float, Meta(ge=0.5, le=600)] = 10
    drain_s: Seconds = 900
    max_request_bytes: Bytes = 64 * MIB
    max_result_bytes: Bytes = 192 * MIB
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    metrics_host: str = "127.0.0.1"
    metrics_port: Port | None = None
    gateway_host: str = "127.0.0.1"
    gateway_port: Port = 8080
    gateway_timeout_s: Seconds = 600
    gateway_allow_anyone: bool = False
    gateway_keys: dict[str, GatewayKey] = field(default_factory=dict)
    providers: dict[str, Provider] = field(default_factory=dict)
    max_held_bytes: Annotated[int, Meta(ge=MIB)] = 256 * MIB
    gateway_body_timeout_s: Seconds = 30

    def __repr__(self) -> str:
        return "Settings(...)"  # the URLs hold passwords

    def provider_for(self, model: str, default: str) -> str:
        for name, provider in self.providers.items():
            for pattern in provider.models:
                if fnmatchcase(model, pattern):
                    return name
        return default


_TABLES = ("gateway_keys", "providers")
_S = TypeVar("_S", bound=Struct)


def load_settings(environ: Mapping[str, str] = os.environ) -> Settings:
    """Read and check the settings, or raise ConfigError with the name of the one at fault."""
    values = _read_file(environ.get("RESAY_CONFIG"))
    labels = {}
    for name in Settings.__struct_fields__:
        variable = f"RESAY_{name.upper()}"
        if name not in _TABLES and (value := environ.get(variable, "").strip()):
            values[name], labels[name] = value, variable
    values["providers"] = _providers(values.get("providers", {}), environ)
    values["gateway_keys"] = _tables(GatewayKey, values.get("gateway_keys", {}), "gateway_keys")
    settings = _build(Settings, values, "", labels)
    check_url(labels.get("amqp_url", "amqp_url"), settings.amqp_url, ("amqp", "amqps"))
    check_url(labels.get("redis_url", "redis_url"), settings.redis_url, REDIS_SCHEMES)
    _check_name(labels.get("prefix", "prefix"), settings.prefix)
    return settings


def api_key(provider: Provider, environ: Mapping[str, str]) -> str:
    key = environ.get(provider.api_key_env or "", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"{provider.api_key_env} holds more than a key; set it to the key alone")
    return key


def missing_key(name: str, provider: Provider, environ: Mapping[str, str]) -> str | None:
    """Why a provider cannot be called, if it is one that is known to need a key."""
    hosted = any(provider.base_url == known["base_url"] for known in BUILT_IN.values())
    if not hosted or api_key(provider, environ):
        return None
    where = provider.api_key_env or f"the variable that providers.{name}.api_key_env names"
    return f"The provider {name} has no API key. Set {where} for the workers"


def shown_url(url: str) -> str:
    """A URL without its credentials and options, for logs and errors."""
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}"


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


def _table(value: object, where: str) -> Json:
    if not isinstance(value, dict):
        raise ConfigError(f"{where} must be a table: write [{where}] above its settings")
    return value


def _tables(kind: type[_S], tables: object, where: str) -> dict[str, _S]:
    return {
        name: _build(kind, _table(table, f"{where}.{name}"), f"{where}.{name}.", {})
        for name, table in _table(tables, where).items()
    }


def _providers(configured: object, environ: Mapping[str, str]) -> dict[str, Provider]:
    tables = _table(configured, "providers")
    providers = {}
    for name in {**tables, **BUILT_IN}:
        _check_name("a provider's name", name)
        where = f"providers.{name}"
        table: Json = {**BUILT_IN.get(name, {}), **_table(tables.get(name, {}), where)}
        label, variable = f"{where}.base_url", f"RESAY_{name.upper()}_BASE_URL"
        if name in BUILT_IN and (url := environ.get(variable, "").strip()):
            table["base_url"], label = url, variable
        table["prices"] = _tables(Price, table.get("prices", {}), f"{where}.prices")
        provider = _build(Provider, table, f"{where}.", {})
        check_url(label, provider.base_url, ("http", "https"))
        if not re.fullmatch(r"[A-Za-z_]\w*", provider.api_key_env or "_"):
            raise ConfigError(f"{where}.api_key_env must name a variable, and not hold the key")
        providers[name] = msgspec.structs.replace(provider, base_url=provider.base_url.rstrip("/"))
    return providers


def _build(kind: type[_S], values: Json, where: str, labels: dict[str, str]) -> _S:
    """Convert one setting at a time, so that an error can name it as the user wrote it."""
    fields = {each.name: each for each in msgspec.structs.fields(kind)}
    checked: dict[str, Any] = {}
    for name, value in values.items():
        if name not in fields:
            near = difflib.get_close_matches(name, fields, 1)
            way_out = f"did you mean {near[0]}?" if near else f"use one of {', '.join(fields)}"
            raise ConfigError(f"{where}{name} is not a setting; {way_out}")
        try:
            checked[name] = msgspec.convert(value, fields[name].type, strict=name not in labels)
        except msgspec.ValidationError:
            shown = "not text" if name.endswith(("_url", "_env")) else repr(value)
            wanted = _describe(msgspec.inspect.type_info(fields[name].type))
            raise ConfigError(
                f"{labels.get(name, where + name)} is {shown}; use {wanted}"
            ) from None
    for name, each in fields.items():
        if each.required and name not in checked:
            raise ConfigError(f"{where}{name} is missing; add it")
    return kind(**checked)


def _describe(kind: msgspec.inspect.Type) -> str:
    match kind:
        case msgspec.inspect.UnionType(types=types):
            return _describe(types[0])
        case msgspec.inspect.LiteralType(values=values):
            return "one of " + ", ".join(map(str, values))
        case msgspec.inspect.IntType() | msgspec.inspect.FloatType():
            noun = "a whole number" if isinstance(kind, msgspec.inspect.IntType) else "a number"
            low = f"from {kind.ge}" if kind.gt is None else f"above {kind.gt}"
            return f"{noun} {low}" + (f" up to {kind.le}" if kind.le else "")
        case msgspec.inspect.BoolType():
            return "true or false"
        case msgspec.inspect.VarTupleType():
            return 'a list of names, such as ["a", "b"]'
    return "text in quotes"


def _check_name(label: str, name: str) -> None:
    if not _PLAIN_NAME.fullmatch(name) or name.partition(".")[0] == "amq":
        raise ConfigError(f"{label} is {name!r}; use up to 64 letters, digits, '_', '.' or '-'")


def check_url(label: str, url: str, schemes: tuple[str, ...]) -> None:
    try:
        parts = urlsplit(url)
        hosts = [urlsplit(f"//{each}") for each in parts.netloc.rpartition("@")[2].split(",")]
        named = all(host.hostname and host.port != 0 for host in hosts)
        valid = parts.scheme in schemes and (named or parts.scheme == "unix")
    except ValueError:
        valid = False
    if not valid:  # the value is not shown: it may hold a password
        raise ConfigError(
            f"{label} is not a valid URL; write it as {schemes[0]}://host:port, with any password "
            f"percent-encoded (schemes: {', '.join(schemes)})"
        )
