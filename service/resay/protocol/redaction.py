"""Keeps credentials out of what resay stores and prints. A tool's output may quote any of them.

The journal, recorded requests and reports get `[key]` in a credential's place. A stored answer
gets a mask, which stands for a credential in its request, so that a hit can be given it whole.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from resay.core import jsontext
from resay.core.errors import ConfigError
from resay.core.jsontext import Json
from resay.core.settings import Secrets, Settings, endpoints_of
from resay.protocol.ignore_rules import values_at, without_ignored

REDACTED = b"[key]"
SHORTEST = 12  # a shorter key is a stand-in, and may well be a word in a prompt
_SHORTEST_QUOTED = 8  # where its place or its origin shows that it is a credential
# Where a body holds the credentials of a server that the provider is to call.
SECRET_FIELDS = (
    *("tools[].authorization", "tools[].headers", "mcp_servers[].authorization_token"),
    "tools[].mcpServers[].streamableHttpTransport.headers",
    "tools[].mcpServers[].streamable_http_transport.headers",
    "tools[].environment.network_policy.domain_secrets",
    "data_sources[].parameters.authentication",
    "api_key",
)
_HOLD_SECRETS = {re.split(r"[.\[]", path.removeprefix("tools[]."))[0] for path in SECRET_FIELDS}

_SECRET_VARIABLE = re.compile(r".*(API_?KEY|ACCESS_KEY|GATEWAY_KEY|TOKEN|SECRET|PASSWORD)")
_IN_QUERY = rb"(?:api[-_]?)?key|[\w-]{0,30}(?:token|signature|secret|password)|sig"


def _key_starting(start: bytes, length: bytes) -> bytes:
    """A pattern for a key with this prefix, as a whole word or after an escape such as `\\n`.

    Inside a word it would match base64, which holds such letters by chance.
    """
    begins_word = rb"(?:(?<![\w+/-]%b)|(?<=\\[nrt]%b))" % (start, start)
    return rb"(%b%b[\w-]%b)(?![\w+/=-])" % (start, begins_word, length)


# In each, group 1 is the credential. Each starts with a literal, which is quick to look for.
_SHAPES = [
    re.compile(pattern)
    for pattern in (
        _key_starting(rb"sk-", rb"{20,}"),  # OpenAI's, Anthropic's and others'
        _key_starting(rb"AIza", rb"{35}"),  # Google's
        _key_starting(rb"gsk_", rb"{40,}"),  # Groq's
        rb"Bearer ([\w.~+/-]{20,}=*)",
        rb"://[\w.~%+-]{0,128}:([\w.~%+=!$&*-]{1,256})@",
        rb"\?(?i:%b)=([\w.~%%+/=-]{8,})" % _IN_QUERY,
        rb"&(?i:%b)=([\w.~%%+/=-]{8,})" % _IN_QUERY,
    )
]
_MASK = re.compile(rb"\[key:([0-9a-f]{4}):([0-9]{1,6}):[0-9a-f]{16}\]")
_MOST_LEARNED = 64
_MOST_MASKS = 256  # each costs a search of the request


class KnownSecrets:
    """The credentials that this process holds, and those that it has been sent."""

    def __init__(self, settings: Settings, environ: Mapping[str, str]) -> None:
        named = {each.key_env for each in settings.gateway_keys.values()}
        urls = (settings.amqp_url, settings.redis_url, settings.sessions_redis_url or "")
        variables = [name for name in environ if name in named or _SECRET_VARIABLE.fullmatch(name)]
        self._held = {
            *provider_secrets(settings, environ),
            *(environ[name] for name in variables),
            *(urlsplit(url).password or "" for url in urls),
        }
        self._learned: dict[str, None] = {}  # in order, so that the oldest can go
        self.tokens = tokens_of(self._held)

    def learn(self, values: Iterable[str]) -> None:
        if new := [each for each in values if each not in self._learned and each not in self._held]:
            self._learned = dict.fromkeys([*self._learned, *new][-_MOST_LEARNED:])
            self.tokens = tokens_of([*self._held, *self._learned])

    def with_stand_ins(self) -> list[bytes]:
        """The tokens, including those that are too short to be real credentials."""
        return tokens_of([*self._held, *self._learned], shortest=1)


def provider_secrets(settings: Settings, environ: Mapping[str, str]) -> Iterator[str]:
    for name, provider in settings.providers.items():
        for endpoint in endpoints_of(provider):
            with suppress(ConfigError):  # only a worker needs to have them all
                yield from Secrets.of(name, endpoint.settings, environ).values


def tokens_of(values: Iterable[str], shortest: int = SHORTEST) -> list[bytes]:
    """Credentials as they appear inside JSON strings, without a scheme such as Bearer."""
    tokens = {each.strip().rpartition(" ")[2] for each in values if each.isprintable()}
    return sorted(jsontext.encode(each)[1:-1] for each in tokens if len(each) >= shortest)


def in_fields(body: Json) -> list[bytes]:
    """The credentials in a body's `SECRET_FIELDS`."""
    return tokens_of(_texts_in([values_at(body, path) for path in _secret_fields_in(body)]))


