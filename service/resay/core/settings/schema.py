"""Every setting, with its type, its range and its default.

`make docs` writes the manual's reference from the comments that start with `#:`.
"""

import re
from fnmatch import fnmatchcase
from typing import Annotated, Literal, NamedTuple
from urllib.parse import urlsplit

from msgspec import Meta, Struct, field
from msgspec.structs import asdict, replace

MIB = 1 << 20
MAX_TTL_S = 10 * 365 * 86400
Name = Annotated[str, Meta(min_length=1, max_length=128)]
BUILT_IN = {
    "openai": {"base_url": "https://api.openai.com/v1", "api_key_env": "OPENAI_API_KEY"},
    "anthropic": {"base_url": "https://api.anthropic.com", "api_key_env": "ANTHROPIC_API_KEY"},
    "gemini": {
        "base_url": "https://generativelanguage.googleapis.com",
        "api_key_env": "GEMINI_API_KEY",
    },
}
# The names of the models that each built-in provider makes and serves.
_OWN_MODELS = {
    "openai": re.compile(
        r"gpt-(?!oss|j|neo)|o[0-9]+(-|$)|chat(gpt)?-|ft:|codex-|computer-use-|(davinci|babbage)-"
        r"|text-embedding-(3|ada)-|(text|omni)-moderation-"
    ),
    "anthropic": re.compile(r"claude-"),
    "gemini": re.compile(r"(models/)?(gemini|gemma|learnlm)-|tunedModels/"),
}
_AT_BEDROCK = re.compile(
    r"arn:aws|((us|us-gov|eu|apac|au|jp|ca|global)\.)?(ai21|amazon|anthropic|cohere|deepseek|google"
    r"|meta|minimax|mistral|moonshot(ai)?|nvidia|openai|qwen|writer|zai)\."
)

Auth = Literal["aws", "google", "entra"]
Cloud = Literal["bedrock", "vertex"]  # each has paths of its own for other makers' APIs

Port = Annotated[int, Meta(ge=0, le=65535)]
MAX_WITHIN_S = 7 * 86400
Within = Annotated[float, Meta(ge=0, le=MAX_WITHIN_S)]
Seconds = Annotated[float, Meta(gt=0, le=86400)]
Bytes = Annotated[int, Meta(ge=1024, le=500 * MIB)]
Dollars = Annotated[float, Meta(ge=0, le=1e6)]
Rate = Annotated[int, Meta(ge=1)]
Concurrency = Annotated[int, Meta(ge=1, le=10_000)]


FIRST_ENDPOINT = "1"  # the name of the provider's own address and key, and of their account


class Price(Struct, frozen=True):
    """Dollars per million tokens."""

    input: Dollars
    output: Dollars = 0
    cached_input: Dollars | None = None
    cache_write: Dollars | None = None
    cache_write_1h: Dollars | None = None


class EndpointSettings(Struct, frozen=True):
    """One more way to reach a provider. What it leaves out is the provider's."""

    #: Its name in metrics and reports. The default is its number.
    name: str | None = None
    #: Endpoints with the same label can use each other's signed and stored data. Without a label,
    #: an endpoint is a separate account.
    account: str | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    api_key_file: str | None = None
    auth: Auth | None = None
    auth_header: str | None = None
    headers: dict[str, str] = field(default_factory=dict)
    headers_env: dict[str, str] = field(default_factory=dict)
    query: dict[str, str] = field(default_factory=dict)
    concurrency: Concurrency | None = None
    requests_per_minute: Rate | None = None
    tokens_per_minute: Rate | None = None


class Fallback(Struct, frozen=True):
    """Another provider or model that may answer in a provider's place."""

    #: The provider to ask.
    provider: str
    #: The model to ask there. The default is the request's own.
    model: Name | None = None
    #: Patterns of the models that it stands in for.
    for_models: tuple[str, ...] = ("*",)


