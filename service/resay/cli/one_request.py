"""One request from a file: a message, a line of a batch file, or an API's body alone."""

import itertools
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import click
import msgspec

from resay.cli.options import checked_name
from resay.client.batch import formats
from resay.core import jsontext
from resay.core.errors import InputError, Refused
from resay.core.files import read_records
from resay.core.settings import Settings
from resay.engine.plan import make_plan
from resay.protocol import apis
from resay.protocol.messages import decode_request

_F = TypeVar("_F", bound=Callable[..., Any])
NEW_ID = secrets.token_hex(8)  # for a request that has none, so that it matches no receipt


def request_options(command: _F) -> _F:
    api = click.option(
        "--api",
        type=click.Choice([*apis.APIS, *apis.DIALECTS]),
        default="openai.chat",
        metavar="API",
        help="The API of a file that holds only a body.  [default: openai.chat]",
    )
    namespace = click.option(
        "--namespace", "-n", callback=checked_name, help="In place of the file's namespace."
    )
    return api(namespace(command))


def read_request(file: str, api: str, namespace: str | None, settings: Settings) -> bytes:
    """A message that can be planned. Raises InputError."""
    records = list(itertools.islice(read_records(file), 2))
    if len(records) != 1:
        raise InputError(f"{file} holds {'more than one' if records else 'no'} request; give one")
    line, raw = records[0]
    try:
        if _is_body(raw):
            envelope = {"id": NEW_ID, "api": api, "body": msgspec.Raw(raw)}
            request = decode_request(jsontext.encode(envelope))
        else:
            request = formats.parse(raw).request
        request.namespace = namespace or request.namespace
        return make_plan(jsontext.encode(request), settings).raw
    except Refused as refusal:
        raise InputError(f"{file}, line {line}: {refusal}") from None


def _is_body(raw: bytes) -> bool:
    with suppress(*jsontext.UNREADABLE):
        members = msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
        return "model" in members and not members.keys() & {"body", "params"}
    return False
