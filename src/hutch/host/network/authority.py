"""A home's two certificate authorities.

The proxy's signs for any name, so only Computers trust it. The host's is for people and their browsers, and its root
says that it holds only for the host's own names: whoever steals its key cannot pose as a bank.

Only a key is state. A root is signed again whenever it is missing, old or names other names, and a copy that someone
trusts goes on working, because it has the same key and subject.
"""

import collections
import ipaddress
import os
import re
import ssl
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hutch import _linux
from hutch.backends.store import sync_folder
from hutch.contract.errors import HostUnavailableError

if TYPE_CHECKING:
    from hutch.host.network.certificates import Signer

_MOST_CONTEXTS = 256
_RENEW_SECONDS = 7 * 86_400
_LOOPBACK = ("localhost", "*.localhost", "127.0.0.1", "::1")
_NAME = re.compile(r"(\*\.)?([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")


def normal_name(name: str) -> str:
    """A host's name, `*.` and a name, or an address, as a certificate spells it. Raises ValueError."""
    try:
        return str(ipaddress.ip_address(name.strip("[]").partition("%")[0]))
    except ValueError:
        spelled = name.removesuffix(".").encode("idna").decode().lower()
    if len(spelled) > 253 or not _NAME.fullmatch(spelled):
        raise ValueError(f"{name[:253]!r} is no host's name or address")
    return spelled


def server_context() -> ssl.SSLContext:
    """It sends no session tickets. One that arrives while another thread writes can hang a threaded OpenSSL client."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.num_tickets = 0
    return context


class Authority:
    """Nothing is read, made or imported until it is first used."""

    def __init__(self, home: Path, role: str, names: Iterable[str] | None, now: Callable[[], float]) -> None:
        self._key_file, self._root_file = home / f"{role}-ca.key", home / f"{role}-ca.pem"
        self._role, self._now = role, now
        self._names = None if names is None else frozenset(map(normal_name, names))
        self._signer: Signer | None = None
        self._contexts = collections.OrderedDict[object, tuple[ssl.SSLContext, float]]()

    def certificate(self) -> bytes:
        """The root, in PEM."""
        return self._load().root

    def certificate_file(self) -> Path:
        self._load()
        return self._root_file

    def covers(self, name: str) -> bool:
        """Whether it signs for this name, which is normal. Among its own names, `*.` stands for any depth."""
        if self._names is None or name in self._names:
            return True
        return any(name.endswith(own[1:]) for own in self._names if own.startswith("*."))

    def context(self, *names: str, alpn: Sequence[str] = ("http/1.1",)) -> ssl.SSLContext:
        """For the server's side of one connection. Ask again for the next, so that the certificate is renewed."""
        now, key = self._now(), (names, *alpn)
        context, made = self._contexts.get(key, (None, 0.0))
        if context is None or not 0 <= now - made < _RENEW_SECONDS:
            context = self._new_context([normal_name(name) for name in names], now)
            context.set_alpn_protocols(alpn)
            self._contexts[key] = context, now
        self._contexts.move_to_end(key)
        if len(self._contexts) > _MOST_CONTEXTS:
            self._contexts.popitem(last=False)
        return context

    def _new_context(self, names: list[str], now: float) -> ssl.SSLContext:
        if foreign := [name for name in names if not self.covers(name)]:
            raise ValueError(f"{foreign[0]} is not one of this host's names")
        context = server_context()
        with open(_linux.memory_file("leaf"), "wb") as file:  # ssl reads a key only from a path.
            file.write(self._load().leaf(names, now))
            file.flush()
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context

    def _load(self) -> "Signer":
        if self._signer is None:
            from hutch.host.network import certificates

            try:
                if not self._key_file.exists():
                    _write_whole(self._key_file, certificates.new_key(), 0o600)
                kept = self._root_file.read_bytes() if self._root_file.exists() else b""
                signer = certificates.Signer(self._key_file.read_bytes(), kept, self._role, self._names, self._now())
                if signer.root != kept:
                    _write_whole(self._root_file, signer.root, 0o644)
            except OSError as error:
                raise HostUnavailableError(f"The authority in {self._key_file} cannot be used: {error}.") from None
            except certificates.BadKey:
                raise HostUnavailableError(
                    f"{self._key_file} is damaged. Restore it, or remove it to get a new authority, which whoever "
                    "trusted the old one must trust anew."
                ) from None
            self._signer = signer
        return self._signer


class Authorities:
    """`now` is the real time, not the host's clock, because that is what the other end judges a certificate by."""

    def __init__(self, home: Path, now: Callable[[], float] = time.time) -> None:
        self._home, self._now = home, now
        self.proxy = Authority(home, "proxy", None, now)

    def for_host(self, names: Iterable[str]) -> Authority:
        """It signs for these names and for loopback's. Raises ValueError for a name that is none."""
        return Authority(self._home, "host", [*_LOOPBACK, *names], self._now)


def _write_whole(path: Path, content: bytes, mode: int) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.unlink(missing_ok=True)
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.rename(path)
    sync_folder(path.parent)
