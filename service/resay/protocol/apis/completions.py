"""OpenAI's older completions API, which base models and evals of logprobs use."""

import copy
from dataclasses import dataclass, field

from resay.core.jsontext import Json, as_count, as_object, as_text, objects
from resay.protocol.apis import base
from resay.protocol.apis import canonical as rules
from resay.protocol.apis.base import Assembler, Call, Cut
from resay.protocol.apis.canonical import Shape
from resay.protocol.apis.chat import Chat, stream

NOT_IN_KEY = {"stream": rules.STREAM, "stream_options": rules.STREAM, "user": rules.BOOKKEEPING}

# `max_tokens` is not among these: it is 16 if absent, and at vLLM unlimited if null.
_BODY = Shape(
    "model logit_bias logprobs seed suffix",
    ignore=NOT_IN_KEY,
    defaults={"n": 1, "echo": False},
    stop=rules.stop_sequences,
)


@dataclass
class _Choice:
    """One choice, as far as its stream has got."""

    index: int
    texts: list[str] = field(default_factory=list)
    rest: Json = field(default_factory=lambda: {"finish_reason": None})

    def feed(self, choice: Json) -> list[Call]:
        self.texts.append(as_text(choice.get("text")))
        _add(self.rest, choice)
        return []

    def release(self, *, everything: bool) -> list[Call]:
        return []

    def whole(self) -> Json:
        return self.rest | {"index": self.index, "text": "".join(self.texts)}


def _add(total: Json, more: Json) -> None:
    """Merge a chunk into the total. Lists, such as those inside `logprobs`, are appended to."""
    for name, value in more.items():
        before = total.get(name)
        if type(before) is list and type(value) is list:
            before += value
        elif type(before) is dict and type(value) is dict:
            _add(before, value)
        elif value is not None or name not in total:
            total[name] = copy.deepcopy(value)


class _Assembler(stream.ChatAssembler):
    """Builds a completion from its stream."""

    kind = "text_completion"
    new_choice = _Choice


class Completions(Chat):
    """OpenAI's `/v1/completions`."""

    name = "openai.completions"
    operation = "text_completion"
    route = "/v1/completions"
    path = "/completions"
    not_in_key = NOT_IN_KEY
    history_field = "prompt"
    echoed = ()

    def canonical(self, body: Json) -> Json:
        return as_object(_BODY(body))

    def uncacheable_reason(self, body: Json, answer: Json) -> str | None:
        choices = objects(answer.get("choices"))
        if reason := self.judge_endings(body, answer):
            return reason
        # A base model may write a stop sequence at once, and an eval may want only logprobs.
        said = any(each.get("text") or each.get("logprobs") for each in choices)
        return None if said or body.get("stop") or body.get("prompt_logprobs") else "empty"

    def text(self, answer: Json) -> str:
        return "".join(as_text(each.get("text")) for each in objects(answer.get("choices"))[:1])

    def assembler(self, body: Json, *, asked_for_usage: bool = False) -> Assembler:
        asker = stream.usage_asker(body, asked_for_usage)
        return _Assembler(asker, choices=as_count(body.get("n")) or 1)

    def is_preamble(self, event: Json) -> bool:
        return not event.get("choices")

    def replay(
        self, body: Json, answer: Json, cut: Cut = base.whole, habit: str | None = None
    ) -> list[Json]:
        head = {name: value for name, value in answer.items() if name not in ("choices", "usage")}
        events = []
        for choice in objects(answer.get("choices")):
            *earlier, last = cut(as_text(choice.get("text"))) or [""]
            blank = {"index": choice.get("index"), "logprobs": None, "finish_reason": None}
            events += [{**head, "choices": [blank | {"text": piece}]} for piece in earlier]
            events.append({**head, "choices": [choice | {"text": last}]})
        return stream.with_usage(events, head, answer, stream.usage_place(body, habit))
