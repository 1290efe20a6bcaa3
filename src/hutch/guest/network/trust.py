"""Making the Computer's programs trust the proxy's authority, beside those that they trusted before.

The certificates are in /run, and variables name them. So they last for one boot, and are in no snapshot.
"""

from __future__ import annotations

import binascii
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.channel import headers
    from hutch.guest.calls import Call

FOLDER = "/run/hutch-trust"
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)  # fmt: skip
_BUNDLE_VARIABLES = (
    "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE", "DENO_CERT", "NIX_SSL_CERT_FILE", "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
)  # fmt: skip
"""Each replaces a program's roots, so its file must hold the usual ones too."""
_BEGIN, _END = b"-----BEGIN CERTIFICATE-----", b"-----END CERTIFICATE-----"
_MOST_BYTES = 4 << 20

_images_env: dict[str, str] = {}
"""The guest's variables before the first call."""


def _certificates(pem: bytes) -> list[bytes]:
    return [part.partition(_END)[0].strip() for part in pem.split(_BEGIN)[1:] if _END in part]


def _certificates_in(path: str) -> list[bytes]:
    try:
        if os.path.isfile(path):  # A FIFO would block the guest.
            with open(path, "rb") as file:
                return _certificates(file.read(_MOST_BYTES))
    except OSError:
        pass
    return []


def _pem(certificates: list[bytes]) -> bytes:
    return b"".join([b"%b\n%b\n%b\n" % (_BEGIN, text, _END) for text in dict.fromkeys(certificates)])


def _key_store(certificates: list[bytes]) -> bytes:
    """In JKS, which every Java reads, with the usual password."""
    import hashlib

    entries: list[bytes] = []
    for text in dict.fromkeys(certificates):
        try:
            der = binascii.a2b_base64(text)
        except binascii.Error:
            continue
        trusted_certificate, alias, time = (2).to_bytes(4), b"\0\x06%06d" % len(entries), bytes(8)
        entries.append(trusted_certificate + alias + time + b"\0\x05X.509" + len(der).to_bytes(4) + der)
    store = b"\xfe\xed\xfe\xed" + (2).to_bytes(4) + len(entries).to_bytes(4) + b"".join(entries)
    password = b"".join([bytes([0, byte]) for byte in b"changeit"])
    return store + hashlib.sha1(password + b"Mighty Aphrodite" + store, usedforsecurity=False).digest()


def _put(name: str, content: bytes) -> str:
    """Whole or not at all, since a program may be reading it."""
    partial = f"{FOLDER}/.{os.urandom(8).hex()}"
    with open(partial, "xb") as file:
        file.write(content)
        os.fchmod(file.fileno(), 0o644)
    os.rename(partial, path := f"{FOLDER}/{name}")
    return path


def _link(authority: str, name: str) -> None:
    """For programs that were started without the variables. At a boot with no secret, the link leads nowhere."""
    try:
        os.symlink(authority, f"/etc/ssl/certs/{name}")
    except OSError:  # It is there already, or the folder is missing or read-only.
        pass


def install(call: Call[headers.Trust]) -> None:
    """The body is the authority, and after it any roots for an image that has none."""
    if not _images_env:
        _images_env.update(call.guest.env)
    before, given = _images_env, _certificates(call.body)
    roots = next(filter(None, map(_certificates_in, _SYSTEM_BUNDLES)), [])
    for path in {before[name] for name in _BUNDLE_VARIABLES if name in before}:
        roots += _certificates_in(path)
    os.makedirs(FOLDER, exist_ok=True)
    os.chmod(FOLDER, 0o755)
    bundle = _put("bundle.pem", _pem(given + roots))
    _link(_put("authority.pem", _pem(given[:1])), call.header["link"])
    for_node = _pem(given[:1] + _certificates_in(before.get("NODE_EXTRA_CA_CERTS", "")))
    for_apt = f'#include "{before["APT_CONFIG"]}";\n' if os.path.isfile(before.get("APT_CONFIG", "")) else ""
    for_java = f"-Djavax.net.ssl.trustStore={_put('cacerts', _key_store(given + roots))}"
    call.guest.env.update(
        dict.fromkeys(_BUNDLE_VARIABLES, bundle),
        NODE_EXTRA_CA_CERTS=_put("node.pem", for_node),
        APT_CONFIG=_put("apt.conf", f'{for_apt}Acquire::https::CAInfo "{bundle}";\n'.encode()),
        JAVA_TOOL_OPTIONS=f"{before.get('JAVA_TOOL_OPTIONS', '')} {for_java}".lstrip(),
    )
    call.finish({"lacksRoots": not roots})
