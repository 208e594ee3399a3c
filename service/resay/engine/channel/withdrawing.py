"""Takes back the requests of a job that stops, so that none of them begins any more."""

import secrets
from contextlib import suppress

from msgspec.structs import replace

from resay.backends.broker.headers import job_header
from resay.core import jsontext
from resay.core.errors import BrokerDown, ClientClosed
from resay.engine.channel.amqp import INTERACTIVE, RequestChannel
from resay.protocol.messages import JobTerms

_TIMEOUT_S = 5


class Withdrawable:
    """The arguments after the first are those of JobTerms."""

    def __init__(
        self,
        channel: RequestChannel,
        id: str | None = None,
        max_cost: float | None = None,
        spent: float = 0,
    ) -> None:
        self._channel = channel
        self._terms = JobTerms(secrets.token_hex(12), id, max_cost, spent)
        self._used: set[tuple[str, str]] = set()  # runs, each with a namespace

    def headers(self, namespace: str) -> dict[str, str]:
        """For a request that is about to be sent."""
        self._used.add((self._terms.run, namespace))
        return job_header(self._terms)

    async def withdraw(self) -> bool:
        """False if the broker could not be told. Requests that are sent later are served."""
        self._terms, channel = replace(self._terms, run=secrets.token_hex(12)), self._channel
        with suppress(BrokerDown, ClientClosed):
            for run, namespace in list(self._used):
                cancel = jsontext.encode({"type": "cancel", "run": run, "namespace": namespace})
                await channel.post(cancel, INTERACTIVE, _TIMEOUT_S, channel.queues.control)
                self._used.discard((run, namespace))
            return True
        return False
