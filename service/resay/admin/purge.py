"""A purge, in two steps, so that a user can be asked between them."""

from collections import Counter

from resay.backends.store import purging
from resay.backends.store.base import Store
from resay.backends.store.purging import Selection
from resay.core.files import NameSet


async def collect(
    store: Store, selection: Selection, names: NameSet, *, record: bool
) -> Counter[str]:
    """Add the names of what is selected, and count the new ones by kind.

    With `record`, no call that is under way will store what the selection matches.
    """
    if record:
        await purging.record(store, selection)
    found: Counter[str] = Counter()
    async for batch in purging.find(store, selection):
        found.update(address.kind for name, address in batch.items() if names.add(name))
    return found


async def remove(store: Store, names: NameSet) -> int:
    return sum([await store.contents.remove(step) for step in names.in_steps()])
