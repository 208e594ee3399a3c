"""Requests that have a provider search the web, although they list no tool for it."""

import fnmatch
import re

from resay.core.jsontext import Json, as_object, as_text, objects

# A model's name may have its maker's in front, as `perplexity/sonar` has at OpenRouter.
SEARCHING_MODELS = {
    "sonar": "Perplexity searches for every answer",
    "sonar-*": "the same",
    "compound": "Groq's systems search and run code when they see fit",
    "compound-*": "the same",
    "*:online": "OpenRouter adds search results to any model with this suffix",
    "gpt-*-search-*": "OpenAI's search models always search",
}

_MODEL = re.compile("(?:.*/)?(?:" + "|".join(map(fnmatch.translate, SEARCHING_MODELS)) + ")")
_LONGEST_MODEL = 200


def searches(body: Json) -> bool:
    if _MODEL.match(as_text(body.get("model"))[:_LONGEST_MODEL]):
        return body.get("disable_search") is not True  # Perplexity's switch
    return not body.keys().isdisjoint(_SWITCHES) and any(
        is_on(body[name]) for name, is_on in _SWITCHES.items() if body.get(name)
    )


def _has_web_plugin(plugins: object) -> bool:
    return any(each.get("id") == "web" and each.get("enabled", True) for each in objects(plugins))


def _has_searching_fallback(models: object) -> bool:
    return type(models) is list and any(searches({"model": each}) for each in models)


_SWITCHES = {
    "plugins": _has_web_plugin,  # OpenRouter
    "models": _has_searching_fallback,  # OpenRouter
    "search_parameters": lambda given: as_object(given).get("mode") != "off",  # xAI
    "enable_search": bool,  # Alibaba's Model Studio
}
