"""Puts our ids on the calls of one answer, for one request."""

from collections.abc import Callable, Sequence

from resay.answering.plan import Plan
from resay.backends.store.base import Claims
from resay.core import jsontext
from resay.core.errors import CacheDown
from resay.protocol.apis.base import Call
from resay.protocol.tool_ids import MAX_PATH_BYTES, Origin, path_id, tagged_id

_CLAIM_S = 30 * 86400
_TAGGED_INSTEAD = "Tool calls got tagged ids, not path ids: "


class IdMaker:
    """A stream and its result share one, so that they agree on whether ids are paths."""

    def __init__(
        self, plan: Plan, answer_id: str, claims: Claims, on_conflict: Callable[[], None]
    ) -> None:
        self.origin = Origin(plan.namespace, plan.id, answer_id)
        self.warnings: list[str] = []
        self._plan = plan
        self._claims = claims
        self._on_conflict = on_conflict
        self._has_attempt: bool | None = None

    async def assign(self, calls: Sequence[Call], *, whole: bool) -> list[str]:
        """Write each call's id in its place. `whole` says that these are all the answer's calls."""
        made = []
        for index, call in enumerate(calls):
            given = call.provider_id
            path = None if given else await self._path(call, index if whole else call.position)
            made.append(path or tagged_id(self.origin, call.choice, call.position, given))
            call.holder[call.member] = made[-1]
        return made

    async def _path(self, call: Call, index: int) -> str | None:
        run = self._plan.run
        if run is None or run.turn is None or run.attempt is None:
            return None
        if (path := path_id(run.id, run.turn, run.attempt, call.name, index)) is None:
            self._warn(f"the tool has no name, or the path would be over {MAX_PATH_BYTES} bytes")
            return None
        if self._has_attempt is None:
            self._has_attempt = await self._claim()
        return path if self._has_attempt else None

    async def _claim(self) -> bool:
        plan, run = self._plan, self._plan.run
        assert run is not None
        if plan.streams and plan.api.several_choices(plan.parameters):
            self._warn("a stream of several choices does not know its calls' indexes in time")
            return False
        namespace, ours = (
            self.origin.namespace,
            jsontext.encode((plan.id, self.origin.answer_id)),
        )
        try:
            if await self._claims.claim_attempt(namespace, run, ours, _CLAIM_S) == ours:
                return True
        except CacheDown:
            self._warn("Redis is away, so the attempt could not be claimed")
            return False
        self._on_conflict()
        self._warn(
            f"attempt {run.attempt} of this run and turn belongs to another answer. "
            "Raise run.attempt by one for each model call"
        )
        return False

    def _warn(self, why: str) -> None:
        if _TAGGED_INSTEAD + why not in self.warnings:
            self.warnings.append(_TAGGED_INSTEAD + why)
