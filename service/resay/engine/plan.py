"""All that can be decided about a request without I/O: its provider, key and use of the cache."""

import difflib
import math
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from resay.core import jsontext
from resay.core.errors import Code, Refused, invalid
from resay.core.jsontext import Json, as_text
from resay.core.settings import Namespace, Settings, matches
from resay.protocol import aliases, apis, end_users, keys
from resay.protocol.apis.base import REMOTE_CONTENT, Api, Dialect
from resay.protocol.apis.outside import has_remote_content
from resay.protocol.checksums import checksums_of
from resay.protocol.ignore_rules import without_ignored_headers
from resay.protocol.keys import Handover, Keyed, Scope, key_body
from resay.protocol.messages import (
    ANSWER_HEADERS,
    CacheInfo,
    CachePolicy,
    Fallbacks,
    Outcome,
    Request,
    RunRef,
    check_size,
    decode_request,
)
from resay.protocol.tool_ids import IdRewriter


class Plan(Struct, frozen=True):
    """A request, with all that can be decided about it without I/O.

    It holds nothing that keying has rewritten. The history is only in `raw`.
    """

    raw: bytes  # the message as it was published
    id: str
    namespace: str
    team: str
    metadata: Any
    keep_result_s: float | None
    asked_api: str  # the name of `api`, or of its dialect or another form
    run: RunRef | None
    policy: CachePolicy
    deadline: float  # infinite if it has none
    within_s: float  # how long its answer may take if that is cheaper. It is 0 if it is urgent
    publish_tool_calls: bool
    takes_fallbacks: Fallbacks
    parameters: Json  # the fields of the body for `api`, other than its history
    scope: Scope
    aliases: dict[str, str]  # the ids of ours that its text quotes, by their aliases
    api: Api
    dialect: Dialect | None
    provider: str
    asked_provider: str | None
    headers: dict[str, str]
    key: str
    end_user: str  # the fingerprint of the end user that it names, if its API binds answers to one
    bypass: str | None  # why the cache is not used, if it is not
    refusal: Refused | None
    ttl_s: float
    max_age_s: float | None
    sample: int | None  # the number that it has been given, if it is numbered within its run
    needs_sample: bool  # whether it has yet to be given one. Its key is then that of sample 0
    ignored: list[str]  # the ignore rules that apply to it
    input_keys: tuple[str, ...]  # one for each input, if each is cached by itself
    max_result_bytes: int
    checksums: dict[str, int] | None = None  # of its parts, if it may store an answer
    wanted: tuple[int, ...] | None = None  # the inputs that the provider is asked for, if not all

    @property
    def model(self) -> str:
        return as_text(self.parameters.get("model"))

    @property
    def users(self) -> tuple[str, ...]:
        """The end users that it names, for a purge. Unlike `end_user`, they bind no answer."""
        return end_users.named_in(self.parameters, self.headers)

    @property
    def limited_as(self) -> str:
        """The name under which its provider's limits are learned."""
        return f"{self.model} ({self.api.operation})" if self.api.free else self.model

    @property
    def callers_api(self) -> Api:
        """The API in the form that the caller used. `api` is the form that the provider takes."""
        return apis.find(self.asked_api)[0]

    @property
    def streams(self) -> bool:
        return self.api.streams(self.parameters)

    @property
    def sent_headers(self) -> dict[str, str]:
        return {name: value for name, value in self.headers.items() if name in ANSWER_HEADERS}

    @property
    def refreshes(self) -> bool:
        return self.policy.mode == "refresh" and not self.bypass

    @property
    def keyed_sample(self) -> int:
        return _keyed_sample(self.policy, self.sample)

    def cache_info(self, outcome: Outcome, age_s: float | None, reason: str | None) -> CacheInfo:
        sample = self.policy.sample if isinstance(self.policy.sample, int) else self.sample
        return CacheInfo(outcome, self.key, age_s, reason, sample, self.ignored)

    def without_text(self) -> "Plan":
        """A copy without the prompt, to keep beside an answer that waits to be stored."""
        return replace(self, raw=b"", parameters={"model": self.model}, checksums=None)

    def handover(self) -> Handover | None:
        """The key, for a worker to reuse. None if the worker needs other results of keying too."""
        if not self.checksums or self.aliases or self.ignored or self.input_keys:
            return None
        return Handover(self.scope.fingerprint(), self.key, self.checksums)

    def upstream_body(self) -> Json:
        """The caller's body as written, with the provider's ids and results in call order."""
        body: Json = jsontext.decode(jsontext.without_bom(self.raw))["body"]
        if self.dialect:
            body = self.dialect.request(body)
        if self.wanted and self.api.splitter:
            body = self.api.splitter.only(body, self.wanted)
        ids = IdRewriter(self.scope.id_form, numbered=False)
        self.api.restore_ids(body, ids)
        return aliases.hide(body, ids.restored)[0] if self.aliases else body


