"""The provider's side of the APIs that have no tools."""

import base64
import hashlib
import struct
from collections.abc import Callable
from typing import Any

from resay.core import jsontext
from resay.core.jsontext import Json, objects
from resay.testing.model import INPUT_TOKENS, OUTPUT_TOKENS, random_id
from resay.testing.script import Asked, Say

_Write = Callable[[Say], Json]


def _inputs(given: Any) -> list[Any]:
    """A list of token ids is one input."""
    return given if isinstance(given, list) and not isinstance(given[0], int) else [given]


def embeddings(asked: Asked) -> _Write:
    body = asked.body
    data = [
        {"object": "embedding", "index": index, "embedding": _vector(text, body)}
        for index, text in enumerate(_inputs(body.get("input") or ""))
    ]
    usage = {"prompt_tokens": INPUT_TOKENS, "total_tokens": INPUT_TOKENS}
    return lambda _: {"object": "list", "model": body.get("model"), "data": data, "usage": usage}


def gemini_embeddings(asked: Asked) -> _Write:
    def embedding(request: Json) -> Json:
        size = {"dimensions": request.get("outputDimensionality")}
        return {"values": _vector(request["content"]["parts"], size)}

    usage = {"usageMetadata": {"promptTokenCount": INPUT_TOKENS}}
    if "requests" in asked.body:
        return lambda _: {"embeddings": list(map(embedding, asked.body["requests"]))} | usage
    return lambda _: {"embedding": embedding(asked.body)} | usage


def _vector(text: object, body: Json) -> list[float] | str:
    noise = hashlib.shake_128(jsontext.encode(text)).digest(body.get("dimensions") or 8)
    vector = [byte / 256 - 0.5 for byte in noise]
    if body.get("encoding_format") == "base64":
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
    return vector


def completions(asked: Asked) -> _Write:
    body, prompts = asked.body, _inputs(asked.body.get("prompt") or "")
    asked.prompt = str(prompts[-1])
    each = [prompt for prompt in prompts for _ in range(body.get("n") or 1)]
    return lambda say: {
        "id": random_id("cmpl-"),
        "object": "text_completion",
        "created": 0,
        "model": body.get("model"),
        "choices": [_choice(body, prompt, say) | {"index": n} for n, prompt in enumerate(each)],
        "usage": {
            "prompt_tokens": INPUT_TOKENS,
            "completion_tokens": OUTPUT_TOKENS,
            "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
        },
    }


def _choice(body: Json, prompt: Any, say: Say) -> Json:
    echoed = (prompt if isinstance(prompt, list) else prompt.split()) if body.get("echo") else []
    tokens = [*map(str, echoed), say.text or ""]
    scores = [-1 / (1 + len(token)) for token in tokens]
    tops = [dict([each]) for each in zip(tokens, scores, strict=True)]
    logprobs = {"tokens": tokens, "token_logprobs": scores, "top_logprobs": tops}
    shown = None if body.get("logprobs") is None else logprobs
    return {"text": " ".join(tokens), "logprobs": shown, "finish_reason": "stop"}


def count(field: str, asked: Asked) -> _Write:
    return lambda _: {field: len(jsontext.encode(asked.body)) // 4}


def compaction(asked: Asked) -> _Write:
    kept = [item for item in objects(asked.body.get("input")) if item.get("role") == "user"]
    summary = {"id": random_id("cmp_"), "type": "compaction", "encrypted_content": random_id("")}
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    head = {"id": random_id("resp_"), "object": "response.compaction", "created_at": 0}
    return lambda _: head | {"output": [*kept, summary], "usage": usage}


def moderations(asked: Asked) -> _Write:
    verdict = {"flagged": False, "categories": {}, "category_scores": {}}
    results = [verdict for _ in _inputs(asked.body.get("input") or "")]
    return lambda _: {"id": random_id("modr-"), "model": "omni-moderation", "results": results}


def rerank(asked: Asked) -> _Write:
    places = range(len(asked.body.get("documents") or ()))
    results = [{"index": index, "relevance_score": 1 / (1 + index)} for index in places]
    return lambda _: {"id": random_id(""), "results": results, "usage": {"total_tokens": 20}}
