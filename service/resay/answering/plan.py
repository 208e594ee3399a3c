"""All that can be decided about a request without I/O: its provider, key and use of the cache."""

from msgspec import Struct
from msgspec.structs import replace

from resay import apis, jsontext, keys
from resay.apis.base import Api, Dialect
from resay.errors import Refused
from resay.jsontext import Json, as_text
from resay.messages import Request, check_size, decode_request, invalid
from resay.settings import Settings
from resay.tool_ids import IdRewriter


class Plan(Struct):
    raw: bytes  # the message as it was published
    request: Request  # its body is that of `api`, without the history
    api: Api
    dialect: Dialect | None
    provider: str
    headers: dict[str, str]
    key: str
    bypass: str | None  # why the cache is not used, if it is not
    refusal: Refused | None
    ttl_s: float
    max_age_s: float | None

    @property
    def model(self) -> str:
        return as_text(self.request.body.get("model"))

    @property
    def streams(self) -> bool:
        return self.api.streams(self.request.body)

    def time_left_s(self, now: float) -> float:
        deadline = self.request.deadline
        return float("inf") if deadline is None else deadline.timestamp() - now

    def without_text(self) -> "Plan":
        """Enough to store an answer by, for one that is held long after its request."""
        return replace(self, raw=b"", request=replace(self.request, body={"model": self.model}))

    def upstream_body(self) -> Json:
        """The caller's body as written, with the provider's ids and results in call order."""
        body: Json = jsontext.decode(jsontext.without_bom(self.raw))["body"]
        if self.dialect:
            body = self.dialect.request(body)
        self.api.restore_ids(body, IdRewriter(numbered=False))
        return body


def make_plan(raw: bytes, settings: Settings, provider: str | None = None) -> Plan:
    """Raises Refused for a message that is no request. `provider` overrides the routing."""
    return plan_with_parts(raw, settings, provider)[0]


def plan_with_parts(
    raw: bytes, settings: Settings, provider: str | None = None
) -> tuple[Plan, bytes]:
    """A plan, and the JSON whose hash is its key."""
    check_size(len(raw), settings.max_request_bytes)
    request = decode_request(raw)
    api, dialect = apis.find(request.api)
    if dialect:
        request.body = dialect.request(request.body)
    body, policy = request.body, request.cache
    provider = provider or _provider_name(request, api, settings)
    target = settings.providers[provider]
    headers = api.keyed_headers(request.headers, target)

    refusal = api.refusal(body, cached=policy.mode != "off")
    bypass, max_age_s = _bypass(request, api)
    ids = IdRewriter(numbered=api.numbers_ids)
    api.restore_ids(body, ids)
    if len(ids.held) > 1 and len(set(ids.held)) < len(ids.held):
        bypass = bypass or "ambiguous_ids"

    scope = (request.namespace, provider, target.base_url, target.account, api.name)
    parts = keys.KeyParts(*scope, headers, policy.sample, api.canonical(body))
    encoded = keys.encode_parts(parts, ids.sent if api.numbers_ids else ())
    body.pop(api.history_member, None)  # keying has rewritten it

    ttl_s = min(policy.ttl_s or settings.ttl_s, api.longest_life_s(body))
    key = keys.key_of(encoded)
    plan = Plan(
        raw, request, api, dialect, provider, headers, key, bypass, refusal, ttl_s, max_age_s
    )
    return plan, encoded


def _provider_name(request: Request, api: Api, settings: Settings) -> str:
    if request.provider is None:
        return settings.provider_for(as_text(request.body.get("model")), api.default_provider)
    if request.provider not in settings.providers:
        known = ", ".join(settings.providers)
        raise invalid(f"the provider {request.provider!r} is unknown; use one of {known}")
    return request.provider


def _bypass(request: Request, api: Api) -> tuple[str | None, float | None]:
    """Why the request is not cached, if it is not, and the greatest age that it accepts."""
    policy = request.cache
    if policy.mode == "off":
        return "mode_off", None
    bypass = api.bypass(request.body)
    if bypass is None:
        return None, policy.max_age_s
    if not (bypass.unless_ttl and policy.ttl_s):
        return bypass.reason, None
    return None, policy.ttl_s if policy.max_age_s is None else min(policy.ttl_s, policy.max_age_s)
