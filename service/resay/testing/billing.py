"""The scripted provider's tokens, prompt cache and bill, computed independently of resay's."""

import hashlib
import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from resay.core import jsontext
from resay.core.jsontext import Json, as_object, as_text, objects
from resay.testing.model import INPUT_TOKENS, OUTPUT_TOKENS

# Dollars per million tokens in and out, and the part of the first that a read of the cache costs.
PRICES = {
    "claude-sonnet-4-5": (3, 15, 0.1),
    "claude-haiku-4-5": (1, 5, 0.1),
    "gpt-4o-mini": (0.15, 0.6, 0.5),
    "gpt-4.1": (2, 8, 0.25),
    "gpt-5": (1.25, 10, 0.1),
    "gpt-5-mini": (0.25, 2, 0.1),
    "gpt-5.6": (5, 30, 0.1),
    "gemini-2.5-flash": (0.3, 2.5, 0.1),
    "text-embedding-3-small": (0.02, 0, 1),
}
LEAST_CACHED = 1024
_MARKERS = ("cache_control", "prompt_cache_breakpoint")
_OPENING = ("tools", "system", "instructions", "systemInstruction")


class Tokens(NamedTuple):
    """The input tokens of one call, and how many of them the prompt cache read or wrote."""

    total: int
    read: int = 0
    written: int = 0
    for_an_hour: bool = False
    prefixes: tuple[bytes, ...] = ()  # which can be read once its answer has begun


class Billing:
    """Counts tokens, plays a prompt cache, and adds up what a provider would charge.

    `dollars` is what all calls so far have cost, for the models in PRICES.

    Every call has 20 tokens in and 10 out, unless it `counts_tokens`. A token is then four
    characters, and the prompt cache works.
    """

    def __init__(self) -> None:
        self.counts_tokens = False
        self.dollars = 0.0
        self.cache_writes = 0  # calls that paid for one
        self._cached: dict[bytes, float] = {}  # until when

    def begin(self, body: Json, tier: str) -> Tokens:
        if not self.counts_tokens:
            return Tokens(INPUT_TOKENS)
        model, now = as_text(body.get("model")), time.monotonic()
        explicit = "claude" in model or "explicit" in str(body.get("prompt_cache_options"))
        usable = tier != "batch" or not re.match("gpt-4|o[1-4]", model)
        digest, total, read, marked, hour = hashlib.sha256(model.encode()), 0, 0, 0, False
        prefixes = []
        for text, marker in _blocks(body):
            digest.update(text.encode() + b"\0" * bool(text))
            if (total := total + len(text) // 4) >= LEAST_CACHED and usable:
                read = total if self._cached.get(digest.digest(), 0) > now else read
                if marker or not explicit:
                    prefixes.append(digest.digest())
                    marked, hour = total, hour or marker.get("ttl") == "1h"
        pays = "claude" in model or model.startswith("gpt-5.6")
        return Tokens(max(total, 1), read, max(marked - read, 0) * pays, hour, tuple(prefixes))

    def charge(self, body: Json, tokens: Tokens, answer: Json, said: str, tier: str) -> None:
        """Put the usage and the tier into an answer, in its API's words."""
        until = time.monotonic() + (3600 if tokens.for_an_hour else 300)
        self._cached |= {each: max(until, self._cached.get(each, 0)) for each in tokens.prefixes}
        output = max(len(said) // 4, 1) if self.counts_tokens else OUTPUT_TOKENS
        output = 1 if body.get("max_tokens") == 1 else output * ("data" not in answer)
        if self.counts_tokens:
            _write_usage(answer, tokens, output)
        _write_tier(answer, tier)
        per_input, per_output, of_read = PRICES.get(as_text(body.get("model")), (0, 0, 0))
        weighted = tokens.total + tokens.written * (1 if tokens.for_an_hour else 0.25)
        weighted -= tokens.read * (1 - of_read)
        dollars = (weighted * per_input + output * per_output) / 1e6
        self.dollars += dollars if tier == "standard" else dollars / 2
        self.cache_writes += tokens.written > 0


def _blocks(body: Json) -> Iterator[tuple[str, Json]]:
    """Each part's text, and its marker."""
    history = body.get("messages") or body.get("input") or body.get("contents") or []
    turns = objects(history)
    parts: list[Any] = [body.get(name) for name in _OPENING]
    parts += [each.get("content") or each.get("parts") for each in turns] if turns else [history]
    for part in filter(None, parts):
        for block in part if isinstance(part, list) else [part]:
            if "cachePoint" in as_object(block):
                yield "", {"type": "default"}
                continue
            fields = dict(as_object(block))
            marker: Json = next(filter(None, [fields.pop(name, None) for name in _MARKERS]), {})
            text = as_text(block) or as_text(fields.get("text"))
            yield text or jsontext.encode(fields or block).decode(), marker


def _write_usage(answer: Json, tokens: Tokens, output: int) -> None:
    total, read, written = tokens[:3]
    details = {"cached_tokens": read, "cache_write_tokens": written}
    if "stopReason" in answer:
        answer["usage"] = {"inputTokens": total - read - written, "outputTokens": output}
        answer["usage"] |= {"cacheReadInputTokens": read, "cacheWriteInputTokens": written}
    elif "usageMetadata" in answer:
        counts = {"promptTokenCount": total, "candidatesTokenCount": output}
        counts |= {"totalTokenCount": total + output, "cachedContentTokenCount": read}
        answer["usageMetadata"] = counts
    elif answer.get("type") == "message":
        lives = {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 0}
        lives[f"ephemeral_{'1h' if tokens.for_an_hour else '5m'}_input_tokens"] = written
        usage: Json = {"input_tokens": total - read - written, "output_tokens": output}
        usage |= {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        answer["usage"] = usage | {"cache_creation": lives}
    elif "input_tokens" in as_object(answer.get("usage")):
        answer["usage"] |= {"input_tokens": total, "output_tokens": output}
        answer["usage"] |= {"total_tokens": total + output, "input_tokens_details": details}
    elif "usage" in answer:
        answer["usage"] = {"prompt_tokens": total, "total_tokens": total + output}
        if output:
            answer["usage"] |= {"completion_tokens": output, "prompt_tokens_details": details}


def _write_tier(answer: Json, tier: str) -> None:
    """Put the tier into an answer. Only Anthropic's answers say that they came from a batch."""
    if tier == "batch" and answer.get("type") == "message":
        answer["usage"]["service_tier"] = tier
    elif tier == "flex" and "usageMetadata" in answer:
        answer["usageMetadata"]["serviceTier"] = tier
    elif tier == "flex":
        answer["service_tier"] = tier
