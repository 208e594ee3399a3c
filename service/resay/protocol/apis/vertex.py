"""The paths at Vertex AI. A provider's `base_url` has the project and the region."""

import re
from urllib.parse import quote, unquote

from resay.core.jsontext import Json, as_text

_ROUTE = re.compile(
    r"(?:/v1(?:beta1)?)?(?:/projects/[^/]+/locations/[^/]+)?/publishers/(\w+)/models/([^/:]+):(\w+)"
)


def model_and_method(route: str, publisher: str) -> tuple[str, str] | None:
    found = _ROUTE.fullmatch(route)
    return (unquote(found[2]), found[3]) if found and found[1] == publisher else None


def url(base_url: str, publisher: str, body: Json, method: str) -> str:
    model = quote(as_text(body.get("model")).removeprefix("models/"), safe="@")
    return f"{base_url}/publishers/{publisher}/models/{model}:{method}"
