"""OpenAI's embeddings API."""

from collections.abc import Sequence
from typing import Any, ClassVar

from resay.core import jsontext
from resay.core.jsontext import Json, as_count, as_object, objects
from resay.protocol.apis import splitting
from resay.protocol.apis.base import Api
from resay.protocol.apis.canonical import BOOKKEEPING, Shape
from resay.protocol.apis.splitting import Part, Splitter, added_up, shared_out

NOT_IN_KEY = {"user": BOOKKEEPING}


def _input(value: Any) -> Any:
    return [value] if type(value) is str else value


_BODY = Shape(
    "model dimensions", ignore=NOT_IN_KEY, defaults={"encoding_format": "float"}, input=_input
)


# A request with any other field stays whole. Jina's `late_chunking`, for one, makes each vector
# depend on the other inputs.
_PLAIN = frozenset(
    {"model", "input", "encoding_format", "dimensions", "output_dimension", "provider"}
    | {"input_type", "task", "normalized", "add_special_tokens"}
    | {"truncate", "truncation", "truncate_prompt_tokens"}
)
# With these, base64 need not hold floats of 32 bits, so the two formats share nothing.
_OTHER_NUMBERS = frozenset({"output_dtype", "embed_dtype", "endianness"})
_MOST_INPUTS = 16_384


def _inputs(value: Any) -> list[Any]:
    """The inputs as a list of texts or of token lists, or an empty list if they are neither."""
    given = _input(value)
    kinds = set(map(type, given)) if type(given) is list else None
    return [given] if kinds == {int} else given if kinds in ({str}, {list}) else []


class _ByInput(Splitter):
    """Splits an embeddings request and its answer by input."""

    def split(self, canonical: Json) -> tuple[Json, list[Any]] | None:
        inputs = _inputs(canonical.get("input"))
        if not (0 < len(inputs) <= _MOST_INPUTS and canonical.keys() <= _PLAIN | _OTHER_NUMBERS):
            return None
        shared = dict(canonical)
        if canonical.keys() <= _PLAIN and _asks_base64(canonical):
            del shared["encoding_format"]
        return shared, inputs

    def only(self, body: Json, positions: Sequence[int]) -> Json:
        if len(inputs := _inputs(body["input"])) == len(positions):
            return body
        return body | {"input": [inputs[position] for position in positions]}

    def weights(self, body: Json) -> list[int]:
        return [len(each) + 1 for each in _inputs(body["input"])]

    def take_apart(self, body: Json, answer: Json) -> list[Part] | None:
        weights, items = self.weights(body), objects(answer.get("data"))
        if len(items) != len(weights) or not all(item.get("embedding") for item in items):
            return None
        items.sort(key=lambda item: as_count(item.get("index")))  # Google leaves out an index of 0
        usages, parts = shared_out(as_object(answer.get("usage")), weights), []
        for item, usage in zip(items, usages, strict=True):
            value = splitting.pack(item["embedding"], asked_base64=_asks_base64(body))
            rest = answer | {"data": item | {"embedding": None}}
            parts.append(Part(value, rest | {"usage": usage} if usage else rest))
        return parts

    def size_of(self, parameters: Json, value: bytes) -> int:
        return splitting.usable_size(value, of_floats=_OTHER_NUMBERS.isdisjoint(parameters))

    def join(
        self, parameters: Json, parts: Sequence[Part], charged: Sequence[Part], most_bytes: int
    ) -> bytes:
        got_floats = any(splitting.ignored_base64(part.value) for part in parts)
        as_base64 = _asks_base64(parameters) and not got_floats
        vectors = splitting.json_of_each(parts, as_base64=as_base64, most_bytes=most_bytes)
        data = [
            part.rest["data"] | {"embedding": vectors[index], "index": index}
            for index, part in enumerate(parts)
        ]
        answer = (charged or parts)[0].rest | {"data": data}
        if "usage" in answer:
            answer["usage"] = added_up(
                [part.rest.get("usage") for part in charged], answer["usage"]
            )
        return jsontext.encode(answer)


def _asks_base64(body: Json) -> bool:
    return body.get("encoding_format") == "base64"


class Embeddings(Api):
    """OpenAI's `/v1/embeddings`."""

    name = "openai.embeddings"
    operation = "embeddings"
    route = "/v1/embeddings"
    path = "/embeddings"
    not_in_key = NOT_IN_KEY
    history_field = "input"
    generates = False
    batch_format = "openai"
    flavors = ("embeddings",)
    splitter: ClassVar[Splitter] = _ByInput()

    def canonical(self, body: Json) -> Json:
        return as_object(_BODY(body))

    def question(self, model: str, system: str, prompt: str, schema: Json | None) -> Json:
        return {"model": model, "input": prompt}

    def uncacheable_reason(self, body: Json, answer: Json) -> str | None:
        data = objects(answer.get("data"))
        if not (data and all(item.get("embedding") for item in data)):
            return "empty"
        if len(data) < len(_inputs(body.get("input"))):
            return "incomplete"
        packed = (
            splitting.pack(item["embedding"], asked_base64=_asks_base64(body)) for item in data
        )
        sizes = {self.splitter.size_of(body, each) for each in packed}
        return None if len(sizes) == 1 and 0 not in sizes else "bad_vector"
