"""Reads and checks the settings of providers, with their endpoints and fallbacks."""

import re
from collections.abc import Mapping
from typing import TypeVar

from msgspec.structs import replace

from resay.core.errors import ConfigError
from resay.core.jsontext import Json
from resay.core.settings.checks import (
    as_table,
    build,
    build_each,
    build_list,
    check_name,
    check_patterns,
    check_url,
)
from resay.core.settings.schema import (
    BUILT_IN,
    EndpointSettings,
    Fallback,
    Price,
    Provider,
    endpoints_of,
)

HEADER_VALUE = re.compile(r"[ -~]*")
_VARIABLE = re.compile(r"[A-Za-z_]\w*")
_HEADER_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")
_OWN_HEADERS = ("content-length", "content-type", "content-encoding", "transfer-encoding")
_MOST_ENDPOINTS = 64
_BEDROCK = re.compile(r"[/.]bedrock-runtime[\w.-]*\.amazonaws\.com")
_VERTEX = re.compile(r"(/projects/[^/]+/locations/[^/]+|aiplatform\.googleapis\.com/v1\w*)\Z")

_Access = TypeVar("_Access", Provider, EndpointSettings)


def read_providers(configured: object, environ: Mapping[str, str]) -> dict[str, Provider]:
    tables = as_table(configured, "providers")
    providers = {
        name: _provider(name, tables.get(name, {}), environ) for name in {**tables, **BUILT_IN}
    }
    for name in providers:
        _check_routing(name, providers[name])
        _check_fallbacks(name, providers)
    return providers


def base_url_variable(provider: str) -> str:
    return f"RESAY_{provider.upper()}_BASE_URL"


def _provider(name: str, given: object, environ: Mapping[str, str]) -> Provider:
    check_name("a provider's name", name)
    where = f"providers.{name}"
    own = as_table(given, where)
    built_in = BUILT_IN.get(name, {})
    table: Json = {**built_in, **dict.fromkeys(("batch", "prompt_cache"), bool(built_in)), **own}
    if own.keys() & {"api_key_file", "auth"} and "api_key_env" not in own:
        table.pop("api_key_env", None)
    variable = base_url_variable(name)
    if built_in and (url := environ.get(variable, "").strip()):
        check_url(variable, url, ("http", "https"))
        table["base_url"] = url
    if cloud := table.get("cloud") or _cloud_of(table):
        table |= {"cloud": cloud, "prompt_cache": own.get("prompt_cache", True)}
    table["prices"] = build_each(Price, table.get("prices", {}), f"{where}.prices")
    for field, kind in (("endpoints", EndpointSettings), ("fallbacks", Fallback)):
        table[field] = build_list(kind, table.get(field, []), f"{where}.{field}")
    return _with_endpoints(_checked(build(Provider, table, f"{where}.", {}), where), where)


def _cloud_of(table: Json) -> str | None:
    url = str(table.get("base_url")).rstrip("/")
    if _VERTEX.search(url):
        return "vertex"
    is_bedrock = _BEDROCK.search(url) or table.get("auth") == "aws"
    return "bedrock" if is_bedrock and not url.endswith(("/v1", "/anthropic")) else None


def _with_endpoints(provider: Provider, where: str) -> Provider:
    if len(provider.endpoints) > _MOST_ENDPOINTS:
        raise ConfigError(f"{where}.endpoints has too many; use up to {_MOST_ENDPOINTS}")
    more = (_checked(each, f"{where}.endpoints[{n}]") for n, each in enumerate(provider.endpoints))
    provider = replace(provider, endpoints=tuple(more))
    names = set()
    for endpoint in endpoints_of(provider):
        check_name(f"a name in {where}.endpoints", endpoint.name)
        if endpoint.name in names:
            raise ConfigError(f"{where} has two endpoints named {endpoint.name}; rename one")
        names.add(endpoint.name)
    return provider


def _checked(access: _Access, where: str) -> _Access:
    """Check and normalize the settings that providers and endpoints both have."""
    if access.base_url is not None:
        check_url(f"{where}.base_url", access.base_url, ("http", "https"))
        access = replace(access, base_url=access.base_url.rstrip("/"))
    if not _VARIABLE.fullmatch(access.api_key_env or "_"):
        raise ConfigError(f"{where}.api_key_env must name a variable, and not hold the key")
    if access.api_key_env and access.api_key_file:
        raise ConfigError(f"{where} has both api_key_env and api_key_file; keep one")
    if access.auth and (access.api_key_env or access.api_key_file):
        raise ConfigError(f"{where} has both auth and an API key; keep one")
    if access.auth == "google" and re.search(r"aiplatform[\w.]*\.com\Z", access.base_url or ""):
        raise ConfigError(f"{where}.base_url must go on with /v1/projects/NAME/locations/REGION")
    if access.auth_header is not None:
        _check_header(f"{where}.auth_header", access.auth_header)
    text, variable = "one line of ASCII text", "the name of a variable, and not its value"
    return replace(
        access,
        headers=_headers(access.headers, f"{where}.headers", HEADER_VALUE, text),
        headers_env=_headers(access.headers_env, f"{where}.headers_env", _VARIABLE, variable),
    )


def _check_routing(name: str, provider: Provider) -> None:
    """A setting that is accepted and never used would leave its prompts to the default provider."""
    check_patterns(f"providers.{name}.models", provider.models)
    check_patterns(f"providers.{name}.prices", provider.prices)
    meant = re.sub("[_.-]", "", name).lower()
    if meant in BUILT_IN and meant != name and not provider.models:
        raise ConfigError(f"providers.{name} would get no request; write providers.{meant}")


def _check_fallbacks(name: str, providers: Mapping[str, Provider]) -> None:
    for n, fallback in enumerate(providers[name].fallbacks):
        where = f"providers.{name}.fallbacks[{n}]"
        check_patterns(f"{where}.for_models", fallback.for_models)
        if fallback.provider not in providers:
            known = ", ".join(providers)
            raise ConfigError(f"{where}.provider is {fallback.provider!r}; use one of {known}")
        if fallback.provider == name and not fallback.model:
            raise ConfigError(f"{where} is the provider itself; give another provider or a model")


def _headers(
    given: dict[str, str], where: str, form: re.Pattern[str], wanted: str
) -> dict[str, str]:
    """Check headers and put their names in lower case. Errors show no value: it may be secret."""
    for name, value in given.items():
        _check_header(where, name)
        if not form.fullmatch(value):
            raise ConfigError(f"{where}.{name} must be {wanted}")
    headers = {name.lower(): value for name, value in given.items()}
    if len(headers) < len(given):
        raise ConfigError(f"{where} has one name twice; keep one")
    return headers


def _check_header(where: str, name: str) -> None:
    if not _HEADER_NAME.fullmatch(name):
        raise ConfigError(f"{where} must name a header with letters, digits, '-' or '_' alone")
    if name.lower() in _OWN_HEADERS:
        raise ConfigError(f"{where} has {name}, which resay sets itself; leave it out")
