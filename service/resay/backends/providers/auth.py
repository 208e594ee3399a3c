"""Whose key or identity a call is made with: an endpoint's, or a program's under `resay run`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from resay.backends.providers.sign_in import CloudSignIn, SignIn
from resay.core.errors import ConfigError
from resay.core.settings import Endpoint, Secrets, missing_key
from resay.core.telemetry.logs import Logger, Throttled

log = Logger(__name__)


class Caller(NamedTuple):
    """What a program under `resay run` sent beside a request's body. It never goes to a broker."""

    provider: str  # whose address it asked. No other gets any of this
    keys: frozenset[str]  # the API keys that it sent, other than a stand-in
    account: dict[str, str]  # the headers that hold those, or that name their account
    secret_headers: dict[str, str]
    headers: dict[str, str]  # the rest
    query: str
    key_in_query: str  # `key=...`, as Google's API takes it
    sign_in: SignIn | None = None  # if it has signed the request itself

    def lends_key(self, keyring: "Keyring") -> bool:
        """Whether it sent a key that is none of the provider's, and so cannot use their pool."""
        held = (each.api_key for each in keyring.secrets.values())
        return bool(self.keys) and self.keys.isdisjoint(held)

    def sent_to(self, keyring: "Keyring", endpoint: str) -> tuple[Secrets, str]:
        """The secrets and the query for an endpoint. Its account goes only with its own key."""
        own = keyring.secrets[endpoint]
        if own.api_key in self.keys or self.lends_key(keyring):
            query = "&".join(filter(None, (self.query, self.key_in_query)))
            return Secrets("", own.headers | self.secret_headers | self.account), query
        return Secrets(own.api_key, own.headers | self.secret_headers), self.query


class Keyring:
    """The present secrets of each of a provider's endpoints.

    Making it raises ConfigError. An endpoint that lacks a key that it needs is left out.

    With `callers_keys` the first endpoint is always kept, since a request may bring its key.
    """

    def __init__(
        self,
        provider: str,
        endpoints: Sequence[Endpoint],
        environ: Mapping[str, str],
        *,
        callers_keys: bool = False,
    ) -> None:
        self._provider = provider
        self._environ = environ
        self._log = Throttled(log)
        self.missing = {
            each.name: why
            for each in endpoints[callers_keys:]
            if (why := missing_key(provider, each.settings, environ))
        }
        self.usable = [each for each in endpoints if each.name not in self.missing]
        self.secrets = {each.name: self._read(each) for each in self.usable}
        self.sign_ins: dict[str, SignIn] = {
            each.name: CloudSignIn(auth) for each in self.usable if (auth := each.settings.auth)
        }

    def reload(self) -> None:
        """Read the key files again. One that is being written leaves its last key in use."""
        for endpoint in self.usable:
            if endpoint.settings.api_key_file:
                self._reload(endpoint)

    def _reload(self, endpoint: Endpoint) -> None:
        try:
            secrets = self._read(endpoint)
        except ConfigError as error:
            self._log.warning("key file not read", endpoint=endpoint.name, cause=str(error))
            return
        if secrets != self.secrets[endpoint.name]:
            self.secrets[endpoint.name] = secrets
            log.info("key changed", provider=self._provider, endpoint=endpoint.name)

    def _read(self, endpoint: Endpoint) -> Secrets:
        return Secrets.of(self._provider, endpoint.settings, self._environ)
