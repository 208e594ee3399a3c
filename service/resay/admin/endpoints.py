"""Reads what the workers know of each provider's endpoints."""

from resay.backends.store.base import Limits
from resay.core.settings import Settings, endpoints_of
from resay.limits.state import unpack
from resay.limits.views import EndpointView, views_of


async def read_endpoints(settings: Settings, limits: Limits) -> list[EndpointView]:
    """Raises CacheDown."""
    views = []
    for name, provider in settings.providers.items():
        seen, endpoints = await limits.read(name), [each.name for each in endpoints_of(provider)]
        views += views_of(unpack(seen.state, seen.now), seen.now, name, endpoints)
    return views
