"""The user's own way out of this machine: their proxy, and the authorities that they trust."""

import functools
import ipaddress
import os
import re
import ssl
import urllib.request
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import certifi

from resay.core import jsontext

# `resay run` sets it to JSON for its hooks. That also says which variables it has `changed`.
RUN_VARIABLE = "RESAY_RUN"
# Each HTTP library reads another of these. Only Node's adds to the usual roots.
TRUST_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE"),
    "NODE_EXTRA_CA_CERTS",
)
_LOOPBACK = ("localhost", "127.0.0.0/8", "::1")
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


def outside(environ: Mapping[str, str]) -> dict[str, str]:
    """An environment as it was before `resay run` changed it.

    A resay inside a run must bypass the outer one, or that would wait for the inner one's lease.
    """
    changed = jsontext.decode(environ.get(RUN_VARIABLE) or "{}").get("changed", {})
    before = {name: was for name, (was, now) in changed.items() if environ.get(name) == now}
    restored = {**environ, **before, RUN_VARIABLE: None}
    return {name: value for name, value in restored.items() if value is not None}


class Network:
    """The proxies and the roots of trust that an environment names."""

    def __init__(self, environ: Mapping[str, str] = os.environ) -> None:
        self._environ = outside(environ)
        self.proxies = {  # by scheme. A name in lower case comes later, and so wins
            name.lower().removesuffix("_proxy"): value
            for name, value in sorted(self._environ.items())
            if value and name.lower().endswith("_proxy")
        } or ({} if RUN_VARIABLE in os.environ else urllib.request.getproxies())

    def proxy_for(self, url: str) -> str | None:
        parts = urlsplit(url)
        host = parts.hostname or ""
        exempt = self.proxies.get("no", "").replace(",", " ").split()
        if any(_covers(each, host, parts.netloc) for each in (*_LOOPBACK, *exempt)):
            return None
        proxy = self.proxies.get(parts.scheme) or self.proxies.get("all", "")
        if not proxy or proxy.startswith("socks"):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"

    @functools.cached_property
    def roots(self) -> list[bytes]:
        """The root certificates that any of a program's libraries would trust."""
        file, folder = map(self._environ.get, ("SSL_CERT_FILE", "SSL_CERT_DIR"))
        system = ssl.get_default_verify_paths().openssl_cafile
        usual = [] if file else [system, certifi.where()]
        named = filter(None, map(self._environ.get, TRUST_VARIABLES))
        return _certificates_in([*usual, *named, *(Path(folder).glob("*") if folder else ())])

    def roots_under(self, variable: str) -> list[bytes]:
        """What a library that reads this one of `TRUST_VARIABLES` would trust."""
        if file := self._environ.get(variable):
            return _certificates_in([file])
        return [] if variable == "NODE_EXTRA_CA_CERTS" else self.roots

    @functools.cached_property
    def trust(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        with suppress(ValueError, ssl.SSLError):  # then it trusts nobody, as the program would
            context.load_verify_locations(cadata=b"\n".join(self.roots).decode())
        return context


def _covers(exempt: str, host: str, netloc: str) -> bool:
    """Whether one entry of NO_PROXY, which is a name or a range of addresses, covers a host."""
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(exempt, strict=False)
    name = exempt.lstrip("*.").lower()
    return exempt == "*" or any(f".{each}".endswith(f".{name}") for each in (host, netloc))


def _certificates_in(files: Iterable[str | Path]) -> list[bytes]:
    found: dict[bytes, bytes] = {}
    for file in files:
        with suppress(OSError):
            for each in _CERTIFICATE.findall(Path(file).read_bytes()):
                found.setdefault(b"".join(each.split()), each)
    return list(found.values())
