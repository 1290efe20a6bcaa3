"""One connection out of a Computer: a tunnel, or plain HTTP requests to the proxy that are each judged alone.

A tunnel begins with a CONNECT to the proxy, or with a plain TCP connection whose destination the guest reports.
"""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator

import h11

from hutch.host.computers.exchange import Exchange
from hutch.host.computers.link import Done
from hutch.host.network import route
from hutch.host.network.connections import Connection
from hutch.host.network.peer import PATIENCE, Gate, Headers, Peer, alongside, join
from hutch.host.network.policy import Destination, destination
from hutch.host.network.route import Declined, Refused, Route
from hutch.host.network.secrets.grants import ONLY_ON_TLS
from hutch.host.network.secrets.holdings import Holdings

_READ_BYTES = 192 * 1024
_ABSOLUTE = re.compile(rb"http://([^/?#]*)([/?][^#]*|)", re.IGNORECASE)
"""A target can be split in only one way. Otherwise a long one with a fragment would take quadratic time to refuse."""
_FOR_ONE_HOP = {b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"te", b"upgrade", b"host"}
_FRAMING = {b"content-length", b"transfer-encoding"}
"""h11 frames the body anew by these, so they go on even if `Connection` names them."""


def _onward(message: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
    """The headers to pass on. A message that gives both framings loses the one that was not obeyed."""
    chunked = any(name == b"transfer-encoding" for name, _ in message.headers)
    options = b",".join(value for name, value in message.headers if name == b"connection")
    named = {option.strip() for option in options.lower().split(b",")} - _FRAMING
    dropped = _FOR_ONE_HOP | named | ({b"content-length"} if chunked else set())
    return [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]


async def _ask_for_tunnel(proxy: Peer, to: Destination, credentials: Headers) -> None:
    target = str(to).encode()
    request = h11.Request(method=b"CONNECT", target=target, headers=[(b"Host", target), *credentials])
    await proxy.send(request, h11.EndOfMessage())
    async with asyncio.timeout(PATIENCE):
        head = await proxy.next()
    if head.status_code // 100 != 2:
        raise Declined(502, f"the proxy that the host uses answered {head.status_code} for {to}")


class Session:
    def __init__(self, gate: Gate, holdings: Holdings, exchange: Exchange) -> None:
        self.route: Route | None = None
        """Where it is connected now."""
        self.connection: Connection | None = None
        self._gate, self._holdings, self._exchange = gate, holdings, exchange
        self._client = Peer(h11.SERVER, exchange.receive, exchange.send, exchange.end)

    async def serve(self, redirected_from: bytes) -> None:
        """That is the `host:port` of a plain TCP connection, and empty for one to the proxy."""
        with self._exchange as exchange:
            if await (self._serve_plain(redirected_from) if redirected_from else self._serve_all()):
                exchange.end()
                while await exchange.receive():  # Hanging up first would drop what the guest has yet to deliver.
                    pass
                await exchange.result(Done)

    async def _serve_plain(self, authority: bytes) -> bool:
        """False if it failed, which the client learns from a reset."""
        try:
            to = destination(authority.decode(), None)
        except ValueError:
            return False
        try:
            await self._tunnel(to)
        except Refused as refusal:
            self._gate.refuse(refusal)
        except Declined as declined:
            self._gate.remark(str(declined))
        except (OSError, h11.ProtocolError):
            pass
        else:
            return True
        return False

    async def _serve_all(self) -> bool:
        """False if a stream was cut short, so that the client is to be dropped at once."""
        client = self._client
        try:
            while await self._serve_one() and client.http.our_state is client.http.their_state is h11.DONE:
                client.http.start_next_cycle()
        except Declined as declined:
            return await self._decline(declined)
        except (OSError, h11.ProtocolError) as error:
            if client.http.their_state is h11.ERROR:
                return await self._decline(Declined(400, "the request is not valid HTTP"))
            return await self._decline(Declined(502, f"the server broke off ({type(error).__name__})"))
        return True

    async def _serve_one(self) -> bool:
        try:
            async with asyncio.timeout(PATIENCE):
                request = await self._client.next()
        except TimeoutError:
            return False
        if not isinstance(request, h11.Request):
            return False
        tunnel, url = request.method == b"CONNECT", _ABSOLUTE.fullmatch(request.target)
        try:
            to = destination(url[1].decode(), 80) if url and not tunnel else destination(request.target.decode(), None)
            if not (url or tunnel):
                raise ValueError
        except ValueError:
            raise Declined(400, "this is a proxy, which takes CONNECT host:port or a whole http:// URL") from None
        if url and not tunnel:
            async with self._connected(to, "http") as (chosen, connection, server):
                if self._holdings.rules.at(to):
                    connection.note = ONLY_ON_TLS
                await self._forward(request, url[2], chosen, server)
        elif isinstance(await self._client.next(), h11.EndOfMessage):
            await self._tunnel(to, h11.Response(status_code=200, reason=b"Connection established", headers=[]))
        else:
            raise Declined(400, "a CONNECT has no body")
        return True

    @contextlib.asynccontextmanager
    async def _connected(self, to: Destination, scheme: str) -> AsyncIterator[tuple[Route, Connection, Peer]]:
        with self._gate.logging(to) as connection:
            try:
                while True:  # The list may change during the look-up.
                    policy = self._gate.policy
                    chosen = await route.choose(policy, to, scheme)
                    if policy is self._gate.policy:
                        break
                self.route, self.connection = chosen, connection
                reader, writer = await route.dial(chosen)
                try:
                    yield chosen, connection, self._server(connection, reader, writer)
                finally:
                    writer.transport.abort()
            except Declined as declined:
                connection.allowed, connection.note = not isinstance(declined, Refused), str(declined)
                raise
            finally:
                self.route = self.connection = None

    def _server(self, connection: Connection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> Peer:
        async def read() -> bytes:
            data = await reader.read(_READ_BYTES)
            connection.received += len(data)
            return data

        async def write(data: bytes) -> None:
            if writer.is_closing():
                raise ConnectionResetError
            connection.sent += len(data)
            writer.write(data)
            await writer.drain()

        def end() -> None:
            if writer.can_write_eof() and not writer.is_closing():
                writer.write_eof()

        # So that nothing is left unsent when the connection is dropped. A TLS transport would stall at a limit of 0.
        writer.transport.set_write_buffer_limits(0 if writer.can_write_eof() else 1)
        return Peer(h11.CLIENT, read, self._holdings.watching(connection, write), end)

    async def _forward(self, request: h11.Request, path: bytes, chosen: Route, server: Peer) -> None:
        host = str(chosen.to).removesuffix(":80").encode()
        target = path if path.startswith(b"/") else b"/" + path
        headers = [(b"Host", host), *_onward(request), (b"Connection", b"close")]
        if chosen.upstream:
            if chosen.upstream.headers and request.method.upper() == b"TRACE":  # Its answer is the request.
                raise Declined(405, "a TRACE could echo the password for the proxy that the host uses")
            target, headers = b"http://" + host + target, headers + chosen.upstream.headers
        await server.send(h11.Request(method=request.method, target=target, headers=headers))

        async def ask() -> None:
            with contextlib.suppress(OSError):  # A server may answer and hang up before it has heard it all.
                await self._client.pass_body(server)
            data = await self._client.read()
            self._client.http.receive_data(data)
            if not data:
                await server.falls_silent()

        async def answer() -> None:
            while isinstance(head := await server.next(), h11.InformationalResponse):
                await self._client.send(h11.InformationalResponse(status_code=head.status_code, headers=_onward(head)))
            passed = _onward(head) + ([(b"Connection", b"close")] if self._gate.is_crowded() else [])
            await self._client.send(h11.Response(status_code=head.status_code, reason=head.reason, headers=passed))
            await server.pass_body(self._client)

        await alongside(answer(), ask())

    async def _tunnel(self, to: Destination, greeting: h11.Response | None = None) -> None:
        async with self._connected(to, "https") as (chosen, connection, server):
            if chosen.upstream:
                await _ask_for_tunnel(server, chosen.to, chosen.upstream.headers)
                server.stop_parsing()
            if greeting:
                await self._client.send(greeting)
                self._client.stop_parsing()
            grant = self._holdings.grant_at(to)
            connection.has_grant = bool(grant)
            if grant:
                from hutch.host.network.secrets import opening

                await opening.carry(self._gate, self._holdings, connection, self._client, server)
            else:
                if grant.fault:
                    self._gate.fail(connection, grant.fault)
                await join(self._client, server)

    async def _decline(self, declined: Declined) -> bool:
        advice = self._gate.refuse(declined) if isinstance(declined, Refused) else ""
        return await self._client.decline(declined, advice)
