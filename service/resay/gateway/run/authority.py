"""A certificate authority for one run, with which resay reads the calls to providers' hosts.

Its key stays in memory, and its certificate is valid only for those hosts.
"""

import ipaddress
import secrets
import ssl
import tempfile
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_PEM = serialization.Encoding.PEM
_ALL_ADDRESSES = [x509.IPAddress(ipaddress.ip_network(each)) for each in ("0.0.0.0/0", "::/0")]
_SIGNS_CERTIFICATES = x509.KeyUsage(False, False, False, False, False, True, True, False, False)


class Authority:
    """Issues certificates for the given hosts. `certificate` is the PEM for a program to trust."""

    def __init__(self, names: Iterable[str]) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _named(f"resay run {secrets.token_hex(4)}")
        self._contexts: dict[str, ssl.SSLContext] = {}
        permitted = [_subtree(each.removeprefix("*.")) for each in sorted(names)]
        # A constraint on names alone would leave every address open.
        has_address = any(isinstance(each, x509.IPAddress) for each in permitted)
        self.certificate = self._sign(
            self._name,
            self._key,
            critical=(
                x509.BasicConstraints(ca=True, path_length=0),
                _SIGNS_CERTIFICATES,
                x509.NameConstraints(permitted, None if has_address else _ALL_ADDRESSES),
            ),
            others=(x509.SubjectKeyIdentifier.from_public_key(self._key.public_key()),),
        )

    def context_for(self, host: str) -> ssl.SSLContext:
        """The TLS context with which the proxy serves as this host."""
        if host not in self._contexts:
            self._contexts[host] = self._context(host)
        return self._contexts[host]

    def _context(self, host: str) -> ssl.SSLContext:
        key, password = ec.generate_private_key(ec.SECP256R1()), secrets.token_hex(16).encode()
        extensions = (
            x509.SubjectAlternativeName([_alternative_name(host)]),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        )
        certificate = self._sign(_named("resay run"), key, critical=(), others=extensions)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        encryption = serialization.BestAvailableEncryption(password)
        with tempfile.NamedTemporaryFile() as file:  # Python loads a key only from a file
            file.write(certificate)
            file.write(key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, encryption))
            file.flush()
            context.load_cert_chain(file.name, password=password)
        return context

    def _sign(
        self,
        subject: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        critical: Iterable[x509.ExtensionType],
        others: Iterable[x509.ExtensionType],
    ) -> bytes:
        now = datetime.now(UTC)
        builder = (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(self._name)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + timedelta(days=365))
        )
        for extensions, is_critical in ((critical, True), (others, False)):
            for each in extensions:
                builder = builder.add_extension(each, is_critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _named(organization: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, organization)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _subtree(host: str) -> x509.GeneralName:
    name = _alternative_name(host)
    return x509.IPAddress(ipaddress.ip_network(host)) if isinstance(name, x509.IPAddress) else name
