"""OpenAI's moderations API."""

from resay.apis.base import Api
from resay.core.jsontext import Json, objects


class Moderations(Api):
    name = "openai.moderations"
    operation = "moderations"
    route = "/v1/moderations"
    path = "/moderations"
    history_member = "input"
    generates = False
    free = True

    def uncacheable_reason(self, body: Json, answer: Json) -> str | None:
        return None if objects(answer.get("results")) else "empty"
