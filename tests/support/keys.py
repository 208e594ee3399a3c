import json
import os

from resay.core.settings import Provider, load_settings
from resay.engine.plan import make_plan

DEFAULTS = load_settings({"RESAY_CONFIG": os.devnull})
DEFAULTS.providers["bedrock"] = Provider("https://bedrock.invalid", cloud="bedrock")  # for Converse


def plan_of(body, api="openai.chat", settings=DEFAULTS, **members):
    return make_plan(
        json.dumps({"id": "1", "api": api, "body": body, **members}).encode(), settings
    )


def key_of(body, api="openai.chat", **members):
    return plan_of(body, api, **members).key