class Provider(Struct, frozen=True):
    """The identity of a cache, and the first endpoint that fills it."""

    #: The provider's address.
    base_url: str
    #: The variable that holds the API key.
    api_key_env: str | None = None
    #: A file that holds the key instead. It is read again within a second of a change.
    api_key_file: str | None = None
    #: The cloud whose chain of credentials signs the calls.
    auth: Auth | None = None
    #: The cloud whose paths the provider has, if its address and `auth` do not tell.
    cloud: Cloud | None = None
    #: The header for the key, if it is not the API's usual one. `authorization` adds `Bearer`.
    auth_header: str | None = None
    #: Headers to add to each call. They are in the cache key.
    headers: dict[str, str] = field(default_factory=dict)
    #: The variable that holds each secret header. These are not in the cache key.
    headers_env: dict[str, str] = field(default_factory=dict)
    #: Query parameters to add to each call. They are in the cache key.
    query: dict[str, str] = field(default_factory=dict)
    #: A label in the cache key. Change it when you move to another account, because signed
    #: thinking and stored responses belong to one account.
    account: str | None = None
    #: Patterns of the models that go to this provider.
    models: tuple[str, ...] = ()
    #: The most calls in flight for each worker and endpoint.
    concurrency: Concurrency = 64
    #: A rate limit for all workers together.
    requests_per_minute: Rate | None = None
    #: The same, in tokens.
    tokens_per_minute: Rate | None = None
    #: More keys, regions or replicas that serve the same models.
    endpoints: tuple[EndpointSettings, ...] = ()
    #: The providers to ask when this one fails.
    fallbacks: tuple[Fallback, ...] = ()
    #: Whether the gateway forwards the routes that resay does not cache.
    pass_through: bool = False
    #: The most tries for one request.
    max_tries: Annotated[int, Meta(ge=1, le=100)] = 5
    # With the ten minutes that a request may wait, this is inside RabbitMQ's consumer timeout.
    #: The time for all tries together, up to 1140.
    deadline_s: Annotated[float, Meta(gt=0, le=1140)] = 900
    # The official SDKs wait this long, so a stream that works with them is not cut.
    #: How long a stream may send nothing.
    idle_timeout_s: Seconds = 600
    #: The version for requests that have no such header.
    anthropic_version: str = "2023-06-01"
    #: Whether to ask chat streams for usage. Turn it off if the server refuses `stream_options`.
    stream_usage: bool = True
    #: Whether to use its batch API. Built-in providers have it on.
    batch: bool = False
    #: How often a batch is polled.
    batch_poll_s: Annotated[float, Meta(ge=0.05, le=3600)] = 30
    #: The least time that is kept for cancelling a batch and making the rest live.
    batch_reserve_s: Seconds = 900
    #: Whether to mark shared prefixes for its prompt cache. Built-in providers have it on.
    prompt_cache: bool = False
    #: Dollars per million tokens, by model pattern.
    prices: dict[str, Price] = field(default_factory=dict)


class Unlisted(Provider, frozen=True):
    """An address that a program under `resay run` calls, and that no provider has."""


class GatewayKey(Struct, frozen=True):
    """A key for the gateway, and the namespaces that it opens."""

    #: The variable that holds the key.
    key_env: str
    #: The namespaces that it opens. The first is its default, and `"*"` is any.
    namespaces: Annotated[tuple[Name, ...], Meta(min_length=1)]


class Namespace(Struct, frozen=True):
    """The settings of one namespace."""

    #: Its share of a busy provider.
    share: Annotated[float, Meta(ge=0.01, le=10_000)] = 1
    #: What it may spend in each period.
    budget_usd: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    #: That period, in UTC.
    budget_period: Literal["day", "month"] = "day"
    #: A rate limit for its calls on all workers and providers.
    requests_per_minute: Rate | None = None
    #: The same, in tokens.
    tokens_per_minute: Rate | None = None
    #: Patterns of the models that it may use.
    models: tuple[str, ...] = ("*",)
    #: The highest priority that a caller of the gateway may have.
    max_priority: Annotated[int, Meta(ge=0, le=255)] = 5
    #: The RabbitMQ users who may use it. By default, anyone may.
    amqp_users: tuple[str, ...] | None = None
    #: The longest lifetime that its callers get.
    max_ttl_s: Annotated[float, Meta(gt=0, le=MAX_TTL_S)] = MAX_TTL_S
    #: How long its requests may wait for a lower price, unless they say otherwise.
    within_s: Within = 0
    #: Whether to keep a journal, which holds prompts.
    journal: bool = False
    #: Paths of fields to leave out of the cache key.
    ignore_fields: tuple[str, ...] = ()
    #: Regular expressions for text to leave out of the cache key.
    ignore_text: tuple[str, ...] = ()

    @property
    def has_quota(self) -> bool:
        return bool(
            self.budget_usd is not None or self.requests_per_minute or self.tokens_per_minute
        )


OTHERS = "*"  # stands for the namespaces that the settings do not name
_PLAIN = Namespace()


