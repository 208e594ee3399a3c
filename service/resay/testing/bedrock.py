"""The provider's side of Bedrock: Converse, and a check of SigV4 that uses no library of AWS's."""

import functools
import hashlib
import hmac
import re
from collections.abc import Callable, Mapping
from urllib.parse import quote

from aiohttp import web

from resay.core.jsontext import Json, as_object, objects
from resay.testing.model import INPUT_TOKENS, OUTPUT_TOKENS, MakeId, Rejected
from resay.testing.script import Asked, Say

_SIGNED = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), ?SignedHeaders=(\S+), ?Signature=(\w+)"
)
_ID = re.compile(r"[A-Za-z0-9_.:-]{1,64}")


def why_refused(request: web.Request, body: bytes, secrets: Mapping[str, str]) -> str | None:
    """The name of AWS's exception if none of these access keys signed the request, or None."""
    if not (found := _SIGNED.fullmatch(request.headers.get("authorization", ""))):
        return "IncompleteSignatureException"
    key_id, scope, names, signature = found.groups()
    if key_id not in secrets:
        return "UnrecognizedClientException"
    values = (" ".join(request.headers.get(name, "").split()) for name in names.split(";"))
    headers = "".join(f"{n}:{value}\n" for n, value in zip(names.split(";"), values, strict=True))
    query = "&".join(sorted(filter(None, request.rel_url.raw_query_string.split("&"))))
    path = quote(request.raw_path.partition("?")[0])
    canonical = (request.method, path, query, headers, names, hashlib.sha256(body).hexdigest())
    digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
    text = "\n".join(("AWS4-HMAC-SHA256", request.headers.get("x-amz-date", ""), scope, digest))
    expected = functools.reduce(
        lambda key, part: hmac.digest(key, part.encode(), "sha256"),
        (*scope.split("/"), text),
        f"AWS4{secrets[key_id]}".encode(),
    )
    is_right = expected.hex() == signature and "/bedrock" in scope and "host" in names.split(";")
    return None if is_right else "InvalidSignatureException"


def converse(make_id: MakeId, asked: Asked) -> Callable[[Say], Json]:
    messages = objects(asked.body.get("messages"))
    blocks = [block for each in messages for block in objects(each.get("content"))]
    results = [each["toolResult"] for each in blocks if "toolResult" in each]
    calls = [each["toolUse"]["toolUseId"] for each in blocks if "toolUse" in each]
    if sorted(calls) != sorted({each["toolUseId"] for each in results}):
        raise Rejected("the toolUse and toolResult blocks do not pair up")
    if not all(map(_ID.fullmatch, calls)):
        raise Rejected("a toolUseId does not fit the pattern")
    for position, message in enumerate(messages):
        for block in objects(message.get("content")):
            said = as_object(block.get("reasoningContent")).get("reasoningText")
            if said and said.get("signature") != _sign(messages[:position]):
                raise Rejected("a signature does not fit the history before it")
    spoken = (b for m in messages if m.get("role") == "user" for b in objects(m.get("content")))
    asked.prompt = next((each["text"] for each in [*spoken][::-1] if "text" in each), "")
    tools = objects(as_object(asked.body.get("toolConfig")).get("tools"))
    specs = [each["toolSpec"] for each in tools if "toolSpec" in each]
    asked.tools = {each["name"]: each["inputSchema"]["json"] for each in specs}
    asked.results = [each["content"][0].get("text", "") for each in results]

    def write(say: Say) -> Json:
        content: list[Json] = [] if say.text is None else [{"text": say.text}]
        if as_object(asked.body.get("additionalModelRequestFields")).get("thinking"):
            thought = {"text": "Thinking.", "signature": _sign(messages)}
            content.insert(0, {"reasoningContent": {"reasoningText": thought}})
        for position, (name, arguments) in enumerate(say.calls):
            use = {"toolUseId": make_id("tooluse_", position), "name": name, "input": arguments}
            content.append({"toolUse": use})
        usage = {"inputTokens": INPUT_TOKENS, "outputTokens": OUTPUT_TOKENS}
        return {
            "output": {"message": {"role": "assistant", "content": content}},
            "stopReason": "tool_use" if say.calls else "end_turn",
            "usage": usage | {"totalTokens": INPUT_TOKENS + OUTPUT_TOKENS},
            "metrics": {"latencyMs": 1},
        }

    return write


def _sign(history: list[Json]) -> str:
    """A signature over the history's tool ids, in order."""
    blocks = (block for each in history for block in objects(each.get("content")))
    ids = [
        as_object(each.get("toolUse") or each.get("toolResult")).get("toolUseId") for each in blocks
    ]
    return hashlib.sha256(repr([*filter(None, ids)]).encode()).hexdigest()
