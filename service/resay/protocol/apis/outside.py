"""Finds what in a request can change outside it: content behind a URL, and searches."""

import fnmatch
import re
from typing import Any

from resay.core.jsontext import Json, as_object, as_text, objects

# Fields that hold an image, a file or a recording: as text, or as an object with a `url`.
_MEDIA = frozenset(
    {"image_url", "video_url", "audio_url", "file_url", "document_url", "input_audio"}
    | {"file_data", "fileUri", "file_uri", "image", "s3Location"}
)
# A URL in these is only text to the model: schemas, arguments and a tool's own output.
_NO_CONTENT = frozenset(
    {"tools", "schema", "metadata", "args", "response", "responseSchema", "responseJsonSchema"}
)
_PLAIN_TURN = {"role", "content", "name", "tool_calls", "tool_call_id"}
_URL = re.compile(r"\s*[A-Za-z][A-Za-z0-9+.-]{0,20}://")
_START, _LONGEST_START = re.compile(rb"(?: |\\[ntr])*[A-Za-z][A-Za-z0-9+.-]*"), 64
# A file that was uploaded to Gemini's Files API never changes.
_UPLOADED = re.compile(r"https://generativelanguage\.googleapis\.com/\w+/files/")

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


def has_remote_content(body: Json, history_field: str, raw: bytes) -> bool:
    """Whether a request gives content by its URL. `raw` is its JSON."""
    if type(history := body.get(history_field)) is list:
        with_parts = [
            turn
            for turn in history
            if type(turn) is not dict
            or type(turn.get("content")) in (list, dict)
            or not turn.keys() <= _PLAIN_TURN
        ]
        if with_parts and not _may_hold_url(raw):
            return False
        body = {**body, history_field: with_parts}
    return _names_url(body)


def _may_hold_url(raw: bytes) -> bool:
    """Whether a string in a request's JSON starts as a URL. It spares most requests the walk."""
    at = 0
    while (at := raw.find(b"://", at + 1)) > 0:
        quote = raw.rfind(b'"', max(at - _LONGEST_START, 0), at)
        if quote > 0 and raw[quote - 1] != ord("\\") and _START.fullmatch(raw, quote + 1, at):
            return True
    return b":\\/" in raw  # as PHP writes a URL


def _names_url(value: Any, is_media: bool = False) -> bool:
    if type(value) is list:
        return any(_names_url(each, is_media) for each in value)
    if type(value) is dict:
        return _in_fields(value, is_media)
    return is_media and bool(_URL.match(as_text(value))) and not _UPLOADED.match(value)


def _in_fields(holder: Json, is_media: bool) -> bool:
    is_call = as_text(holder.get("type")).endswith("tool_use")
    for name, value in holder.items():
        if type(value) is str:
            holds_media = name in _MEDIA or (is_media and name in ("url", "uri"))
            if holds_media and _names_url(value, is_media=True):
                return True
        elif name in _NO_CONTENT or (is_call and name == "input"):
            continue
        elif _names_url(value, name in _MEDIA or name == "source"):  # Anthropic's
            return True
    return False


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
