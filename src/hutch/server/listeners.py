"""Where a host listens: the home's unix socket, which is its owner's, and a TCP address, which needs a token."""

import asyncio
import contextlib
import functools
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from hutch._home import SOCKET, socket_address
from hutch.contract.e2b import E2bAccess, ServeE2b
from hutch.contract.errors import HostUnavailableError, HutchError, InvalidRequestError
from hutch.host.core.tasks import survive
from hutch.host.network.policy import Policy
from hutch.host.wiring import Host
from hutch.server import access, routes
from hutch.server.accepting import Acceptor
from hutch.server.tls import Certificates, FromAuthority, FromFiles

if TYPE_CHECKING:
    from hutch.server.e2b import Face

_log = logging.getLogger("hutch.http")
# Malformed HTTP is its sender's fault, and the report of it would quote the sender's headers.
_log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))


class Tls(NamedTuple):
    """Without a certificate, the home's authority signs for `names` and for those that the host can find itself."""

    certificate: str | None
    key: str | None
    names: Sequence[str]


class Listeners:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._open: list[tuple[Acceptor, web.Server]] = []
        self._own_certificates: FromAuthority | None = None
        self._e2b: Face | None = None
        self._opening_e2b = asyncio.Lock()

    async def start(self, listen: str, token: str | None, tls: Tls | None = None) -> None:
        """`listen` is HOST:PORT, or `auto` for the loopback port that this home had last, so that its previews last."""
        host = self._host
        authenticator = access.Authenticator(host.tokens, token or access.kept_token(host.home.path))
        tcp = await self._bind_remembered("port") if listen == "auto" else _bind(*_parse(listen))
        host.status.address = tcp.getsockname()[:2]
        try:
            certificates = self._certificates(tls, listen, tcp.getsockname()[0]) if tls else None
        except BaseException:
            tcp.close()
            raise
        if certificates:
            host.status.scheme, host.status.name = "https", certificates.name
        self._own_certificates = certificates if isinstance(certificates, FromAuthority) else None
        self._serve(tcp, functools.partial(routes.answer, host, authenticator), certificates)
        host.faces.e2b = self._serve_e2b
        if host.home.ledger.meta("e2b:key"):
            await survive(self._open_e2b)
        if host.home.ledger.meta("e2b:narrowing"):
            host.tasks.spawn(self._resume_narrowing())  # A silent guest would hold up the start.
        unix = socket.socket(socket.AF_UNIX)
        (host.home.path / SOCKET).unlink(missing_ok=True)  # This host holds the home's lock, so that one is stale.
        with socket_address(host.home.path / SOCKET) as address:
            unix.bind(address)
        os.chmod(host.home.path / SOCKET, 0o600)
        self._serve(unix, functools.partial(routes.answer, host, None), None)

    async def _open_e2b(self) -> "Face":
        """It has a port of its own, since old SDKs speak both plain HTTP and TLS to it."""
        from hutch.server.e2b import Face

        key, ceiling = self._host.home.ledger.meta("e2b:key"), self._e2b_ceiling()
        self._own_certificates = self._own_certificates or FromAuthority(self._host.authorities, "127.0.0.1", ())
        tcp = await self._bind_remembered("e2b:port")
        self._e2b = Face(self._host, key, tcp.getsockname()[1], ceiling)
        await survive(self._e2b.recover)
        self._serve(tcp, self._e2b.answer, self._own_certificates, plain_too=True)
        return self._e2b

    async def _narrow(self, face: "Face") -> None:
        await face.narrow(self._e2b_ceiling())
        with contextlib.suppress(HutchError):  # The next host does it again.
            await self._host.home.ledger.write(("DELETE FROM meta WHERE key = 'e2b:narrowing'", ()))

    async def _resume_narrowing(self) -> None:
        async with self._opening_e2b:
            if self._e2b:
                await self._narrow(self._e2b)

    def _e2b_ceiling(self) -> list[str]:
        return msgspec.json.decode(self._host.home.ledger.meta("e2b:allow") or b'["*"]', type=list[str])

    async def _serve_e2b(self, asked: ServeE2b) -> E2bAccess:
        async with self._opening_e2b:
            ledger = self._host.home.ledger
            changes: dict[str, object] = {} if ledger.meta("e2b:key") else {"e2b:key": f"e2b_{os.urandom(20).hex()}"}
            if asked.allow is not None:
                changes |= {"e2b:allow": msgspec.json.encode(Policy(asked.allow).allow), "e2b:narrowing": 1}
            if changes:  # In one commit, so that a refusal leaves neither.
                await ledger.write(*[("INSERT OR REPLACE INTO meta VALUES (?, ?)", row) for row in changes.items()])
            face = self._e2b or await self._open_e2b()
            if asked.allow is not None:
                await self._narrow(face)
        self._host.status.stays |= asked.stay
        assert self._own_certificates
        return E2bAccess(face.variables(), self._own_certificates.root(), self._e2b_ceiling())

    def _certificates(self, tls: Tls, listen: str, bound: str) -> Certificates:
        if tls.certificate:
            return FromFiles(tls.certificate, tls.key, bound)
        domain, asked = self._host.ports.domain, bound if listen == "auto" else _parse(listen)[0]
        names = [*tls.names, domain, f"*.{domain}", *{asked} - {bound}]
        return FromAuthority(self._host.authorities, bound, names)

    async def _bind_remembered(self, key: str) -> socket.socket:
        with contextlib.suppress(HostUnavailableError):
            if port := self._host.home.ledger.meta(key):
                return _bind("127.0.0.1", port)
        tcp = _bind("127.0.0.1", 0)
        with contextlib.suppress(HutchError):  # A host must start on a full disk, so that Computers can be deleted.
            await self._host.home.ledger.set_meta(key, tcp.getsockname()[1])
        return tcp

    def _serve(
        self, listener: socket.socket, answer: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        certificates: Certificates | None, plain_too: bool = False,
    ) -> None:  # fmt: skip
        http = web.Server(
            answer,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            logger=_log,
            max_line_size=65_536,  # A path of 4,096 characters, percent-encoded.
            max_field_size=65_536,
            read_bufsize=1024 * 1024,
        )
        self._open.append((Acceptor(listener, http, certificates, plain_too), http))

    async def close(self) -> None:
        if self._open:
            (self._host.home.path / SOCKET).unlink(missing_ok=True)
        for acceptor, http in self._open:
            await acceptor.close()
            http.pre_shutdown()
        await asyncio.gather(*[http.shutdown(0.1) for _, http in self._open])
        self._open.clear()


def _parse(listen: str) -> tuple[str, int]:
    host, _, port = listen.rpartition(":")
    if not (port.isdecimal() and int(port) <= 65535):
        raise InvalidRequestError(f"Cannot listen on {listen!r}. Give HOST:PORT, such as 127.0.0.1:7411.")
    return host.strip("[]") or "127.0.0.1", int(port)


def _bind(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise HostUnavailableError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another.") from None
