"""`providerOptions`, which may stand on the call and on each message, part and tool."""

from collections.abc import Mapping

from resay.adapters.ai_sdk.shapes import WithOptions, untranslatable
from resay.core.jsontext import Json

# Gemini signs its tool calls in `extra_content`, and wants that back in the history.
EXTRA_CONTENT = "resay.extraContent"

CHANGE_NO_ANSWER = {
    "openai.itemId": "it names a Responses item, whose content is in the prompt as well",
    "openai.promptCacheBreakpoint": "a hint for the provider's prompt cache",
    "anthropic.cacheControl": "a hint for the provider's prompt cache",
}


def flat(holder: WithOptions) -> Json:
    """The options that count, each as `provider.name`."""
    return {
        path: value
        for provider, options in (holder.provider_options or {}).items()
        for name, value in options.items()
        if value is not None and (path := f"{provider}.{name}") not in CHANGE_NO_ANSWER
    }


def members(options: Json, known: Mapping[str, str]) -> Json:
    """Options under their chat names. One that is not `known` is refused."""
    for path in options:
        if path not in known:
            raise untranslatable(f"providerOptions.{path}")
    return {known[path]: value for path, value in options.items()}


def of(holder: WithOptions, known: Mapping[str, str] = {}) -> Json:
    return members(flat(holder), known) if holder.provider_options else {}
