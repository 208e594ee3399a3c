"""The name of every Redis key.

A user's text is percent-encoded, so it holds no `:`, no brace and no pattern character. What one
script touches shares a `{hash tag}`, and so a Cluster slot.
"""

import re
from urllib.parse import quote

from resay.messages import RunRef

_PLAIN = re.compile(r"[A-Za-z0-9_.~-]*")


def escape(text: str) -> str:
    return text if _PLAIN.fullmatch(text) else quote(text, safe="")


class Names:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix

    def answer(self, namespace: str, key: str) -> str:
        return f"{self.prefix}:answer:{escape(namespace)}:{{{key}}}"

    def receipt(self, namespace: str, key: str, request_id: str) -> str:
        return f"{self.prefix}:receipt:{escape(namespace)}:{{{key}}}:{escape(request_id)}"

    def lease(self, namespace: str, key: str, request_id: str | None) -> str:
        """With a request id, the lease is shared only with that request's redeliveries."""
        return f"{self.prefix}:lease:{escape(namespace)}:{{{key}}}:{escape(request_id or '')}"

    def awaited(self, lease: str) -> str:
        return f"{lease}:awaited"

    def handoff(self, lease: str, token: str) -> str:
        return f"{lease}:handoff:{token}"

    def attempt(self, namespace: str, run: RunRef) -> str:
        parts = (namespace, run.id, run.turn or "", str(run.attempt))
        return f"{self.prefix}:attempt:{':'.join(map(escape, parts))}"

    def tool_outcome(self, namespace: str, tool_call_id: str) -> str:
        return f"{self.prefix}:outcome:{escape(namespace)}:{{{escape(tool_call_id)}}}"

    def tool_runner(self, namespace: str, tool_call_id: str) -> str:
        """Who is running a call now."""
        return f"{self.prefix}:runner:{escape(namespace)}:{{{escape(tool_call_id)}}}"

    def cached_tool(self, namespace: str, tool: str, digest: str) -> str:
        """`digest` is of the tool's version and arguments. Give "*" for a pattern of them all."""
        return f"{self.prefix}:tool:{escape(namespace)}:{escape(tool)}:{digest}"

    def tool_stats(self, namespace: str) -> str:
        """A hash with the fields `<escaped tool>:hits`, `:misses` and `:saved_s`."""
        return f"{self.prefix}:toolstats:{escape(namespace)}"

    def limits(self, provider: str) -> str:
        return f"{self.prefix}:limits:{provider}"

    def starts(self, digest: str) -> str:
        return f"{self.prefix}:starts:{digest}"

    def probe(self) -> str:
        return f"{self.prefix}:probe"
