"""The name of every Redis key.

A user's text is percent-encoded, so it holds no `:`, no brace and no pattern character. What one
script touches shares a `{hash tag}`, and so a Cluster slot.
"""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from resay.messages import RunRef

_PLAIN = re.compile(r"[A-Za-z0-9_.~-]*")


def escape(text: str) -> str:
    return text if _PLAIN.fullmatch(text) else quote(text, safe="")


class Parsed(NamedTuple):
    """The name of a key that belongs to a namespace, taken apart."""

    kind: str
    namespace: str
    rest: str  # still escaped

    @property
    def key(self) -> str:
        """The cache key of an answer or a receipt."""
        return self.rest[1:].partition("}")[0]

    @property
    def tool(self) -> tuple[str, str]:
        """The tool and the digest of a cached tool result."""
        tool, _, digest = self.rest.partition(":")
        return unquote(tool), digest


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

    def holder(self, lease: str) -> str:
        """Outlives a lease that ran out, and says whose it was."""
        return f"{lease}:holder"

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

    def recent(self, namespace: str) -> str:
        """Digests of the parts of the namespace's latest entries."""
        return f"{self.prefix}:recent:{escape(namespace)}:v1"

    def stats(self) -> str:
        return f"{self.prefix}:stats:{{v1}}"

    def stats_writer(self, token: str) -> str:
        """The number of the last write that one process added to the stats."""
        return f"{self.stats()}:{token}"

    def limits(self, provider: str) -> str:
        return f"{self.prefix}:limits:{provider}"

    def starts(self, digest: str) -> str:
        return f"{self.prefix}:starts:{digest}"

    def purges(self) -> str:
        return f"{self.prefix}:purges"

    def probe(self) -> str:
        return f"{self.prefix}:probe"

    def pattern(self, kind: str = "*", namespace: str | None = None) -> str:
        """For SCAN. A `*` also matches colons, so check what it finds with `parse`."""
        return f"{self.prefix}:{kind}:{'' if namespace is None else escape(namespace)}*"

    def parse(self, name: str) -> Parsed:
        kind, _, rest = name.removeprefix(f"{self.prefix}:").partition(":")
        namespace, _, rest = rest.partition(":")
        return Parsed(kind, unquote(namespace), rest)
