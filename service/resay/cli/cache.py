"""Redis, for the commands that work on it directly."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import click

from resay.errors import ConfigError
from resay.settings import Settings
from resay.store.link import RedisLink


@asynccontextmanager
async def open_cache(settings: Settings) -> AsyncIterator[RedisLink]:
    """Raises ConfigError if Redis is not there."""
    link = RedisLink(settings)
    try:
        await link.check()
        if down := link.health.problems.get("down"):
            raise ConfigError(f"{down}. Check RESAY_REDIS_URL, or run `resay up`")
        yield link
    finally:
        await link.close()


def checked_name(_ctx: click.Context, option: click.Parameter, name: str | None) -> str | None:
    """An empty name, as from an unset shell variable, must not come to mean all of them."""
    if name is not None and (not name or name.encode(errors="replace").decode() != name):
        raise click.BadParameter("it is empty, or is not UTF-8")
    if name is not None and option.name in ("namespace", "provider") and len(name) > 128:
        raise click.BadParameter("it is longer than 128 characters")
    return name
