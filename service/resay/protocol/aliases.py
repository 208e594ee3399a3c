"""Aliases for the ids of ours that a request's text quotes. See docs/explanation/ids.md.

A tool result may quote its call's id, and the answer may quote it back. Each run has ids of its
own, so the provider is sent an alias that is the same in every run, and each caller gets its own
id back in the alias's place.
"""

import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from resay.core.jsontext import Json, as_text
from resay.protocol.tool_ids import (
    HEAD,
    MAX_PATH_BYTES,
    TAGGED_HEAD,
    base62,
    looks_random,
    provider_id,
)

_START = "Qid-"  # few texts end in a capital Q, so a stream seldom has to wait for the rest
_ALIAS = re.compile(rf"{_START}[A-Za-z0-9]{{13}}")
_CUT_ALIAS = re.compile(r"Q(i(d(-[A-Za-z0-9]{0,12})?)?)?\Z")
_LENGTH = len(_START) + 13
# The part of an id by which it is found: the head of a tagged one, or the tail of a path.
_ANCHOR = re.compile(rf"{TAGGED_HEAD}|/attempt-[0-9]+/[\w.~%-]+/[0-9]+", re.ASCII)
_ALONE = re.compile(rf"(?:(?<![\w.+/-])|(?<=\\n)){TAGGED_HEAD}[\w-]*", re.ASCII)


def hide(body: Json, restored: Mapping[str, str]) -> tuple[Json, dict[str, str]]:
    """A copy of a body with aliases in place of quoted ids, and the id of each alias in it.

    `restored` has each id of ours in the history, in order, with the id that the provider is sent.
    A tagged id is also known without its call, since smolagents sends its history back as text.
    """
    hider = _Hider(restored)
    return _rewritten(body, hider.rewrite), hider.used


def reveal(value: Json, ids: Mapping[str, str]) -> Json:
    """A copy of an answer or an event, with the caller's ids in place of their aliases."""
    revealed: Json = _rewritten(value, lambda text: reveal_in(text, ids))
    return revealed


def reveal_in(text: str, ids: Mapping[str, str]) -> str:
    return _ALIAS.sub(lambda found: ids.get(found[0], found[0]), text) if _START in text else text


def cut_alias(text: str) -> str:
    """The end of a text if that could be the start of an alias, or else an empty string."""
    found = _CUT_ALIAS.search(text[-_LENGTH:])
    return found[0] if found else ""


class _Hider:
    """Puts aliases in place of the ids that a text quotes."""

    def __init__(self, restored: Mapping[str, str]) -> None:
        self.used: dict[str, str] = {}
        self._by_anchor: dict[str, tuple[str, str]] = {}  # the id, and what names it in every run
        self._repeats: Counter[str] = Counter()
        for ours, sent in restored.items():
            self._name(ours, sent)

    def _name(self, ours: str, sent: str) -> None:
        """Give an id the name from which its alias is derived.

        The name comes from the provider's id, not the position, so it survives a trimmed history.
        """
        self._repeats[sent] += 1
        self._by_anchor.setdefault(_anchor_of(ours), (ours, f"{self._repeats[sent]} {sent}"))

    def _name_if_ours(self, anchor: re.Match[str]) -> None:
        alone = _ALONE.match(anchor.string, anchor.start())
        if alone and looks_random(anchor[0][3:]) and (sent := provider_id(alone[0])) is not None:
            self._name(alone[0], sent)

    def rewrite(self, text: str) -> str:
        pieces, done = [], 0
        for anchor in _ANCHOR.finditer(text):
            if anchor[0] not in self._by_anchor:
                self._name_if_ours(anchor)
            ours, name = self._by_anchor.get(anchor[0], ("", ""))
            start, quoted = _quoted(ours, anchor)
            if quoted and start >= done:
                left_off = len(ours) - len(quoted)
                alias = _START + base62(hashlib.sha256(f"{left_off} {name}".encode()).digest())
                pieces += [text[done:start], alias]
                done, self.used[alias] = start + len(quoted), quoted
        return "".join([*pieces, text[done:]])


def _anchor_of(ours: str) -> str:
    return "/" + ours.split("/", 2)[2] if "/" in ours else ours[:HEAD]


def _quoted(ours: str, anchor: re.Match[str]) -> tuple[int, str]:
    """Where a text quotes an id, and how much of it. deepagents cuts off a long one."""
    text, start = anchor.string, anchor.start()
    if anchor[0].startswith("/"):
        whole = len(ours) <= MAX_PATH_BYTES and text.endswith(ours, 0, anchor.end())
        return anchor.end() - len(ours), ours if whole else ""
    same = itertools.takewhile(lambda at: text.startswith(ours[at], start + at), range(len(ours)))
    return start, ours[: sum(1 for _ in same)]


def _rewritten(value: Any, rewrite: Callable[[str], str]) -> Any:
    if type(value) is str:
        return rewrite(value)
    if type(value) is list:
        return [_rewritten(item, rewrite) for item in value]
    if type(value) is not dict or is_signed(value):
        return value
    return {rewrite(name): _rewritten(field, rewrite) for name, field in value.items()}


def is_signed(block: Json) -> bool:
    """Whether a block, or an event of one, must go back to the provider as it came."""
    kind = as_text(block.get("type"))
    return "thinking" in kind or "reasoning" in kind or bool(block.get("encrypted_content"))