class Settings(Struct, frozen=True):
    """All settings, as `load_settings` gives them."""

    #: RabbitMQ's URL.
    amqp_url: str = "amqp://guest:guest@127.0.0.1/"
    #: The URL of Redis or Valkey.
    redis_url: str = "redis://127.0.0.1:6379/0"
    #: A separate Redis for sessions.
    sessions_redis_url: str | None = None
    #: A SQLite file to use in place of both servers.
    cache_file: str | None = None
    #: A bucket or a folder that also keeps every answer.
    bucket_url: str | None = None
    #: How long the bucket may be silent before it counts as down.
    bucket_timeout_s: Seconds = 5
    #: The start of every queue name and Redis key.
    prefix: str = "resay"
    #: How long an answer is kept. With a cache file, the default is the maximum of ten years.
    ttl_s: Annotated[float, Meta(gt=0, le=MAX_TTL_S)] = 7 * 86400
    #: What a miss does while Redis or the bucket is down.
    on_cache_down: Literal["call", "wait"] = "call"
    #: How long Redis may be silent before it counts as down.
    redis_timeout_s: Seconds = 2
    #: How long twins wait for a worker that has died.
    lease_s: Annotated[float, Meta(ge=0.5, le=600)] = 10
    #: How long SIGTERM or Ctrl-C waits for work in progress.
    drain_s: Seconds = 900
    #: The largest request, also after decompression.
    max_request_bytes: Bytes = 64 * MIB
    #: The largest reply from a provider.
    max_result_bytes: Bytes = 192 * MIB
    #: The memory for one process's requests and answers.
    max_held_bytes: Annotated[int, Meta(ge=MIB)] = 256 * MIB
    #: The level of the JSON logs on standard error. Hits are logged at `debug`.
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    #: Where a worker serves metrics and health checks.
    metrics_host: str = "127.0.0.1"
    #: Their port. By default, it is the first free one from 9464.
    metrics_port: Port | None = None
    #: Where the gateway listens.
    gateway_host: str = "127.0.0.1"
    #: Its port.
    gateway_port: Port = 8080
    #: How long the gateway waits for a result, or for more of a stream.
    gateway_timeout_s: Seconds = 600
    #: How far an upload may fall behind 100 kB a second, and how long a caller waits for memory.
    gateway_body_timeout_s: Seconds = 30
    #: Whether the gateway may listen beyond loopback without keys.
    gateway_allow_anyone: bool = False
    #: Whether to cancel a waiting request when its caller hangs up.
    cancel_on_hang_up: bool = True
    #: Whether to refuse a model that no provider lists, unless the request names a provider.
    strict_routing: bool = False
    gateway_keys: dict[str, GatewayKey] = field(default_factory=dict)
    providers: dict[str, Provider] = field(default_factory=dict)
    namespaces: dict[str, Namespace] = field(default_factory=dict)

    def __repr__(self) -> str:
        return "Settings(...)"  # the URLs hold passwords

    def namespace(self, name: str) -> Namespace:
        return self.namespaces.get(name) or self.namespaces.get(OTHERS, _PLAIN)

    def team_of(self, namespace: str) -> str:
        """A team is a namespace that the settings name, or all the others together."""
        return namespace if namespace in self.namespaces else OTHERS

    @property
    def teams(self) -> dict[str, Namespace]:
        return {OTHERS: _PLAIN} | self.namespaces

    def name_in_key(self, provider: str, default: str) -> str:
        """An address has the same keys, whether the settings give it to `default` or a program."""
        return default if isinstance(self.providers[provider], Unlisted) else provider

    def provider_for(self, model: str, default: str) -> str:
        """It is empty for a model that has no provider."""
        is_routed = False
        for name, provider in self.providers.items():
            if provider.models:
                if matches(model, provider.models):
                    return name
                is_routed = True
        if self.strict_routing or (is_routed and self._is_meant_elsewhere(model, default)):
            return ""
        return default

    def provider_at(self, cloud: Cloud, model: str) -> str:
        """The same for a request on a cloud's own path, which must not leave that cloud."""
        there = {name: each for name, each in self.providers.items() if each.cloud == cloud}
        listing = [name for name, each in there.items() if matches(model, each.models)]
        return next(iter(listing or (() if self.strict_routing else there)), "")

    def _is_meant_elsewhere(self, model: str, default: str) -> bool:
        """Where models are routed, a typing error must not send a private prompt to a maker."""
        if not model or _OWN_MODELS[default].match(model):
            return False
        host = urlsplit(self.providers[default].base_url).hostname or ""
        return host.endswith(urlsplit(BUILT_IN[default]["base_url"]).netloc)


def maker_of(model: str) -> str:
    """Bedrock, or the built-in provider whose model it is. Any other is taken for OpenAI's."""
    if _AT_BEDROCK.match(model):
        return "bedrock"
    return next((name for name, own in _OWN_MODELS.items() if own.match(model)), "openai")


def matches(model: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(model, pattern) for pattern in patterns)


class Endpoint(NamedTuple):
    """One key, region or replica of a provider."""

    name: str  # its number from 1, unless the settings give one
    account: str  # the name of the first endpoint with its `account`, or else its own
    settings: Provider


def endpoints_of(provider: Provider) -> list[Endpoint]:
    """The first is the provider's own address and key."""
    endpoints = [Endpoint(FIRST_ENDPOINT, FIRST_ENDPOINT, provider)]
    accounts = {provider.account: FIRST_ENDPOINT}
    for number, own in enumerate(provider.endpoints, 2):
        name = own.name or str(number)
        account = accounts.setdefault(own.account, name) if own.account else name
        endpoints.append(Endpoint(name, account, _filled_in(own, provider)))
    return endpoints


def _filled_in(own: EndpointSettings, provider: Provider) -> Provider:
    given = {name: value for name, value in asdict(own).items() if value and name != "name"}
    if own.api_key_env or own.api_key_file or own.auth:
        given |= {name: getattr(own, name) for name in ("api_key_env", "api_key_file", "auth")}
    for table in ("headers", "headers_env", "query"):
        given[table] = getattr(provider, table) | getattr(own, table)
    return replace(provider, **given)
