"""Other forms of Gemini's API: at Vertex AI, and with a stream that is a JSON array."""

from collections.abc import Sequence

from resay.core import jsontext
from resay.core.jsontext import Json
from resay.protocol.apis import vertex
from resay.protocol.apis.gemini import Gemini


class VertexGemini(Gemini):
    """Gemini at Vertex AI."""

    alias = "vertex.generate_content"
    cloud = "vertex"
    route = (
        "/v1/projects/{project}/locations/{region}/publishers/google/models/{model}:generateContent"
    )
    batch_format = None

    def _in_route(self, route: str) -> tuple[Json, str] | None:
        found = vertex.model_and_method(route, "google")
        return ({"model": found[0]}, found[1]) if found else None

    def url(self, base_url: str, body: Json) -> str:
        url = vertex.url(base_url, "google", body, self._method(body))
        return url + "?alt=sse" * self.streams(body)


class GeminiArray(Gemini):
    """Gemini with its stream as a JSON array, which a caller gets without `alt=sse`.

    The provider is still asked for server-sent events.
    """

    alias = "google.stream_array"
    has_events = False
    stream_type = "application/json"
    end_of_stream = b"]"
    keep_alive = b" "

    def _method(self, body: Json) -> str:
        return super()._method(body) if self.streams(body) else ""

    def write_events(self, events: Sequence[Json], *, first: bool) -> bytes:
        return (b"[" if first else b",\r\n") + b",\r\n".join(map(jsontext.encode, events))

    def write_error(self, event: Json, *, first: bool) -> bytes:
        return self.write_events([event], first=first) + self.end_of_stream


class VertexArray(GeminiArray, VertexGemini):
    """Gemini at Vertex AI, with its stream as a JSON array."""

    alias = "vertex.stream_array"
