"""A WebSocket through a preview. Its bytes pass untouched, and with them its extensions, pings and close codes."""

import asyncio
import contextlib

from aiohttp import web

from hutch.contract.errors import HutchError
from hutch.host.core.errors import GuestLost
from hutch.server.previews.upstream import Upstream

_GOODBYE_SECONDS = 2


class _Visitor(asyncio.StreamReaderProtocol):
    """Takes a connection over from aiohttp, which still has to hear of its end."""

    def __init__(self, reader: asyncio.StreamReader, transport: asyncio.Transport) -> None:
        super().__init__(reader)
        self._server_side = transport.get_protocol()
        transport.set_protocol(self)
        self.connection_made(transport)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._server_side.connection_lost(error)


async def tunnel(request: web.BaseRequest, response: web.StreamResponse, upstream: Upstream) -> None:
    """Send `response`, which switches protocols, and copy both ways until one side has closed."""
    if (transport := request.transport) is None:
        return
    reader = asyncio.StreamReader(256 * 1024)
    writer = asyncio.StreamWriter(transport, _Visitor(reader, transport), reader, asyncio.get_running_loop())

    async def to_app() -> None:
        with contextlib.suppress(OSError, GuestLost, HutchError):
            while data := await reader.read(256 * 1024):
                await upstream.exchange.send(data)
            upstream.exchange.end()
            await asyncio.sleep(_GOODBYE_SECONDS)
        upstream.exchange.close()

    sending = asyncio.create_task(to_app())
    try:
        await response.prepare(request)
        while (data := await upstream.read()) and not transport.is_closing():
            writer.write(data)
            await writer.drain()
    finally:
        sending.cancel()
        writer.close()
