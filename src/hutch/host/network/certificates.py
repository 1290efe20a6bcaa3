"""X.509 for a home's authorities, with every extension that strict verifiers, such as Python 3.13, ask for. No I/O."""

import contextlib
import ipaddress
from collections.abc import Collection, Sequence
from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_DAY = 86_400
_ROOT_DAYS, _LEAF_DAYS = 3650, 30
_FOR_SERVERS = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])


class BadKey(Exception):
    pass


def new_key() -> bytes:
    return _pem(ec.generate_private_key(ec.SECP256R1()))


class Signer:
    """`root` is `kept` if that is still right. With `names`, it holds for no others."""

    def __init__(self, key: bytes, kept: bytes, role: str, names: Collection[str] | None, now: float) -> None:
        try:
            loaded = load_pem_private_key(key, None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            raise BadKey from None
        if not isinstance(loaded, ec.EllipticCurvePrivateKey):
            raise BadKey
        self._key, self._leaf_key = loaded, ec.generate_private_key(ec.SECP256R1())
        self._id = x509.SubjectKeyIdentifier.from_public_key(loaded.public_key())
        title = f"Hutch {role} authority {self._id.digest[:6].hex()}"  # A browser may trust those of several homes.
        self._subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, title)])
        root = self._sign_root(names, now)
        self.root = root.public_bytes(Encoding.PEM)
        with contextlib.suppress(ValueError):
            old = x509.load_pem_x509_certificate(kept)
            lasts = old.not_valid_before_utc <= _time(now) <= _time(now + 365 * _DAY) <= old.not_valid_after_utc
            if lasts and list(old.extensions) == list(root.extensions):
                self.root = kept

    def _sign_root(self, names: Collection[str] | None, now: float) -> x509.Certificate:
        root = (
            self._begin(self._subject, self._key, now, _ROOT_DAYS)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_usage(signs_certificates=True), critical=True)
        )
        if names is not None:
            root = root.add_extension(_constraints(names), critical=True)
        return root.sign(self._key, hashes.SHA256())

    def leaf(self, names: Sequence[str], now: float) -> bytes:
        """A server's key and certificate, in PEM. It has no common name, which could hold only 64 characters."""
        subject = x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, "Hutch")])
        alternatives = [x509.IPAddress(found) if (found := _address(name)) else x509.DNSName(name) for name in names]
        leaf = (
            self._begin(subject, self._leaf_key, now, _LEAF_DAYS)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_usage(signs_certificates=False), critical=True)
            .add_extension(x509.SubjectAlternativeName(alternatives), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        return _pem(self._leaf_key) + leaf.public_bytes(Encoding.PEM)

    def _begin(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, now: float, days: int
    ) -> x509.CertificateBuilder:
        return (
            x509.CertificateBuilder(self._subject, subject, key.public_key(), x509.random_serial_number())
            .not_valid_before(_time(now - 2 * _DAY))  # The other end's clock may be behind.
            .not_valid_after(_time(now + days * _DAY))
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(self._id), critical=False)
            .add_extension(_FOR_SERVERS, critical=False)
        )


def _constraints(names: Collection[str]) -> x509.NameConstraints:
    """To permit a name is to permit all below it. A machine may be called `dev`, so then `.dev` is excluded."""
    addresses = [found for name in sorted(names) if (found := _address(name))]
    domains = sorted({name.removeprefix("*.") for name in names if not _address(name)})
    bare = [name for name in domains if "." not in name and not any(other.endswith(f".{name}") for other in names)]
    return x509.NameConstraints(
        [*map(x509.DNSName, domains), *(x509.IPAddress(ipaddress.ip_network(address)) for address in addresses)],
        [x509.DNSName(f".{name}") for name in bare] or None,
    )


def _usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True, key_cert_sign=signs_certificates, crl_sign=signs_certificates, key_agreement=False,
        content_commitment=False, key_encipherment=False, data_encipherment=False, encipher_only=False,
        decipher_only=False,
    )  # fmt: skip


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def _pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
