"""What is waiting or in flight, as `resay stats` and `resay doctor` find it."""

from collections.abc import Iterable
from contextlib import suppress

from resay.backends.broker.base import Broker, QueueState, numbered
from resay.backends.broker.queues import Queue, Queues
from resay.backends.broker.roster import Roster, Route
from resay.backends.store.base import Store
from resay.core.errors import CacheDown
from resay.core.settings import Settings

SILENT_S = 30  # a provider that has sent nothing for this long is reported


async def routes_of(settings: Settings, store: Store) -> dict[Queue, Route]:
    """The dispatch queues that are known, also those that the settings have dropped."""
    queues = Queues(settings.prefix, settings.teams)
    routes = [Route(name, team) for name in settings.providers for team in queues.teams_at_start]
    with suppress(CacheDown):
        routes += sorted(await Roster(store.boards, queues).routes())
    return {queues.dispatch(*each): each for each in routes}


async def states_of(
    settings: Settings, broker: Broker, dispatch: Iterable[Queue]
) -> dict[Queue, QueueState]:
    """The depth and the consumers of each queue that exists. Raises BrokerDown."""
    queues = Queues(settings.prefix)
    fixed = (queues.requests, *dispatch, queues.results, queues.dead)
    states = {queue: state for queue in fixed if (state := await broker.depth(queue))}
    for provider in settings.providers:
        states |= await numbered(broker, queues.lane, provider)
        states |= await numbered(broker, queues.slot, provider)
    return states


def queued_by_team(
    routes: dict[Queue, Route], states: dict[Queue, QueueState]
) -> dict[tuple[str, str], int]:
    return {
        (at.team or "(flex)", at.provider): states[q].messages
        for q, at in routes.items()
        if q in states
    }
