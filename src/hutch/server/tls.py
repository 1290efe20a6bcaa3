"""Which certificate the host shows on TCP: one that it was given, or one from the home's authority."""

import contextlib
import ipaddress
import logging
import os
import re
import socket
import ssl
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn, Protocol

from hutch.contract.errors import InvalidRequestError
from hutch.host.network.authority import Authorities, normal_name, server_context

log = logging.getLogger("hutch")


class Certificates(Protocol):
    name: str | None
    """What to call the host in its URL, if its address would not do."""

    def context(self, connection: socket.socket) -> ssl.SSLContext: ...


class FromAuthority:
    """Each connection gets a certificate for just the name that it asks for.

    Browsers take no wildcard for `*.localhost`. And an older copy of the root then still holds for the names it knew.
    """

    name: str | None = None

    def __init__(self, authorities: Authorities, bound: str, names: Iterable[str]) -> None:
        """`bound` is the address that the host listens on."""
        try:
            given = [normal_name(name) for name in names]
        except ValueError as error:
            raise InvalidRequestError(f"No certificate can be made: {error}.") from None
        found = machine_names() if ipaddress.ip_address(bound).is_unspecified else [bound]
        self._authority = authorities.for_host([*given, *found])
        self._authority.certificate()
        self._addresses = {"127.0.0.1", "::1", *filter(_is_address, given)}

    def root(self) -> str:
        """What a client must trust, in PEM."""
        return self._authority.certificate().decode()

    def context(self, connection: socket.socket) -> ssl.SSLContext:
        """A client that asks for an address sends no name, and may have come through a tunnel or a NAT."""
        own = filter(self._authority.covers, [normal_name(connection.getsockname()[0])])
        context = self._authority.context(*sorted(self._addresses.union(own)))
        context.sni_callback = self._choose
        return context

    def _choose(self, connection: ssl.SSLObject | ssl.SSLSocket, name: str | None, _: object) -> None:
        if name and not name.startswith("*"):
            with contextlib.suppress(ValueError):  # The client will say that the certificate is for another name.
                connection.context = self._authority.context(name)


class FromFiles:
    """The files are read again when they change, so a renewal needs no restart."""

    def __init__(self, certificate: str, key: str | None, bound: str) -> None:
        self._paths = [os.path.abspath(path) for path in (certificate, key or certificate)]
        self._stamps = self._stamp()
        self._context = self._load()
        self.name = _name_in(self._paths[0], bound)

    def _stamp(self) -> list[tuple[int, int]]:
        with contextlib.suppress(OSError):
            return [(stat.st_ino, stat.st_ctime_ns) for stat in map(os.stat, self._paths)]
        return []

    def _load(self) -> ssl.SSLContext:
        certificate, key = self._paths

        def refuse_password() -> NoReturn:
            raise InvalidRequestError(f"The key in {key} has a password. Give a copy without, from `openssl pkey`.")

        context = server_context()
        context.set_alpn_protocols(["http/1.1"])
        try:
            for path in self._paths:  # ssl would not say which of them it cannot open.
                open(path, "rb").close()
            context.load_cert_chain(certificate, key, refuse_password)
        except ssl.SSLError as error:
            cause = error.reason.lower().replace("_", " ") if error.reason else "each must be in PEM"
            raise InvalidRequestError(f"{certificate} and {key} are not a certificate and its key: {cause}.") from None
        except OSError as error:
            raise InvalidRequestError(f"{error.filename} cannot be read: {error.strerror}.") from None
        return context

    def context(self, connection: socket.socket) -> ssl.SSLContext:
        if (stamps := self._stamp()) != self._stamps:
            self._stamps = stamps
            try:
                self._context = self._load()
            except InvalidRequestError as error:  # Perhaps only one of the two has been replaced so far.
                log.warning("%s The earlier certificate stays in use.", error.message)
        return self._context


def _name_in(certificate: str, bound: str) -> str | None:
    """The certificate's first name, unless it is also for the address."""
    from cryptography import x509

    try:
        extensions = x509.load_pem_x509_certificates(Path(certificate).read_bytes())[0].extensions
        names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (ValueError, x509.ExtensionNotFound):
        return None
    if ipaddress.ip_address(bound) in names.get_values_for_type(x509.IPAddress):
        return None
    return next((name for name in names.get_values_for_type(x509.DNSName) if "*" not in name), None)


def machine_names() -> list[str]:
    """This machine's name, and the addresses that it has now."""
    names = re.findall(r"([\d.]+)\n\s+/32 host LOCAL", Path("/proc/net/fib_trie").read_text())
    with contextlib.suppress(FileNotFoundError):  # It has no IPv6.
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            names.append(str(ipaddress.IPv6Address(int(line.split()[0], 16))))
    with contextlib.suppress(ValueError):
        names.append(normal_name(socket.gethostname()))
    return names


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
