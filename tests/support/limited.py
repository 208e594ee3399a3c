"""Rate limiters as providers have them, for tests and benchmarks. They are given the time."""

import asyncio
import math
import random
import time
from collections import deque

from resay.testing import Http
from tests.support.bodies import completion


class TokenBucket:
    """It refills all the time, and holds `burst_s` of its rate."""

    def __init__(self, per_second, burst_s=1):
        self.per_second, self._burst_s = per_second, burst_s
        self._level, self._at = math.inf, 0

    def remaining(self, now):
        refilled = self._level + (now - self._at) * self.per_second
        self._level, self._at = min(refilled, self.per_second * self._burst_s), now
        return self._level

    def take(self, now, cost=1):
        """0 if the call is taken, and else the seconds after which it would be."""
        if (short := cost - self.remaining(now)) > 0:
            return short / self.per_second
        self._level -= cost
        return 0


class FixedWindow:
    def __init__(self, per_second, window_s=1):
        self.per_second, self._window_s = per_second, window_s
        self._window, self._used = None, 0

    def remaining(self, now):
        if now // self._window_s != self._window:
            self._window, self._used = now // self._window_s, 0
        return max(self.per_second * self._window_s - self._used, 0)

    def take(self, now, cost=1):
        if cost > self.remaining(now):
            return self._window_s - now % self._window_s
        self._used += cost
        return 0


class SlidingWindow:
    def __init__(self, per_second, window_s=1):
        self.per_second, self._window_s = per_second, window_s
        self._taken = deque()

    def remaining(self, now):
        while self._taken and self._taken[0][0] <= now - self._window_s:
            self._taken.popleft()
        return max(self.per_second * self._window_s - sum(cost for _, cost in self._taken), 0)

    def take(self, now, cost=1):
        if cost > self.remaining(now):
            return self._taken[0][0] + self._window_s - now
        self._taken.append((now, cost))
        return 0


def openai_headers(limiter, now, kind="requests"):
    return {
        f"x-ratelimit-limit-{kind}": str(round(limiter.per_second * 60)),
        f"x-ratelimit-remaining-{kind}": str(int(limiter.remaining(now))),
    }


class LimitedScript:
    """A provider's script that has a true limit, and by `says` tells of it or not.

    `says` is "requests" or "tokens" for OpenAI's headers, and None for bare 429s.
    """

    def __init__(self, limiter, says=None, answer_s=0, *, whole_seconds=False, chance=0):
        self._whole_seconds, self._chance, self._luck = whole_seconds, chance, random.Random(1)
        self.limiter, self.refused_at, self.taken_at = limiter, [], []
        self._says, self._answer_s = says, answer_s

    @property
    def refused(self):
        return len(self.refused_at)

    @property
    def refused_once_told(self):
        """Leaves out the first second, whose calls may all be sent before an answer is read."""
        return sum(at > self.taken_at[0] + 1 for at in self.refused_at)

    async def __call__(self, asked):
        if self._luck.random() < self._chance:  # which is not counted as refused
            return Http({"error": {"message": "Resource exhausted"}}, 429)
        now, tokens = time.monotonic(), len(asked.prompt) // 4 + 10
        wait_s = self.limiter.take(now, tokens if self._says == "tokens" else 1)
        headers = openai_headers(self.limiter, now, self._says) if self._says else {}
        if wait_s:
            self.refused_at.append(now)
            hint = {"retry-after-ms": str(math.ceil(wait_s * 1000))} if self._says else {}
            hint |= {"retry-after": str(math.ceil(wait_s))} if self._whole_seconds else {}
            return Http({"error": {"message": "Rate limit reached"}}, 429, headers | hint)
        self.taken_at.append(now)
        await asyncio.sleep(self._answer_s)
        usage = {"prompt_tokens": tokens - 10, "completion_tokens": 10, "total_tokens": tokens}
        return Http(completion({"content": "pong"}, usage=usage), headers=headers)
