"""Makes room in a Redis whose policy is `noeviction`, by removing answers and nothing else.

None of Redis's own policies can tell an answer from a session, since both have lifetimes. A second
Redis could, but a hit would then take two round trips, and an answer could not be written in one
step with its receipt.
"""

import asyncio
import math
from collections import defaultdict
from contextlib import suppress
from typing import Any

from redis.asyncio import Redis, RedisCluster
from redis.exceptions import ResponseError

from resay.backends.store.base import EVICTABLE, Memory
from resay.backends.store.redis.health import FAILURES
from resay.backends.store.redis.names import Names
from resay.core.tasks import Tasks

MARK = 0.9  # of maxmemory. The rest is for bursts, and for tool runners that write for themselves
_LOOK_AFTER = 0.02  # of maxmemory, written by this process
_LOOK_EVERY_S = 5
_SMALLEST_WRITE = 32 << 10

# As Redis would, it removes the idlest part of a sample. ARGV: the cursor, the prefix, the kinds.
# It gives the next cursor, and how many keys it removed.
_EVICT = """#!lua flags=allow-oom,allow-cross-slot-keys
local cursor, kinds, sample = ARGV[1], {}, {}
for at = 3, #ARGV do kinds[ARGV[at]] = true end
for _ = 1, 10 do
  local found = redis.call('SCAN', cursor, 'MATCH', ARGV[2] .. ':*', 'COUNT', 200)
  cursor = found[1]
  for _, key in ipairs(found[2]) do
    if kinds[string.match(key, '^[^:]*', #ARGV[2] + 2)] then
      sample[#sample + 1] = {key, redis.call('OBJECT', 'IDLETIME', key) or 0}
    end
  end
  if cursor == '0' or #sample >= 200 then break end
end
table.sort(sample, function(one, other) return one[2] > other[2] end)
local count = math.ceil(#sample / 8)
for at = 1, count do redis.call('DEL', sample[at][1]) end
return {cursor, count}
"""


class Evictor:
    """Keeps each node below the mark, by evicting the answers that were least recently used."""

    def __init__(self, redis: Redis, names: Names, timeout_s: float, tasks: Tasks) -> None:
        self.memory = Memory()
        self._redis = redis
        self._prefix = names.prefix
        self._timeout_s = timeout_s
        self._tasks = tasks
        self._turn = asyncio.Lock()
        self._cursors: dict[str, bytes] = defaultdict(lambda: b"0")  # by node
        self._written = 0
        self._look_at = -math.inf
        self._no_answers_until: dict[str, float] = {}  # by node

    def note_write(self, size: int) -> None:
        """Look at the memory in the background, if enough has been written or time has passed."""
        now = asyncio.get_running_loop().time()
        self._written += size
        due = now >= self._look_at or self._written > self.memory.limit * _LOOK_AFTER
        if due and not self._turn.locked():
            self._written, self._look_at = 0, now + _LOOK_EVERY_S
            self._tasks.start(self._keep_below_mark())

    async def _keep_below_mark(self) -> None:
        async with self._turn:
            with suppress(*FAILURES):
                for node in self._nodes():
                    while await self._has_no_room(node, 0) and await self._evict_some(node):
                        pass

    async def make_room(self, size: int, evicted_before: int) -> bool:
        """Evict for a write that Redis refused. Says whether anything went since it was sent."""
        async with self._turn:
            if self.memory.evicted == evicted_before:
                with suppress(*FAILURES):
                    await self._evict_for(size)
        return self.memory.evicted > evicted_before

    async def _evict_for(self, size: int) -> None:
        full = [node for node in self._nodes() if await self._has_no_room(node, size)]
        # Without INFO, any node may be the one that is full.
        for node in full or (self._nodes() if self._can_ever_hold(size) else ()):
            await self._evict_some(node)

    async def _has_no_room(self, node: str, size: int) -> bool:
        try:
            info = await self._ask(node, "INFO", "memory")
        except ResponseError:
            return False
        used, limit = info.get("used_memory", 0), info.get("maxmemory") or math.inf
        self.memory.limit, self.memory.shares[node] = limit, used / limit
        # Under another policy Redis is always full, perhaps of the keys of other programs.
        is_ours = info.get("maxmemory_policy") == "noeviction"
        return is_ours and used + size > limit * MARK and self._can_ever_hold(size)

    def _can_ever_hold(self, size: int) -> bool:
        """While a value is written, Redis has it twice."""
        return 2 * max(size, _SMALLEST_WRITE) < self.memory.limit

    async def _evict_some(self, node: str) -> bool:
        """False if the node has no answers. It is then left alone for as long as that took."""
        clock = asyncio.get_running_loop().time
        if (began := clock()) < self._no_answers_until.get(node, -math.inf):
            return False
        for _round in range(2):  # the first may begin half way
            cursor = None
            while cursor != b"0":
                terms = (self._cursors[node], self._prefix, *EVICTABLE)
                cursor, count = await self._ask(node, "EVAL", _EVICT, 0, *terms)
                self._cursors[node] = cursor
                if count:
                    self.memory.evicted += count
                    self.memory.on_evicted(count)
                    return True
        self._no_answers_until[node] = clock() + (clock() - began)
        return False

    def _nodes(self) -> list[str]:
        if isinstance(self._redis, RedisCluster):
            return [node.name for node in self._redis.get_primaries()]
        return [""]

    async def _ask(self, node: str, *words: object) -> Any:
        redis: Any = self._redis
        target = {"target_nodes": redis.get_node(node_name=node)} if node else {}
        async with asyncio.timeout(self._timeout_s):
            return await redis.execute_command(*words, **target)
