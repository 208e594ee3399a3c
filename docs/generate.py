"""Writes the parts of the reference that come from the code. `make docs` runs it."""

import inspect
import json
import re
import typing
from collections.abc import Iterator
from pathlib import Path

import click
import msgspec

from resay.cli import main
from resay.core.settings import schema
from resay.protocol import messages

REFERENCE = Path(__file__).with_name("reference")
_GENERATED = re.compile(r"(<!-- make docs: (\w+) -->\n).*?(<!-- end -->)", re.S)
_DESCRIBED = re.compile(r"((?:    #: .*\n)+)    (\w+):")


def settings(struct: type[msgspec.Struct]) -> Iterator[str]:
    """A line for each field that has a `#:` comment."""
    fields = {each.name: each for each in msgspec.structs.fields(struct)}
    for comment, name in _DESCRIBED.findall(inspect.getsource(struct)):
        field = fields.pop(name)
        shown = name if field.default in (None, (), msgspec.NODEFAULT) else _as_toml(field)
        yield f"- `{shown}`: {' '.join(comment.replace('#:', '').split())}{_choices(field.type)}"
    if fields:
        yield f"- It also takes {', '.join(f'`{name}`' for name in fields)}."


def _as_toml(field: msgspec.structs.FieldInfo) -> str:
    return f"{field.name}={json.dumps(field.default)}"


def _choices(kind: object) -> str:
    for each in (kind, *typing.get_args(kind)):
        if typing.get_origin(each) is typing.Literal:
            *others, last = (f"`{choice}`" for choice in typing.get_args(each))
            return f" It is {', '.join(others)} or {last}."
    return ""


def commands(group: click.Group, path: str = "resay") -> Iterator[str]:
    """Each command's help without its examples. An option's meaning is given where it is first."""
    explained: set[tuple[str | None, str | None]] = set()
    for name in sorted(group.commands):
        command = group.commands[name]
        context = click.Context(command)
        usage = " ".join([path, name, *command.collect_usage_pieces(context)[1:]])
        text = inspect.cleandoc(command.help or "").partition("\b")[0]
        yield f"\n### {usage}\n\n{' '.join(text.split())}\n"
        brief = []
        for option in (each for each in command.params if isinstance(each, click.Option)):
            flags, meaning = _option(option, context)
            if meaning and (option.name, meaning) not in explained:
                explained.add((option.name, meaning))
                yield f"- `{flags}`: {meaning}"
            else:
                brief.append(f"`{option.opts[0]}`")
        if brief:
            yield f"- It also takes {', '.join(brief)}."
        if isinstance(command, click.Group):
            yield from commands(command, f"{path} {name}")


def _option(option: click.Option, context: click.Context) -> tuple[str, str]:
    flags = "/".join([*sorted(option.opts, key=len), *option.secondary_opts])
    if not option.is_flag:
        flags += f"={option.make_metavar(context)}"
    meaning = (option.get_help_record(context) or ("", ""))[1]
    return flags, " ".join(re.sub(r"; [^];]*x[<>=][^]]*|\[[^]:]*x[<>=].*?]", "", meaning).split())


def _section(name: str) -> str:
    lines = commands(main) if name == "commands" else settings(getattr(schema, name))
    return "\n".join(lines).replace("\n\n\n", "\n\n").strip() + "\n"


def files() -> dict[Path, str]:
    """What each file should hold."""
    written = {
        REFERENCE / "messages.schema.json": json.dumps(messages.json_schema(), indent=2) + "\n"
    }
    for page in (REFERENCE / "commands.md", REFERENCE / "settings.md"):
        written[page] = _GENERATED.sub(lambda m: m[1] + _section(m[2]) + m[3], page.read_text())
    return written


if __name__ == "__main__":
    for file, content in files().items():
        file.write_text(content)
