"""How many of a job's requests are cached, how many would be called, and at what cost."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator

from resay.backends import open_store
from resay.client.batch.items import Item
from resay.client.batch.quote import Quote
from resay.client.batch.tally import Tally
from resay.core.clock import SYSTEM_CLOCK
from resay.core.errors import Refused
from resay.core.files import NameSet, names_on_disk
from resay.core.settings import Settings
from resay.engine.cache import AnswerCache
from resay.engine.decide import Decision, Hit, Rejected, decide
from resay.engine.plan import Plan, make_plan

_STEP_ITEMS = 200
_STEP_BYTES = 8 << 20


async def count_fates(
    settings: Settings, items: Iterable[Item | None], tally: Tally, quote: Quote
) -> Counter[str]:
    """Counts of `cached`, `would_call`, `twins` and `would_fail`."""
    fates = Counter[str]()
    with names_on_disk() as called, names_on_disk() as asked:
        async with open_store(settings) as store:
            cache = AnswerCache(store, SYSTEM_CLOCK)
            for plans in _plans(settings, items, asked, tally):
                found = await asyncio.gather(*(_forecast(cache, plan) for plan in plans))
                for plan, decision in zip(plans, found, strict=True):
                    fates[fate := _fate(plan, decision, called)] += 1
                    if fate == "would_call":
                        quote.add(plan)
    return fates


async def _forecast(cache: AnswerCache, plan: Plan) -> Decision:
    seen, now = await cache.peek(plan), SYSTEM_CLOCK.now()
    return decide(plan, seen, now, now)


def _fate(plan: Plan, decision: Decision, called: NameSet) -> str:
    if isinstance(decision, Hit):
        return "cached"
    if isinstance(decision, Rejected):
        return "would_fail"
    if plan.bypass or called.add(plan.key) or plan.refreshes:
        return "would_call"
    return "twins"


def _numbered(item: Item, settings: Settings, asked: NameSet) -> Plan:
    """Plan an item. If the workers would choose its sample, assume that its run is new."""
    plan = make_plan(item.message, settings)
    if not (plan.needs_sample and plan.run):
        return plan
    return make_plan(item.message, settings, None, asked.count(f"{plan.key} {plan.run.id}"))


def _plans(
    settings: Settings, items: Iterable[Item | None], asked: NameSet, tally: Tally
) -> Iterator[list[Plan]]:
    step: list[Plan] = []
    size = refused_line = 0
    for item in filter(None, items):
        try:
            step.append(_numbered(item, settings, asked))
        except Refused as refusal:
            if item.line != refused_line:  # once, however many samples it has
                tally.bad_line(refused_line := item.line, str(refusal))
        size += len(item.message)
        if len(step) >= _STEP_ITEMS or size >= _STEP_BYTES:
            yield step
            step, size = [], 0
    yield step
