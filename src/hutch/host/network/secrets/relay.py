"""HTTP/1 between a client and a server whose TLS has been opened. Bodies pass piece by piece, both ways at once."""

import asyncio
import contextlib

import h11

from hutch.host.network.connections import Connection
from hutch.host.network.peer import Gate, Headers, Peer, until_first_ends
from hutch.host.network.policy import destination
from hutch.host.network.route import Declined
from hutch.host.network.secrets.blanking import MIN_BYTES, Blanker, spellings
from hutch.host.network.secrets.grants import Grant
from hutch.host.network.secrets.holdings import Holdings
from hutch.host.network.secrets.swapping import Swapped

_HOLD_SECONDS = 0.25
"""For how long a server may pause before the bytes that were held back are passed on."""


def _headers(message: h11.Request | h11.Response | h11.InformationalResponse, *dropped: bytes) -> Headers:
    """A message that gives both framings loses the one that was not obeyed."""
    headers = message.headers.raw_items()
    names = [name.lower() for name, _ in headers]
    if b"transfer-encoding" in names:
        dropped += (b"content-length",)
    return [header for header, name in zip(headers, names, strict=True) if name not in dropped]


def _ends_with_connection(head: h11.Response | h11.InformationalResponse) -> bool:
    has_body = isinstance(head, h11.Response) and head.status_code not in (204, 304)
    return has_body and not any(name in (b"content-length", b"transfer-encoding") for name, _ in head.headers)


class Relay:
    def __init__(self, gate: Gate, holdings: Holdings, connection: Connection, client: Peer, server: Peer) -> None:
        self._gate, self._connection, self._client, self._server = gate, connection, client, server
        self._holdings = holdings
        self._cycled = asyncio.Event()
        self._blanker = Blanker(())
        self._blanks_for: tuple[Grant, list[bytes]] | None = None
        self._own_host = b""
        """The last `Host` that was found to be the destination's."""

    async def run(self) -> Peer | None:
        """If they switch to another protocol, it gives the server's side of that."""
        client, server = self._client, self._server
        try:
            await until_first_ends(self._pass_requests(), self._pass_replies())
        except Declined as declined:
            self._gate.fail(self._connection, str(declined))
            await client.decline(declined)
        if client.http.our_state is client.http.their_state is h11.SWITCHED_PROTOCOL:
            client.stop_parsing()
            server.stop_parsing()
            return Peer(h11.CLIENT, self._read_switched, server.write, server.end)
        return None

    async def _read_switched(self) -> bytes:
        """Nothing is held back, since a WebSocket's message may end with any byte and then wait for an answer."""
        return self._blanker.feed(await self._server.read()) + self._blanker.release()

    def _start_next_cycle(self) -> None:
        sides = self._client.http, self._server.http
        if all(side.our_state is side.their_state is h11.DONE for side in sides):
            for side in sides:
                side.start_next_cycle()
            self._cycled.set()

    async def _pass_requests(self) -> None:
        """Until the client hangs up."""
        client, server = self._client, self._server
        while True:
            try:
                event = client.http.next_event()
            except h11.RemoteProtocolError:
                raise Declined(400, "the request is not valid HTTP") from None
            if isinstance(event, h11.Event):
                server.queue(self._onward_request(event) if isinstance(event, h11.Request) else event)
                if isinstance(event, h11.EndOfMessage):
                    self._start_next_cycle()
                continue
            self._cycled.clear()
            with contextlib.suppress(OSError):  # A server may answer and hang up before it has heard it all.
                await server.flush()
            if event is h11.PAUSED:
                await self._cycled.wait()
            elif data := await client.read():
                client.http.receive_data(data)
            else:
                return

    def _is_for_destination(self, request: h11.Request, host: bytes) -> bool:
        """A front end that serves many sites goes by `Host`, or by a whole URL, and not by the TLS name."""
        if host != self._own_host:
            to = self._connection.to
            with contextlib.suppress(ValueError):
                if destination(host.decode("ascii"), to.port) == to:
                    self._own_host = host
        return bool(host) and host == self._own_host and request.target.startswith(b"/")

    def _onward_request(self, request: h11.Request) -> h11.Request:
        connection, headers = self._connection, _headers(request, b"sec-websocket-extensions")  # They compress.
        host = next((text for name, text in headers if name.lower() == b"host"), None)
        if host is None:  # HTTP/1.0 needs none.
            headers.append((b"Host", host := str(connection.to).encode()))
        grant, encoded = self._holdings.grant_at(connection.to), []
        if not self._is_for_destination(request, host):
            connection.note = "a request got no secret, because its Host or its URL is not the TLS name"
        elif request.method.upper() != b"TRACE":  # Its answer is the request.
            swapped = Swapped(headers, grant)
            headers, encoded = swapped.headers, swapped.encoded
            connection.secrets.update(swapped.used)
        if grant.fault:
            self._gate.fail(connection, grant.fault)
        if not self._blanks_for or self._blanks_for[0] is not grant or self._blanks_for[1] != encoded:
            values = [text for secret in grant.secrets().values() for text in spellings(secret.value)]
            self._blanker = Blanker({*values, *(text for text in encoded if len(text) >= MIN_BYTES)})
            self._blanks_for = grant, encoded
        return h11.Request(method=request.method, target=request.target, headers=headers)

    async def _pass_replies(self) -> None:
        """Until the server is to say no more in HTTP."""
        client, server = self._client, self._server
        while True:
            event = server.http.next_event()
            if isinstance(event, h11.Data):
                self._queue_data(self._blanker.feed(bytes(event.data)))
            elif isinstance(event, h11.Response | h11.InformationalResponse):
                client.queue(self._onward_reply(event))
            elif isinstance(event, h11.EndOfMessage):
                self._queue_data(self._blanker.finish())
                client.queue(h11.EndOfMessage())
                self._start_next_cycle()
            else:
                await client.flush()
                if event is not h11.NEED_DATA or client.http.our_state is h11.MUST_CLOSE:
                    return
                await self._hear_server()

    def _queue_data(self, data: bytes) -> None:
        if data:
            self._client.queue(h11.Data(data))

    async def _hear_server(self) -> None:
        server = self._server
        if not self._blanker.held:
            server.http.receive_data(await server.read())
            return
        try:
            async with asyncio.timeout(_HOLD_SECONDS):
                server.http.receive_data(await server.read())
        except TimeoutError:
            self._queue_data(self._blanker.release())

    def _onward_reply(self, head: h11.Response | h11.InformationalResponse) -> h11.Event:
        blank = self._blanker.whole
        headers = [(blank(name), blank(text)) for name, text in _headers(head)]
        if head.http_version < b"1.1":
            headers.append((b"Connection", b"close"))
        if _ends_with_connection(head):
            # Or h11 would put it in chunks, and the last of those would make a reply that was cut look whole.
            self._client.http.their_http_version = b"1.0"
        return type(head)(status_code=head.status_code, reason=blank(head.reason), headers=headers)
