"""Lists and describes models from the settings alone, since a gateway need have no provider key."""

import re
from urllib.parse import unquote

from resay.core.errors import Code, Refused
from resay.core.jsontext import Json
from resay.core.settings import Settings
from resay.protocol.apis.base import Api

ROUTE = re.compile(r"/v1(?:beta|alpha)?/models(?:/(.+))?")


def named_in(settings: Settings) -> dict[str, str]:
    """The models that are named outright, with their providers."""
    named = {
        model: name
        for name, provider in reversed(settings.providers.items())
        for model in provider.models
        if not any(mark in model for mark in "*?[")
    }
    return dict(sorted(named.items()))


def describe(settings: Settings, api: Api, model: str | None) -> Json:
    """All models, or one. Any model that would be sent to a provider is taken to exist."""
    if model is None:
        return api.model_list(named_in(settings))
    model = unquote(model)
    if owner := settings.provider_for(model, api.default_provider):
        return api.model_info(model, owner)
    raise Refused(Code.UNKNOWN_MODEL, f"No provider lists the model {model[:100]!r}")