def _secret_fields_in(body: Json) -> tuple[str, ...]:
    """The `SECRET_FIELDS` to search. There are none for most bodies, whose tools are plain."""
    names = {*body, *(name for tool in jsontext.objects(body.get("tools")) for name in tool)}
    return () if names.isdisjoint(_HOLD_SECRETS) else SECRET_FIELDS


def without_secret_fields(body: Json) -> Json:
    return without_ignored(body, _secret_fields_in(body), ())[0]


def replace_tokens(text: bytes, tokens: Iterable[bytes]) -> bytes:
    return replace_each(text, dict.fromkeys(tokens, REDACTED))


def replace_each(text: bytes, replacements: Mapping[bytes, bytes]) -> bytes:
    """Make each replacement, the longest first, in case one text contains another."""
    for old in sorted(replacements, key=len, reverse=True):
        text = text.replace(old, replacements[old])
    return text


def redact(text: bytes, tokens: Iterable[bytes]) -> bytes:
    """Text or JSON without these credentials, and without anything that has the shape of one."""
    text = replace_tokens(_MASK.sub(REDACTED, text), tokens)
    for shape in _SHAPES:
        text = shape.sub(_without_group, text)
    return text


def redact_text(text: str, tokens: Iterable[bytes]) -> str:
    return redact(text.encode(errors="replace"), tokens).decode()


def without_key(error: bytes, sent: Secrets) -> bytes:
    """Redact the key that was sent from a provider's error, since some providers quote it."""
    return replace_tokens(error, tokens_of(sent.values, _SHORTEST_QUOTED))


def mask(answer: bytes, request: bytes, tokens: Iterable[bytes]) -> tuple[bytes, tuple[str, ...]]:
    """An answer with a mask for each credential that its request holds, and those masks."""
    candidates = list(dict.fromkeys((*tokens, *_shaped(answer))))[:_MOST_MASKS]
    masks = {each: _mask_of(each) for each in candidates if each in request}
    return replace_each(answer, masks), tuple(each.decode() for each in masks.values())


def behind(masks: Sequence[str], request: bytes) -> dict[bytes, bytes]:
    """The credential in a request that each mask stands for."""
    if masks:  # its sender may have escaped more than JSON must
        request = jsontext.encode(jsontext.decode(jsontext.without_bom(request)))
    found = {}
    for parts in filter(None, (_MASK.fullmatch(each.encode()) for each in masks)):
        starts = re.finditer(b"(?=%b)" % re.escape(bytes.fromhex(parts[1].decode())), request)
        texts = (request[each.start() : each.start() + int(parts[2])] for each in starts)
        found[parts[0]] = next((each for each in texts if _mask_of(each) == parts[0]), REDACTED)
    return found


def unmask(answer: bytes, masks: Sequence[str], request: bytes) -> bytes:
    return replace_each(answer, behind(masks, request)) if masks else answer


def placeholders(body: Json, tokens: Iterable[bytes]) -> dict[bytes, bytes]:
    """A body's credentials, by the names that a recorded answer has for them.

    They are numbered in order, so that a replay can put in those of its own request.
    """
    text = jsontext.encode(body)
    candidates = list(dict.fromkeys((*tokens, *in_fields(body), *_shaped(text))))[:_MOST_MASKS]
    found = sorted((each for each in candidates if each in text), key=text.find)
    return {b"[key %d]" % number: each for number, each in enumerate(found, 1)}


def _shaped(text: bytes) -> Iterator[bytes]:
    found = (each[1] for shape in _SHAPES for each in shape.finditer(text))
    return (each for each in found if len(each) >= _SHORTEST_QUOTED)


def _mask_of(token: bytes) -> bytes:
    """A credential's mask: its first two characters and length to find it, and a hash to check."""
    return f"[key:{token[:2].hex()}:{len(token)}:{hashlib.sha256(token).hexdigest()[:16]}]".encode()


def _without_group(found: re.Match[bytes]) -> bytes:
    return (
        found.string[found.start() : found.start(1)]
        + REDACTED
        + found.string[found.end(1) : found.end()]
    )


def _texts_in(value: Any) -> Iterator[str]:
    if type(value) is str:
        yield value
    elif type(value) in (list, dict):
        for each in value.values() if type(value) is dict else value:
            yield from _texts_in(each)
