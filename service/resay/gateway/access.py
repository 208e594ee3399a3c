"""Who may use the gateway, and in which namespaces. No I/O."""

import hashlib
import hmac
import ipaddress
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from resay.core.errors import Code, ConfigError
from resay.core.settings import Settings
from resay.protocol.http import KEY_HEADERS

ANY = "*"
ONE_KEY = "RESAY_GATEWAY_KEY"  # a key for all namespaces, for those who need no more


class HttpError(Exception):
    """A request that the gateway turns away. `status` overrides the code's own."""

    def __init__(self, code: Code, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class Grant(NamedTuple):
    """The namespaces that a caller may use."""

    namespaces: tuple[str, ...]

    def namespace(self, asked: str | None) -> str:
        """The namespace to use: the one asked for, or else the key's first."""
        if asked is None:
            return "default" if self.namespaces[0] == ANY else self.namespaces[0]
        if ANY in self.namespaces or asked in self.namespaces:
            return asked
        raise HttpError(Code.FORBIDDEN, f"This key may not use the namespace {asked[:128]!r}")


EVERYTHING = Grant((ANY,))


class Access:
    """Checks a caller's key and host."""

    def __init__(self, settings: Settings, environ: Mapping[str, str]) -> None:
        self._keys: dict[bytes, Grant] = {}
        if key := environ.get(ONE_KEY, "").strip():
            self._keys[_hash_of(key)] = EVERYTHING
        for name, entry in settings.gateway_keys.items():
            if not (key := environ.get(entry.key_env, "").strip()):
                raise ConfigError(f"The variable that gateway_keys.{name}.key_env names is not set")
            if _hash_of(key) in self._keys:
                raise ConfigError(
                    f"gateway_keys.{name} has the same key as another; give it its own"
                )
            self._keys[_hash_of(key)] = Grant(entry.namespaces)
        self._only_loopback = not settings.gateway_allow_anyone
        if not self._keys and self._only_loopback and not _is_loopback(settings.gateway_host):
            raise ConfigError(
                f"The gateway has no keys, so anyone who reaches {settings.gateway_host!r} could "
                f"spend your money. Set {ONE_KEY}, or if you mean it, "
                "RESAY_GATEWAY_ALLOW_ANYONE=true"
            )

    def grant(self, headers: Mapping[str, str], *, posts_json: bool) -> Grant:
        """Raises HttpError."""
        if not self._keys:
            self._keep_browsers_out(headers, posts_json)
            return EVERYTHING
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [headers.get(name, "") for name in KEY_HEADERS if name != "authorization"]
        offered.append(bearer if scheme.lower() == "bearer" else "")
        if scheme.startswith("AWS4-"):  # as the id of an access key
            offered.append(bearer.partition("Credential=")[2].partition(",")[0].rsplit("/", 4)[0])
        found = None
        # Hashes have one length and every key is compared, so the time taken reveals nothing.
        for hashed in [_hash_of(each.strip()) for each in offered if each]:
            for known, grant in self._keys.items():
                if hmac.compare_digest(hashed, known):
                    found = grant
        if found is None:
            message = "Give a gateway key as `Authorization: Bearer <key>` or as `x-api-key`"
            raise HttpError(Code.INVALID_API_KEY, message)
        return found

    def check_reader(self, headers: Mapping[str, str]) -> None:
        """For a GET that shows stored data. Raises HttpError.

        A page whose own name resolves to the gateway sends no `Origin` with one.
        """
        host = _host_in(headers.get("host", ""))
        if not (self._keys or host.lower() == "localhost" or _address_of(host)):
            why = f"A gateway without keys serves this only at its IP address. Or set {ONE_KEY}"
            raise HttpError(Code.FORBIDDEN, why)

    def _keep_browsers_out(self, headers: Mapping[str, str], posts_json: bool) -> None:
        """Any web page can post to loopback, or have its own name resolve to it."""
        if "origin" in headers:
            raise HttpError(
                Code.FORBIDDEN, "A gateway without keys takes no requests from web pages"
            )
        if self._only_loopback and not _names_loopback(headers.get("host", "")):
            raise HttpError(Code.FORBIDDEN, "A gateway without keys answers only as localhost")
        content_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if posts_json and content_type != "application/json":
            raise HttpError(
                Code.INVALID_REQUEST, "Send the header `Content-Type: application/json`", 415
            )


def _hash_of(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


@lru_cache(maxsize=16)
def _names_loopback(host_header: str) -> bool:
    return _is_loopback(_host_in(host_header))


def _host_in(host_header: str) -> str:
    if host_header.startswith("["):
        return host_header[1:].partition("]")[0]
    return host_header.partition(":")[0]


def _is_loopback(host: str) -> bool:
    address = _address_of(host)
    return address.is_loopback if address else host.lower() == "localhost"


def _address_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
