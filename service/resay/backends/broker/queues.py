"""The name of every queue and topic."""

import hashlib
import re
import secrets
from collections.abc import Iterable
from typing import NamedTuple

from resay.core.settings import OTHERS

FLEX = ""  # in place of a team, for the flex requests of all teams. No namespace is empty

_PLAIN = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_MOST_AT_START = 16  # of named teams. With more, each one's queue is made when it is first needed
_REPLY_QUEUE_IDLE_S = 30 * 60


class Queue(NamedTuple):
    """A queue's name, and how it is declared."""

    name: str
    idle_s: int | None = None  # after this long without a consumer, it is deleted

    @property
    def routing_key(self) -> str:
        """The key with which the inbox exchange routes to this queue."""
        return self.name.rpartition(".")[2]


class Topic(NamedTuple):
    """An exchange that routes by key."""

    name: str


class Queues:
    """The queues and exchanges under one prefix."""

    def __init__(self, prefix: str, teams: Iterable[str] = (OTHERS,)) -> None:
        self._prefix = prefix
        teams = list(teams)
        self.teams_at_start = teams if len({*teams} - {OTHERS}) <= _MOST_AT_START else [OTHERS]
        self.inbox = Topic(f"{prefix}.inbox")  # leads to `requests` and `control`, and nowhere else
        self.control = Queue(f"{prefix}.control")
        self.requests = Queue(f"{prefix}.requests")
        self.results = Queue(f"{prefix}.results")
        self.dead = Queue(f"{prefix}.dead")
        self.tool_calls = Topic(f"{prefix}.tool_calls")

    def dispatch(self, provider: str, team: str = OTHERS) -> Queue:
        """The queue of a team's misses for a provider. The chart's keda.yaml has the same names."""
        if team == FLEX:
            return Queue(f"{self._prefix}.flex.{provider}")
        if team == OTHERS:
            return Queue(f"{self._prefix}.dispatch.{provider}")
        if not _PLAIN.fullmatch(team):
            team = ":" + hashlib.sha256(team.encode()).hexdigest()[:16]
        return Queue(f"{self._prefix}.dispatch.{provider}@{team}")

    def lane(self, provider: str, number: int) -> Queue:
        """For the backlog of a model that is at its limit. Lanes are made in order, from 1."""
        return Queue(f"{self._prefix}.waiting.{provider}.{number}")

    def slot(self, provider: str, number: int) -> Queue:
        """For the requests that wait for one batch at a provider. Nobody consumes it meanwhile."""
        return Queue(f"{self._prefix}.deferred.{provider}.{number}")

    def consumed(self, providers: Iterable[str]) -> list[Queue]:
        """The queues that a worker makes when it starts, and takes requests from."""
        return [
            self.requests,
            *(self.dispatch(each, team) for each in providers for team in self.teams_at_start),
        ]

    def new_probe(self) -> Queue:
        """A queue for `resay doctor`, named so that a policy for the dead letters applies to it."""
        return Queue(f"{self.dead.name}.probe-{secrets.token_hex(4)}", 60)

    def new_replies(self) -> Queue:
        """A queue for one client. It outlives a restart of the broker, or the loss of a node."""
        return Queue(f"{self._prefix}.replies.{secrets.token_hex(8)}", _REPLY_QUEUE_IDLE_S)
