"""A Converse request: its canonical form, and the ids in its history."""

from typing import Any

from resay.core.jsontext import Json, as_object, objects
from resay.protocol.apis import canonical as rules
from resay.protocol.apis.canonical import Rule, Shape, each, unchanged
from resay.protocol.tool_ids import IdRewriter, Rank, put_in_order

MARKER = "cachePoint"
NOT_IN_KEY = {
    "stream": rules.STREAM,
    "requestMetadata": rules.BOOKKEEPING,
    "performanceConfig": rules.TIER,
    "serviceTier": rules.TIER,
    "system[].cachePoint": rules.PROMPT_CACHE,
    "messages[].content[].cachePoint": rules.PROMPT_CACHE,
    "toolConfig.tools[].cachePoint": rules.PROMPT_CACHE,
}


def _without_markers(rule: Rule) -> Rule:
    def unmarked(blocks: Any) -> Any:
        if type(blocks) is list:
            blocks = [block for block in blocks if as_object(block).keys() != {MARKER}]
        return rule(blocks)

    return unmarked


_BLOCK = Shape(toolUse=Shape("type", input=unchanged), toolResult=Shape("status type"))
BODY = Shape(
    "model guardrailConfig promptVariables additionalModelResponseFieldPaths",
    ignore=rules.top_level(NOT_IN_KEY),
    defaults={"inferenceConfig": {}, "additionalModelRequestFields": {}, "outputConfig": {}},
    messages=each(Shape(content=_without_markers(each(_BLOCK)))),
    system=_without_markers(unchanged),
    inferenceConfig=Shape("maxTokens temperature topP", stopSequences=rules.stop_sequences),
    toolConfig=Shape(
        defaults={"toolChoice": {"auto": {}}},
        tools=_without_markers(
            rules.tool_set(Shape(toolSpec=Shape("description", defaults={"strict": False})))
        ),
    ),
)


def restore_ids(messages: list[Json], ids: IdRewriter) -> None:
    for message in messages:
        if type(blocks := message.get("content")) is list:
            ids.start_batch()
            _restore_blocks(blocks, ids)


def _restore_blocks(blocks: list[Any], ids: IdRewriter) -> None:
    """As for Anthropic's API, results are put in order only if resay made their ids."""
    ranks: list[Rank] = []
    for index, block in enumerate(map(as_object, blocks)):
        if result := as_object(block.get("toolResult")):
            ours = ids.is_ours(result.get("toolUseId"))
            if (rank := ids.result(result, "toolUseId")) and ours:
                ranks.append(rank)
                continue
        elif use := as_object(block.get("toolUse")):
            ids.call(use, "toolUseId")
        put_in_order(blocks, index, ranks)
    put_in_order(blocks, len(blocks), ranks)


def tools_of(body: Json) -> list[Json]:
    return objects(as_object(body.get("toolConfig")).get("tools"))
