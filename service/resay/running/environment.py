"""The variables by which SDKs find a provider, read for resay and set for a program. No I/O."""

from collections.abc import Mapping
from typing import NamedTuple

from resay.core.settings import Settings, base_url_variable, check_url

# A stand-in, since most SDKs do not start without a key.
_NO_KEY = "not-needed-under-resay"
_LOOPBACK = "127.0.0.1"


class _Sdks(NamedTuple):
    key: str
    base_urls: tuple[str, ...]  # the official SDK's first
    suffix: str  # that they expect at the end of a base URL


_BY_PROVIDER = {
    # LangChain, LlamaIndex and LiteLLM read the second, and promptfoo the third.
    "openai": _Sdks(
        "OPENAI_API_KEY", ("OPENAI_BASE_URL", "OPENAI_API_BASE", "OPENAI_API_BASE_URL"), "/v1"
    ),
    # LiteLLM reads the second, and LangChain the third.
    "anthropic": _Sdks(
        "ANTHROPIC_API_KEY", ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"), ""
    ),
    "gemini": _Sdks("GEMINI_API_KEY", ("GOOGLE_GEMINI_BASE_URL",), ""),
}
_OTHER_KEYS = {"gemini": "GOOGLE_API_KEY"}  # its SDK warns if both are set


def for_resay(environ: Mapping[str, str]) -> dict[str, str]:
    """An environment in which each provider is where the program would have looked for it."""
    moved = {}
    for name, sdks in _BY_PROVIDER.items():
        variable = next((each for each in sdks.base_urls if environ.get(each, "").strip()), None)
        if variable and not environ.get(base_url_variable(name)):
            check_url(variable, url := environ[variable].strip().rstrip("/"), ("http", "https"))
            # The AI SDK wants Anthropic's with the /v1 that resay adds itself.
            moved[base_url_variable(name)] = url if sdks.suffix else url.removesuffix("/v1")
    return {**environ, **moved}


def for_program(
    environ: Mapping[str, str], url: str, settings: Settings, *, needs_keys: bool
) -> dict[str, str]:
    """The variables to set. Unless resay `needs_keys` from the program, it is given stand-ins."""
    changes = _past_the_proxy(environ)
    for name, sdks in _BY_PROVIDER.items():
        provider = settings.providers[name]
        changes |= dict.fromkeys(sdks.base_urls, url + sdks.suffix)
        changes[base_url_variable(name)] = provider.base_url  # for a resay inside the program
        has_key = provider.api_key_file or environ.get(provider.api_key_env or "")
        if not (environ.get(sdks.key) or environ.get(_OTHER_KEYS.get(name, ""))) and (
            has_key or not needs_keys
        ):
            changes[sdks.key] = _NO_KEY
    return changes


def _past_the_proxy(environ: Mapping[str, str]) -> dict[str, str]:
    if not any(name.lower() in ("http_proxy", "all_proxy") for name in environ):
        return {}
    listed = environ.get("no_proxy") or environ.get("NO_PROXY")
    hosts = "*" if listed == "*" else ",".join(filter(None, (listed, _LOOPBACK)))
    return {"no_proxy": hosts, "NO_PROXY": hosts}
