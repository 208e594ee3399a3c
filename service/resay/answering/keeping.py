"""Keeps a result that its request wants to fetch later."""

from msgspec import Raw

from resay.answering.results import Answered
from resay.backends.store.jobs import KeptResult, KeptResults
from resay.core.errors import CacheDown


async def keep(answered: Answered, results: KeptResults) -> bool:
    """If it cannot be kept, the result says so."""
    plan, result = answered.plan, answered.result
    if not (answered.keep_s and result.namespace):
        return False
    key, model = (plan.key, plan.model) if plan else (None, None)
    kept, is_error = KeptResult(key, model, Raw(answered.encoded())), result.error is not None
    try:
        await results.put(result.namespace, result.id, kept, answered.keep_s, is_error=is_error)
    except CacheDown as down:
        result.warnings.append(f"This result was not kept: {down}")
        return False
    return True
