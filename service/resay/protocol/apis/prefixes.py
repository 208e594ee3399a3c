"""A prompt as a provider's prompt cache sees it: a row of blocks, any of which may end a prefix."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from resay.core.jsontext import Json, as_object, objects


class PromptCache(NamedTuple):
    """How one model's prompt cache works."""

    least_tokens: int
    marker: str | None  # the field that asks for a prefix to be cached, if the model takes one
    automatic: bool  # whether it caches with no marker
    in_batches: bool  # whether a read is cheaper in a batch, too


class Block(NamedTuple):
    """One part of a prompt: `holder[field]`, or one item of that."""

    holder: Json
    field: str
    position: int | None = None
    markable: bool = True

    @property
    def content(self) -> Any:
        whole = self.holder[self.field]
        return whole if self.position is None else whole[self.position]

    def mark(self, marker: str, value: Json, text_type: str = "text") -> None:
        if self.position is None:
            self.holder[self.field] = [{"type": text_type, "text": self.content, marker: value}]
        else:
            self.content[marker] = value


def blocks_in(holder: Json, field: str, *, markable: bool = True) -> Iterator[Block]:
    """The blocks of one field. A string is one block, since a split could change the answer."""
    if type(given := holder.get(field)) is str:
        yield Block(holder, field, None, markable and bool(given.strip()))
    elif type(given) is list:
        for position, each in enumerate(given):
            kind, text = as_object(each).get("type", ""), as_object(each).get("text", "-")
            fits = type(each) is dict and "thinking" not in str(kind) and bool(str(text).strip())
            yield Block(holder, field, position, markable and fits)


# OpenAI's rules, which chat and Responses share

OPENAI_FLEX = re.compile(r"(o3(?!-mini)|o4-mini|gpt-[5-9])(?!.*(pro|chat|search|audio))")
_GENERATION = re.compile(r"gpt-(\d+)(?:\.(\d+))?|o\d")
_MARKED_ROLES = ("system", "developer", "user")
_BREAKPOINT = "prompt_cache_breakpoint"


def openai_prompt_cache(model: str) -> PromptCache | None:
    if not (found := _GENERATION.match(model)):
        return None
    version = (int(found[1] or 4), int(found[2] or 0))
    return PromptCache(1024, _BREAKPOINT if version >= (5, 6) else None, True, version >= (5, 0))


def openai_blocks(body: Json, history_field: str) -> Iterator[Block]:
    for field in ("tools", "instructions"):
        yield from blocks_in(body, field, markable=False)
    for position, message in enumerate(objects(body.get(history_field))):
        if message.get("role") in _MARKED_ROLES:
            yield from blocks_in(message, "content")
        else:
            yield Block(body, history_field, position, markable=False)


def mark_for_openai(body: Json, block: Block, text_type: str) -> None:
    """Put a breakpoint after a block.

    It turns on explicit mode, or the rest of each prompt would be cached too, at a higher price.
    """
    block.mark(_BREAKPOINT, {"mode": "explicit"}, text_type)
    body["prompt_cache_options"] = {"mode": "explicit"}
