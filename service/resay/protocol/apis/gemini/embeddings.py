"""Gemini's own embeddings."""

from collections.abc import Sequence
from typing import Any, ClassVar

from resay.core import jsontext
from resay.core.jsontext import Json, as_object, objects
from resay.protocol.apis import splitting
from resay.protocol.apis.gemini import Gemini, request
from resay.protocol.apis.prefixes import PromptCache
from resay.protocol.apis.splitting import Part, Splitter, added_up, shared_out

_USAGE = "usageMetadata"


def _packed(embedding: object) -> bytes:
    return splitting.pack(as_object(embedding).get("values"), asked_base64=False)


class _ByRequest(Splitter):
    """Splits a `batchEmbedContents` call into its requests, each with its own settings."""

    def split(self, canonical: Json) -> tuple[Json, list[Any]] | None:
        is_plain = canonical.keys() <= {"model", "api_version", "requests"}
        inputs = canonical.get("requests")
        return (canonical, inputs) if is_plain and inputs and objects(inputs) == inputs else None

    def only(self, body: Json, positions: Sequence[int]) -> Json:
        return body | {"requests": [body["requests"][position] for position in positions]}

    def weights(self, body: Json) -> list[int]:
        return [len(jsontext.encode(each.get("content"))) for each in body["requests"]]

    def take_apart(self, body: Json, answer: Json) -> list[Part] | None:
        weights, items = self.weights(body), objects(answer.get("embeddings"))
        if len(items) != len(weights) or not all(each.get("values") for each in items):
            return None
        usages = shared_out(as_object(answer.get(_USAGE)), weights)
        rests = (answer | {"embeddings": each | {"values": None}} for each in items)
        return [
            Part(_packed(item), rest | {_USAGE: usage} if usage else rest)
            for item, rest, usage in zip(items, rests, usages, strict=True)
        ]

    def size_of(self, parameters: Json, value: bytes) -> int:
        """1 for any usable vector, since each request may ask for a different size."""
        return min(splitting.usable_size(value, of_floats=True), 1)

    def join(
        self, parameters: Json, parts: Sequence[Part], charged: Sequence[Part], most_bytes: int
    ) -> bytes:
        vectors = splitting.json_of_each(parts, as_base64=False, most_bytes=most_bytes)
        items = [part.rest["embeddings"] | {"values": vectors[at]} for at, part in enumerate(parts)]
        answer = (charged or parts)[0].rest | {"embeddings": items}
        if _USAGE in answer:
            answer[_USAGE] = added_up([each.rest.get(_USAGE) for each in charged], answer[_USAGE])
        return jsontext.encode(answer)


class EmbedContent(Gemini):
    """Google's `embedContent`, which has one input."""

    name = "google.embed_content"
    operation = "embeddings"
    route = "/v1beta/models/{model}:embedContent"
    history_field = "content"
    not_in_key: ClassVar[Json] = {"stream": request.NOT_IN_KEY["stream"]}
    generates = False
    can_stream = False
    batch_format = None
    flex_models = None

    def canonical(self, body: Json) -> Json:
        rest = {name: value for name, value in body.items() if name != "stream"}
        return rest | {"model": request.model_name(body.get("model"))}

    def prompt_cache(self, model: str) -> PromptCache | None:
        return None

    def question(self, model: str, system: str, prompt: str, schema: Json | None) -> Json:
        return {"model": model, "content": {"parts": [{"text": prompt}]}}

    def path_of_setting(self, name: str) -> str:
        return name

    def vector(self, answer: Json) -> Any:
        return as_object(answer.get("embedding")).get("values")

    def uncacheable_reason(self, body: Json, answer: Json) -> str | None:
        found = objects(answer.get("embeddings") or [answer.get("embedding")])
        if not (found and all(each.get("values") for each in found)):
            return "empty"
        if len(found) < len(objects(body.get("requests"))):
            return "incomplete"
        sizes = (splitting.usable_size(_packed(each), of_floats=True) for each in found)
        return None if all(sizes) else "bad_vector"


class BatchEmbedContents(EmbedContent):
    """Google's `batchEmbedContents`, whose inputs are cached one by one."""

    name = "google.batch_embed_contents"
    route = "/v1beta/models/{model}:batchEmbedContents"
    history_field = "requests"
    splitter: ClassVar[Splitter] = _ByRequest()
