"""How many of a job's requests are cached, and how many would be called."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator

from resay.answering.forecast import Forecast, forecast
from resay.answering.plan import Plan, make_plan
from resay.backends import open_cache
from resay.batch.items import Item
from resay.batch.tally import Tally
from resay.errors import Refused
from resay.scratch import NameSet, names_on_disk
from resay.settings import Settings

_STEP_ITEMS = 200
_STEP_BYTES = 8 << 20


async def count_fates(
    settings: Settings, items: Iterable[Item | None], tally: Tally
) -> Counter[str]:
    """Counts of `cached`, `would_call`, `twins` and `would_fail`."""
    fates = Counter[str]()
    with names_on_disk() as called:
        async with open_cache(settings) as link:
            for plans in _plans(settings, items, tally):
                found = await asyncio.gather(*(forecast(link, plan) for plan in plans))
                fates.update(_fate(*pair, called) for pair in zip(plans, found, strict=True))
    return fates


def _fate(plan: Plan, found: Forecast, called: NameSet) -> str:
    if not found.calls:
        return "would_fail" if found.miss else "cached"
    if plan.bypass or called.add(plan.key) or plan.request.cache.mode == "refresh":
        return "would_call"
    return "twins"


def _plans(settings: Settings, items: Iterable[Item | None], tally: Tally) -> Iterator[list[Plan]]:
    step: list[Plan] = []
    size = refused_line = 0
    for item in filter(None, items):
        try:
            step.append(make_plan(item.message, settings))
        except Refused as refusal:
            if item.line != refused_line:  # once, however many samples it has
                tally.bad_line(refused_line := item.line, str(refusal))
        size += len(item.message)
        if len(step) >= _STEP_ITEMS or size >= _STEP_BYTES:
            yield step
            step, size = [], 0
    yield step
