"""Checks that several commands' options share."""

from typing import Any

import click


def checked_name(_ctx: click.Context, option: click.Parameter, name: str | None) -> str | None:
    """An empty name, as from an unset shell variable, must not come to mean all of them."""
    if name is not None and (not name or name.encode(errors="replace").decode() != name):
        raise click.BadParameter("it is empty, or is not UTF-8")
    if name is not None and option.name in ("namespace", "provider") and len(name) > 128:
        raise click.BadParameter("it is longer than 128 characters")
    return name


fallbacks_option = click.option(
    "--fallbacks/--no-fallbacks",
    default=None,
    help="Take answers from any fallback, or from none.  [default: only from the same model]",
)


class NumberOrAuto(click.IntRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if value == "auto" else super().convert(value, param, ctx)