def make_plan(
    raw: bytes, settings: Settings, provider: str | None = None, sample: int | None = None
) -> Plan:
    """Raises Refused for a message that is no request. `provider` overrides the routing."""
    return make_keyed_plan(raw, settings, provider, sample)[0]


def senders_plan(raw: bytes, settings: Settings) -> Plan | None:
    """What a sender can tell of its request. None for a message that is no request.

    The workers may know providers that these settings do not, so any one stands in.
    """
    try:
        return make_plan(raw, settings, "openai")
    except Refused:
        return None


def with_checksums(plan: Plan, keyed: bytes) -> Plan:
    """The plan of a miss, from what `make_keyed_plan` gives. The keyed JSON can then be let go."""
    if plan.bypass or plan.refusal or plan.checksums:
        return plan
    return replace(plan, checksums=checksums_of(keyed, plan.api.history_field))


def make_keyed_plan(
    raw: bytes,
    settings: Settings,
    provider: str | None = None,
    sample: int | None = None,
    handed: Handover | None = None,
) -> tuple[Plan, bytes]:
    """A plan, and the JSON whose hash is its key, unless the key that is `handed` over holds."""
    check_size(len(raw), settings.max_request_bytes)
    request = decode_request(raw)
    api, dialect = apis.find(request.api)
    body = dialect.request(request.body) if dialect else request.body
    policy = request.cache
    provider = provider or _provider_name(request.provider, body, api, settings)
    api = apis.as_served(api.name, settings.providers[provider].cloud)
    rules = settings.namespace(request.namespace)
    headers = api.keyed_headers(request.headers, settings.providers[provider])
    if rules.ignore_fields:
        headers = without_ignored_headers(headers, rules.ignore_fields)
    refusal = _forbidden_model(body, rules) or api.refusal(body, cached=policy.mode != "off")
    bypass, max_age_s = _bypass(policy, body, api, raw)

    parameters = {name: value for name, value in body.items() if name != api.history_field}
    in_run = request.run is not None and not isinstance(policy.sample, int)
    numbered = in_run and not (bypass or refusal) and api.samples(parameters)
    sample = sample if numbered else None
    scope = _scope(request, provider, api, headers, sample, settings)
    handed = handed if handed and handed.scope == scope.fingerprint() else None
    keyed = Keyed(handed.key) if handed else key_body(body, api, scope)
    if keyed.may_quote_ours and not api.continues_held_history(parameters):
        body = decode_request(raw).body  # keying has rewritten the first copy
        keyed = key_body(dialect.request(body) if dialect else body, api, scope, hide=True)

    return Plan(
        raw=raw,
        id=request.id,
        namespace=request.namespace,
        team=settings.team_of(request.namespace),
        metadata=request.metadata,
        keep_result_s=request.keep_result_s and min(request.keep_result_s, rules.max_ttl_s),
        asked_api=request.api,
        run=request.run,
        policy=policy,
        deadline=request.deadline.timestamp() if request.deadline else math.inf,
        within_s=rules.within_s if request.within_s is None else request.within_s,
        publish_tool_calls=request.publish_tool_calls,
        takes_fallbacks=request.fallbacks is None or request.fallbacks,
        parameters=parameters,
        scope=scope,
        aliases=keyed.aliases,
        api=api,
        dialect=dialect,
        provider=provider,
        asked_provider=request.provider,
        headers=headers,
        key=keyed.key,
        end_user=end_user_in(parameters, api),
        bypass=bypass or ("ambiguous_ids" if keyed.ambiguous else None),
        refusal=refusal,
        ttl_s=min(policy.ttl_s or settings.ttl_s, rules.max_ttl_s, api.longest_life_s(parameters)),
        max_age_s=max_age_s,
        sample=sample,
        needs_sample=numbered and sample is None and not keyed.ambiguous,
        ignored=keyed.ignored,
        input_keys=() if bypass else keyed.input_keys,
        max_result_bytes=settings.max_result_bytes,
        checksums=handed.checksums if handed else None,
    ), keyed.encoded


