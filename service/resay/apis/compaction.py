"""OpenAI's compaction, which turns a Responses history into a shorter one."""

from resay.apis import base
from resay.apis.base import Bypass, Call
from resay.apis.responses import Responses
from resay.core.jsontext import Json, objects


class Compaction(Responses):
    name = "openai.compact"
    operation = "compact"
    route = "/v1/responses/compact"
    path = "/responses/compact"

    def bypass(self, body: Json) -> Bypass | None:
        return base.PROVIDER_STATE if body.get("conversation") else None

    def uncacheable_reason(self, body: Json, answer: Json) -> str | None:
        return None if objects(answer.get("output")) else "empty"

    def used_provider_tools(self, answer: Json) -> bool:
        """What the shorter history keeps was in the request."""
        return False

    def fees(self, answer: Json) -> dict[str, int]:
        return {}

    def calls(self, answer: Json) -> list[Call]:
        """A call that the shorter history keeps has been run already."""
        return []

    def streams(self, body: Json) -> bool:
        return False
