"""The present secrets of each of a provider's endpoints."""

from collections.abc import Mapping, Sequence

from resay.core.errors import ConfigError
from resay.core.settings import Endpoint, Secrets, missing_key
from resay.core.telemetry.logs import Logger, Throttled

log = Logger(__name__)


class Keyring:
    """The present secrets of each of a provider's endpoints.

    Making it raises ConfigError. An endpoint that lacks a key that it needs is left out.

    With `callers_keys` the first is not, since each request may bring a key for it.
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
