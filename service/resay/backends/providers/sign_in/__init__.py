"""Signs calls with a cloud's own chain of credentials. Each cloud has a module with a `signer`."""

import asyncio
import importlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

from resay.core.clock import SYSTEM_CLOCK
from resay.core.settings.schema import Auth

_REST_S = 2  # before a chain that has just been asked in vain is asked again
_EXTRAS = {"aws": "aws", "google": "google", "entra": "azure"}


class Outbound(NamedTuple):
    """An HTTP request, as it is about to be sent."""

    method: str
    url: str
    headers: dict[str, str]
    body: bytes


# Gives the headers that sign a request. It refreshes what is about to expire, and so may block.
Signer = Callable[[Outbound], dict[str, str]]


class NotSignedIn(Exception):
    """There are no credentials. Its message names the fix, and holds nothing of a library's."""


class SignIn(Protocol):
    """An identity that calls are made under."""

    fix: str  # what to do if its credentials are refused

    async def sign(self, request: Outbound) -> Outbound:
        """Raises NotSignedIn."""

    def renew(self) -> None:
        """Its credentials have been refused, so the next ones are to be fetched anew."""


class CloudSignIn:
    """Signs calls with a cloud's credentials, on one thread, so that one refresh serves all."""

    def __init__(self, auth: Auth) -> None:
        self._auth = auth
        self._thread = ThreadPoolExecutor(1, f"resay-{auth}")
        self._signer: Signer | None = None
        self._made_at = self._failed_at = -float("inf")
        self.fix = self._why = ""

    async def sign(self, request: Outbound) -> Outbound:
        signed = await asyncio.get_running_loop().run_in_executor(self._thread, self._sign, request)
        return request._replace(headers=request.headers | signed)

    def renew(self) -> None:
        if SYSTEM_CLOCK.monotonic() - self._made_at > _REST_S:
            self._signer = None

    def _sign(self, request: Outbound) -> dict[str, str]:
        if SYSTEM_CLOCK.monotonic() - self._failed_at < _REST_S:
            raise NotSignedIn(self._why)
        try:
            cloud = importlib.import_module(f"{__name__}.{self._auth}")
        except ImportError:
            raise NotSignedIn(
                f"pip install 'resay[{_EXTRAS[self._auth]}]' for the workers"
            ) from None
        self.fix = cloud.FIX
        try:
            if (signer := self._signer) is None:
                self._signer = signer = cloud.signer()
                self._made_at = SYSTEM_CLOCK.monotonic()
            return signer(request)
        except Exception as error:  # each library has many of its own
            self._why = f"{cloud.FIX} ({type(error).__name__})"
            self._signer, self._failed_at = None, SYSTEM_CLOCK.monotonic()
            raise NotSignedIn(self._why) from None
