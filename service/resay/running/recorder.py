"""Gathers what a run asks and gets, and writes it as a recording."""

import itertools
from pathlib import Path

from resay.core import jsontext
from resay.core.errors import Code
from resay.core.files import replacing, write_errors
from resay.core.jsontext import Json
from resay.core.settings import OTHERS, Settings
from resay.engine.events import Settled
from resay.engine.plan import Plan, make_plan
from resay.protocol import redaction
from resay.protocol.redaction import KnownSecrets
from resay.running import recording
from resay.running.recording import Exchange

_ABOUT_THE_KEY = (401, 403)


class Recorder:
    def __init__(self, settings: Settings, known: KnownSecrets) -> None:
        self._settings = settings
        self._known = known
        self._exchanges: dict[tuple[str, str], list[Exchange]] = {}

    def __bool__(self) -> bool:
        return bool(self._exchanges)

    def note(self, event: Settled) -> None:
        """One key may have several outcomes, as when a request bypasses the cache."""
        plan, entry, error = event.plan, event.entry, event.result.error
        if plan and entry:
            exchange = self._exchange(plan, redaction.unmask(entry.body, entry.masks, plan.raw))
            exchange.usage, exchange.habit = entry.usage, entry.habit
        elif plan and error and error.code == Code.PROVIDER_REJECTED:
            exchange = self._exchange(plan, jsontext.encode(event.result.body))
            exchange.status = max(error.http_status or 0, 400)
        else:
            return
        if exchange.status not in _ABOUT_THE_KEY:
            earlier = self._exchanges.setdefault((plan.key, plan.end_user), [])
            if not earlier or plan.bypass or earlier[-1].answer != exchange.answer:
                earlier.append(exchange)

    def write(self, path: Path) -> None:
        """Raises InputError."""
        rules = self._settings.namespace(OTHERS)
        made = recording.recording_of(
            itertools.chain(*self._exchanges.values()), rules.ignore_fields, rules.ignore_text
        )
        recording.require_replaceable(path)
        with write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(redaction.replace_tokens(recording.encode(made), self._known.tokens))

    def _exchange(self, plan: Plan, answer: bytes) -> Exchange:
        named = redaction.placeholders(jsontext.decode(plan.raw)["body"], self._known.tokens)
        answer = redaction.replace_each(answer, {secret: name for name, secret in named.items()})
        request, secrets = self._request(plan), self._known.tokens
        asked = jsontext.encode(redaction.without_secret_fields(request))
        asked = redaction.redact(asked, (*secrets, *redaction.in_fields(request)))
        return Exchange(
            api=plan.api.name,
            namespace=plan.namespace,
            headers=plan.headers,
            sample=plan.keyed_sample if plan.sample is None else 0,
            repeat=plan.sample,
            request=jsontext.decode(asked),
            answer=jsontext.decode(answer),
        )

    def _request(self, plan: Plan) -> Json:
        """With the provider's ids, which are the same in every run, if that keeps its key."""
        message, upstream = jsontext.decode(plan.raw), plan.upstream_body()
        again = jsontext.encode(message | {"body": upstream})
        same = make_plan(again, self._settings, plan.provider, plan.sample).key == plan.key
        return upstream if same else dict(message["body"])
