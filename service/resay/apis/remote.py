"""Finds content that a request names by its URL. It can change while the request stays the same."""

import re
from typing import Any

from resay.core.jsontext import Json, as_text

# Fields that hold an image, a file or a recording: as text, or as an object with a `url`.
_MEDIA = frozenset(
    {"image_url", "video_url", "audio_url", "file_url", "document_url", "input_audio"}
    | {"file_data", "fileUri", "file_uri", "image"}
)
# A URL in these is only text to the model: schemas, arguments and a tool's own output.
_NO_CONTENT = frozenset(
    {"tools", "schema", "metadata", "args", "response", "responseSchema", "responseJsonSchema"}
)
_URL = re.compile(r"\s*[A-Za-z][A-Za-z0-9+.-]{0,20}://")
# A file that was uploaded to Gemini's Files API never changes.
_UPLOADED = re.compile(r"https://generativelanguage\.googleapis\.com/\w+/files/")


def may_hold_url(raw: bytes) -> bool:
    """A quick test of a request's JSON, which spares most requests the walk."""
    return b"://" in raw or b":\\/" in raw


def names_remote_content(value: Any, is_media: bool = False) -> bool:
    if type(value) is list:
        return any(names_remote_content(each, is_media) for each in value)
    if type(value) is dict:
        return _in_fields(value, is_media)
    return is_media and bool(_URL.match(as_text(value))) and not _UPLOADED.match(value)


def _in_fields(holder: Json, is_media: bool) -> bool:
    is_call = as_text(holder.get("type")).endswith("tool_use")
    for name, value in holder.items():
        if type(value) is str:
            if (name in _MEDIA or (is_media and name == "url")) and names_remote_content(
                value, True
            ):
                return True
        elif name in _NO_CONTENT or (is_call and name == "input"):
            continue
        elif names_remote_content(value, name in _MEDIA or name == "source"):  # Anthropic's
            return True
    return False
