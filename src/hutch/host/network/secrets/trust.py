"""Telling a guest to trust the proxy's authority."""

import asyncio
import functools
import hashlib
import ssl
from pathlib import Path

from cryptography import x509

from hutch.channel import actions, headers
from hutch.contract.shape import Reply
from hutch.host.computers.link import Link


class _Trusted(Reply, frozen=True):
    lacks_roots: bool


def _der(tag: int, content: bytes) -> bytes:
    """For less than 128 bytes, which each part of the authority's name is."""
    return bytes([tag, len(content)]) + content


@functools.cache
def _file_name(root: bytes) -> str:
    """Under which OpenSSL looks for it in a folder: a hash of its subject, with each part as lower-case UTF-8."""
    canonical = b""
    for part in x509.load_pem_x509_certificate(root).subject:
        kind = bytes([85, 4, int(part.oid.dotted_string.removeprefix("2.5.4."))])
        canonical += _der(0x31, _der(0x30, _der(0x06, kind) + _der(0x0C, str(part.value).lower().encode())))
    return f"{hashlib.sha1(canonical, usedforsecurity=False).digest()[3::-1].hex()}.0"


@functools.cache
def _usual_roots() -> bytes:
    """The certificates alone, whatever else is in the machine's file."""
    context = ssl.create_default_context()
    if not context.get_ca_certs() and Path(bundle := "/etc/ssl/certs/ca-certificates.crt").exists():
        context.load_verify_locations(bundle)
    return "".join(map(ssl.DER_cert_to_PEM_cert, context.get_ca_certs(binary_form=True))).encode()


async def install(link: Link, root: bytes, patience: float) -> None:
    """Doing it again changes nothing. An image with no roots gets the machine's, or it would trust only the proxy."""
    header = headers.Trust(link=_file_name(root))
    if (await link.call(actions.EGRESS_TRUST, header, _Trusted, root, patience=patience))[0].lacks_roots:
        roots = await asyncio.to_thread(_usual_roots)
        await link.call(actions.EGRESS_TRUST, header, _Trusted, root + roots, patience=patience)
