"""What ties a request to earlier ones: its turns, and what it refers to at the provider."""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from resay.core.jsontext import Json, as_object, as_text

_WORDS = (
    *("text", "content", "output", "parts"),
    *("functionResponse", "response", "result", "toolResult"),
)

# Fields whose text is an id that an account holds, or something that it has signed.
_TEXTS = frozenset(
    """previous_response_id conversation container container_id file_id file_ids vector_store_ids
    signature thought_signature encrypted_content fallback_credit_token thoughtSignature
    cachedContent cached_content fileUri file_uri fileSearchStoreNames file_search_store_names
    continuationToken continuation_token redactedContent""".split()  # noqa: SIM905
)
_WITH_ID = frozenset({"conversation", "container", "prompt", "audio", "thread"})
_SEALED_DATA = ("redacted_thinking", "reasoning.encrypted")  # Anthropic's, and OpenRouter's
_CALLERS_OWN = frozenset(
    {"parameters", "input_schema", "schema", "metadata", "variables", "labels"}
    | {"toolUse", "toolResult", "inputSchema"}
    | {"functionCall", "function_call", "functionResponse", "function_response"}
)


class Turns(NamedTuple):
    """Fingerprints that tell which conversation a request continues.

    They ignore what moves from one turn to the next, such as prompt cache markers.
    """

    opening: bytes  # of all that comes before the model first speaks
    this: bytes
    previous: bytes | None  # what `this` was for the request that the model last answered


def turns_of(history: Any) -> Turns:
    items = history if type(history) is list else [history]
    spoken = [_is_the_models(as_object(item)) for item in items]
    opening = _fingerprint(b"", items[: spoken.index(True)] if any(spoken) else items)
    answers = [at for at in range(1, len(items)) if spoken[at] and not spoken[at - 1]]
    previous = _fingerprint(opening, items[answers[-1] - 1]) if answers else None
    return Turns(opening, _fingerprint(opening, items[-1:]), previous)


def _is_the_models(item: dict[str, Any]) -> bool:
    kind = as_text(item.get("type"))
    return (
        item.get("role") in ("assistant", "model") or kind == "reasoning" or kind.endswith("_call")
    )


def _fingerprint(start: bytes, items: Any) -> bytes:
    digest = hashlib.sha256(start)
    for words in _words_in(items):
        digest.update(words.encode())
    return digest.digest()


def _words_in(value: Any) -> Iterator[str]:
    if type(value) is str:
        yield value
    elif type(value) is list:
        for each in value:
            yield from _words_in(each)
    elif type(value) is dict:
        yield from _words_in([value[name] for name in _WORDS if name in value])


def references_in(value: Any) -> Iterator[str]:
    if type(value) is list:
        for each in value:
            yield from references_in(each)
    elif type(value) is dict:
        yield from filter(None, _of_item(value))
        is_call = as_text(value.get("type")).endswith("tool_use")
        for name, field in value.items():
            yield from filter(None, _of_field(name, field))
            if not (name in _CALLERS_OWN or (is_call and name == "input")):
                yield from references_in(field)


def _of_item(item: Json) -> Iterator[str]:
    kind = item.get("type")
    if kind in _SEALED_DATA:
        yield as_text(item.get("data"))
    # Reasoning that has its text with it needs nothing from the server, as with vLLM's.
    elif (
        kind == "item_reference"
        or (kind == "reasoning" and not item.get("content"))
        or len(item) == 1
    ):
        yield as_text(item.get("id"))


def _of_field(name: str, field: Any) -> Iterator[str]:
    if name in _TEXTS:
        yield from map(as_text, field if type(field) is list else [field])
    if name in _WITH_ID:
        yield as_text(as_object(field).get("id"))
