"""From a row to its request. No I/O."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from resay.core import jsontext
from resay.core.errors import InputError
from resay.core.jsontext import Json
from resay.core.settings.schema import maker_of
from resay.protocol.apis import APIS

_ROW = "row"  # for a column whose name is no identifier
_ASKS = {"openai": "openai.chat", "anthropic": "anthropic.messages"}
_ASKS |= {"gemini": "google.generate_content", "bedrock": "aws.converse"}
_EMBEDS = {"openai": "openai.embeddings", "gemini": "google.embed_content"}

_jinja = ImmutableSandboxedEnvironment(
    undefined=jinja2.StrictUndefined, finalize=lambda value: "" if value is None else value
)


class Question:
    """What is asked of every row. Making it raises InputError.

    With `embed`, which names a column, it asks for that column's vector.
    """

    def __init__(
        self,
        model: str,
        *,
        prompt: str | None = None,
        system: str | None = None,
        schema: Json | None = None,
        embed: str | None = None,
        fields: Mapping[str, Any] = {},
        api: str | None = None,
    ) -> None:
        if (prompt is None) == (embed is None) or (embed is not None and (system or schema)):
            raise InputError("Give a prompt, or else only the column to embed")
        by_maker = _ASKS if embed is None else _EMBEDS
        if (name := api or by_maker.get(maker_of(model), by_maker["openai"])) not in APIS:
            raise InputError(f"The API {name!r} is unknown")
        self.api, self.schema, self.embed = APIS[name], schema, embed
        self.columns: set[str] = set() if embed is None else {embed}  # the columns that it reads
        self._prompt = self._compiled("prompt", prompt or "")
        self._system = self._compiled("system prompt", system or "")
        self._model, self._fields = model, fields
        if not self.columns:
            raise InputError("The prompt names no column. Name one, as in {{ text }}")
        if self.api.generates != (embed is None):
            raise InputError(f"{name} does not give {'answers' if embed is None else 'vectors'}")

    def _compiled(self, what: str, text: str) -> jinja2.Template:
        try:
            tree = _jinja.parse(text)
            self.columns |= {*meta.find_undeclared_variables(tree) - {_ROW}, *_taken_from_row(tree)}
            return _jinja.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"Line {error.lineno} of the {what} is no Jinja template: {error.message}. Put "
                "text that has braces between {% raw %} and {% endraw %}"
            ) from None

    def body_for(self, cells: Mapping[str, Any], remark: str = "") -> Json | None:
        """A row's request body, or None if its prompt is empty. Raises InputError."""
        try:
            given = {_ROW: cells, **cells}
            system, prompt = self._system.render(given), self._prompt.render(given)
        except Exception as error:  # a template can raise anything
            raise InputError(f"the template fails: {error}") from None
        if self.embed is not None:
            prompt = "" if (cell := cells.get(self.embed)) is None else str(cell)
        if not prompt.strip():
            return None
        body = self.api.question(self._model, system, prompt + remark, self.schema)
        for path, value in self._fields.items():
            _put(body, self.api.path_of_setting(path).split("."), value)
        return body


def unknown_column(wanted: Collection[str], columns: Collection[str]) -> InputError:
    name = min(set(wanted) - set(columns))
    folded = {each.casefold().strip(): each for each in columns}
    if not (nearest := difflib.get_close_matches(name.casefold(), folded, 1, 0)):
        return InputError(f"The table has no column {name[:80]!r}, nor any other")
    near = folded[nearest[0]][:80]
    written = near if near.isidentifier() else f"{_ROW}[{jsontext.encode(near).decode()}]"
    return InputError(f"The table has no column {name[:80]!r}. The nearest is {{{{ {written} }}}}")


def _taken_from_row(tree: nodes.Template) -> Iterator[str]:
    for each in tree.find_all((nodes.Getitem, nodes.Getattr)):
        assert isinstance(each, nodes.Getitem | nodes.Getattr)
        if isinstance(each.node, nodes.Name) and each.node.name == _ROW:
            if isinstance(each, nodes.Getattr) and not hasattr(dict, each.attr):
                yield each.attr
            elif isinstance(each, nodes.Getitem) and isinstance(each.arg, nodes.Const):
                yield str(each.arg.value)


def _put(body: Json, path: list[str], value: Any) -> None:
    for name in path[:-1]:
        if not isinstance(inner := body.get(name, {}), dict):
            raise InputError(f"{'.'.join(path)} cannot be set, since {name} is no object")
        body[name] = dict(inner)
        body = body[name]
    body[path[-1]] = value
