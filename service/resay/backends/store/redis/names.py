"""The name of every Redis key.

A user's text is percent-encoded, so it holds no `:`, no brace and no pattern character. What one
script touches shares a `{hash tag}`, and so a Cluster slot.
"""

import re
from datetime import date
from urllib.parse import quote, unquote

from resay.backends.store.base import Address
from resay.protocol.messages import RunRef

_PLAIN = re.compile(r"[A-Za-z0-9_.~-]*")


def escape(text: str) -> str:
    return text if _PLAIN.fullmatch(text) else quote(text, safe="")


class Names:
    """The Redis keys under one prefix."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix

    def of(self, address: Address) -> str:
        kind, namespace, key, detail = address
        start = f"{self.prefix}:{kind}:{escape(namespace)}"
        match kind:
            case "answer" | "vector" | "listed" if not detail:
                return f"{start}:{{{key}}}"
            case "answer" | "unfit" | "receipt" | "lease":
                return f"{start}:{{{key}}}:{escape(detail)}"
            case "repeats":
                return f"{start}:{{{key}}}:{escape(detail)}:v1"
            case "tool" | "ran":
                return f"{start}:{escape(key)}:{detail}"
            case "outcome" | "pin" | "journal" | "result" | "cancel" | "lifetime" | "session":
                return f"{start}:{{{escape(key)}}}"
            case "deferred" | "warm":
                return f"{start}:{key}"
            case "recent":
                return f"{start}:v1"
        raise ValueError(f"no key holds a value of the kind {kind}")

    def parse(self, name: str) -> Address:
        """The inverse of `of`. Of any other key it gives the kind and the namespace."""
        kind, _, rest = name.removeprefix(f"{self.prefix}:").partition(":")
        namespace, _, rest = rest.partition(":")
        key = detail = ""
        if kind in ("tool", "ran"):
            key, _, detail = rest.partition(":")
        elif rest.startswith("{"):
            key, _, detail = rest[1:].partition("}")
            detail = unquote(detail[1:])
        return Address(kind, unquote(namespace), unquote(key), detail)

    def lease_keys(self, lease: Address) -> tuple[str, str, str]:
        """The lease, its latest holder, which outlives it, and the flag that twins wait for it."""
        name = self.of(lease)
        return name, f"{name}:holder", f"{name}:awaited"

    def handoff(self, lease: Address, token: str) -> str:
        return f"{self.of(lease)}:handoff:{token}"

    def attempt(self, namespace: str, run: RunRef) -> str:
        parts = (namespace, run.id, run.turn or "", str(run.attempt))
        return f"{self.prefix}:attempt:{':'.join(map(escape, parts))}"

    def freed_samples(self, repeats: Address) -> str:
        return f"{self.of(repeats)}:freed"

    def thread_keys(self, thread: Address) -> tuple[str, str]:
        """Its values, and the index of their names."""
        return self.of(thread), f"{self.of(thread)}:names"

    def runs(self) -> str:
        return f"{self.prefix}:runs"

    def tool_runner(self, call: Address) -> str:
        """Who is running a call now."""
        return f"{self.prefix}:runner:{escape(call.namespace)}:{{{escape(call.key)}}}"

    def tool_stats(self, namespace: str) -> str:
        return f"{self.prefix}:toolstats:{escape(namespace)}"

    def stats(self) -> str:
        return f"{self.prefix}:stats:{{v1}}"

    def stats_of_day(self, day: date) -> str:
        return f"{self.stats()}:day:{day}"

    def stats_writer(self, token: str) -> str:
        """The number of the last write that one process added to the stats."""
        return f"{self.stats()}:{token}"

    def limits(self, name: str) -> str:
        return f"{self.prefix}:limits:{escape(name)}:v1"

    def starts(self, fingerprint: str) -> str:
        return f"{self.prefix}:starts:{fingerprint}"

    def purges(self) -> str:
        return f"{self.prefix}:purges"

    def board(self, name: str) -> str:
        return f"{self.prefix}:board:{name}:v1"

    def probe(self) -> str:
        return f"{self.prefix}:probe"

    def pattern(self, kind: str = "*", namespace: str | None = None) -> str:
        """For SCAN. A `*` also matches colons, so check what it finds with `parse`."""
        return f"{self.prefix}:{kind}:{'' if namespace is None else escape(namespace)}*"