def _scope(
    request: Request,
    provider: str,
    api: Api,
    headers: dict[str, str],
    sample: int | None,
    settings: Settings,
) -> Scope:
    target, rules = settings.providers[provider], settings.namespace(request.namespace)
    parts = keys.KeyParts(
        request.namespace,
        settings.name_in_key(provider, api.default_provider),
        target.base_url,
        target.account,
        api.name,
        headers,
        sample=_keyed_sample(request.cache, sample),
        body={},
        provider_query=target.query or None,
        provider_headers=target.headers or None,
        ignore_fields=tuple(sorted(set(rules.ignore_fields))) if rules.ignore_fields else (),
        ignore_text=rules.ignore_text,
    )
    return Scope(parts, api.id_form(target))


def _keyed_sample(policy: CachePolicy, given: int | None) -> int:
    return policy.sample if isinstance(policy.sample, int) else given or 0


def end_user_in(fields: Json, api: Api) -> str:
    named = fields.get(api.end_user_field) if api.end_user_field else None
    return "" if named is None else end_users.fingerprint(named)


def _provider_name(asked: str | None, body: Json, api: Api, settings: Settings) -> str:
    if asked is None:
        model = as_text(body.get("model"))
        if api.cloud:
            if routed := settings.provider_at(api.cloud, model):
                return routed
            why = f'No provider with cloud = "{api.cloud}" takes the model {model[:100]!r}'
            raise Refused(Code.UNKNOWN_MODEL, f"{why}. Add one to the settings")
        if routed := settings.provider_for(model, api.default_provider):
            return routed
        raise _unknown_model(model[:100], api.default_provider, settings)
    if asked not in settings.providers:
        known = ", ".join(settings.providers)
        raise invalid(f"the provider {asked!r} is unknown; use one of {known}")
    return asked


def _forbidden_model(body: Json, rules: Namespace) -> Refused | None:
    if rules.models == ("*",) or matches(model := as_text(body.get("model")), rules.models):
        return None
    allowed = ", ".join(rules.models) or "none"
    why = f"This namespace may not use the model {model[:100]!r}. Its `models` are: {allowed}"
    return Refused(Code.FORBIDDEN, why)


def _unknown_model(model: str, default: str, settings: Settings) -> Refused:
    listed = [pattern for provider in settings.providers.values() for pattern in provider.models]
    rule = "strict_routing is on" if settings.strict_routing else f"it is not one of {default}'s"
    why = f"No provider lists the model {model!r}, and {rule}. Add it to a provider's `models`"
    if listed:
        why += f". The nearest there is {max(listed, key=partial(_likeness, model))!r}"
    return Refused(Code.UNKNOWN_MODEL, why)


def _likeness(model: str, pattern: str) -> float:
    """How much of a pattern's own text is in a model's name."""
    text = pattern.lower().replace("*", "")
    blocks = difflib.SequenceMatcher(None, text, model.lower()).get_matching_blocks()
    return sum(each.size**2 for each in blocks) / (len(text) + 1)


def _bypass(
    policy: CachePolicy, body: Json, api: Api, raw: bytes
) -> tuple[str | None, float | None]:
    """Why the request is not cached, if it is not, and the greatest age that it accepts."""
    if policy.mode == "off":
        return "mode_off", None
    bypass = api.bypass(body)
    if bypass is None and has_remote_content(body, api.history_field, raw):
        bypass = REMOTE_CONTENT
    if bypass is None:
        return None, policy.max_age_s
    if not (bypass.unless_ttl and policy.ttl_s):
        return bypass.reason, None
    return None, policy.ttl_s if policy.max_age_s is None else min(policy.ttl_s, policy.max_age_s)
