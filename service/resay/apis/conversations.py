"""Recognises a conversation from one request to the next. Requests carry no id for it."""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from resay.core.jsontext import as_object, as_text

_WORDS = ("text", "content", "output", "parts", "functionResponse", "response", "result")


class Turns(NamedTuple):
    """Fingerprints, which ignore what moves between turns, such as marks for the prompt cache."""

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
