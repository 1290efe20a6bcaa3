"""How an operation's reply travels: whole, as a stream, or over a WebSocket."""

import asyncio
import contextlib
from typing import Any

import msgspec
from aiohttp import WSCloseCode, WSMsgType, web

from hutch.contract.errors import HutchError, InvalidRequestError
from hutch.contract.limits import MAX_SOCKET_MESSAGE_BYTES
from hutch.contract.operation import Operation, Socket
from hutch.host.core.errors import logged_fault
from hutch.host.core.request import Request
from hutch.host.wiring import Host
from hutch.server import first_release
from hutch.server.access import SUBPROTOCOL

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def whole(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json", headers=_HEADERS | (headers or {}))


def failure(error: HutchError, status: int | None = None, headers: dict[str, str] | None = None) -> web.Response:
    challenge = {"WWW-Authenticate": "Bearer"} if error.status == 401 else None
    return whole({"error": error.to_json()}, status or error.status, headers or challenge)


async def perform(
    host: Host, http: web.BaseRequest, operation: Operation, request: Request, asked: Any
) -> web.StreamResponse:
    if operation.mode in ("events", "download"):
        return await _stream(host, http, operation, request, asked)
    if operation.mode == "socket":
        return await _socket(host, http, operation, request, asked)
    reply = await host.dispatcher.call(operation, request, asked)
    return whole(reply if "User-Agent" in http.headers else first_release.view(reply))


async def _stream(
    host: Host, http: web.BaseRequest, operation: Operation, request: Request, asked: Any
) -> web.StreamResponse:
    """The head waits for the first item, so that an early error has its status. A later one is the last event."""
    events = operation.mode == "events"
    response = web.StreamResponse(headers=_HEADERS)
    response.content_type = "application/x-ndjson" if events else "application/octet-stream"
    try:
        async with contextlib.aclosing(host.dispatcher.stream(operation, request, asked)) as items:
            async for item in items:
                await response.prepare(http)
                await response.write(msgspec.json.encode(item) + b"\n" if events else item)
    except Exception as error:
        if not response.prepared or not http.transport or http.transport.is_closing():
            raise
        if events:  # A client would resume one that was cut, for ever.
            said = error if isinstance(error, HutchError) else logged_fault("a request", host.home.path)
            await response.write(msgspec.json.encode({"error": said.to_json()}) + b"\n")
            return response
        http.transport.abort()  # With no last chunk, no client takes what it has for the whole.
        raise
    return response


async def _socket(
    host: Host, http: web.BaseRequest, operation: Operation, request: Request, asked: Any
) -> web.StreamResponse:
    client = web.WebSocketResponse(
        protocols=[SUBPROTOCOL], compress=False, max_msg_size=MAX_SOCKET_MESSAGE_BYTES, timeout=1
    )
    if not client.can_prepare(http).ok:
        raise InvalidRequestError(f"{operation.name} is a WebSocket. Ask for the upgrade.")
    peer: Socket = await host.dispatcher.call(operation, request, asked)
    with host.status.in_use(), contextlib.closing(peer):
        await client.prepare(http)
        pumps = [asyncio.create_task(_inward(client, peer)), asyncio.create_task(_outward(peer, client))]
        try:
            ended, _ = await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for pump in pumps:
                pump.cancel()
            await asyncio.gather(*pumps, return_exceptions=True)
    if error := next(filter(None, [pump.exception() for pump in ended]), None):
        said = error.message if isinstance(error, HutchError) else "The connection to the guest was lost."
        await client.close(code=WSCloseCode.INTERNAL_ERROR, message=said.encode("ascii", "replace")[:123])
    await client.close()
    return client


async def _inward(client: web.WebSocketResponse, peer: Socket) -> None:
    async for message in client:
        if message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
            await peer.send(message.data)


async def _outward(peer: Socket, client: web.WebSocketResponse) -> None:
    while (message := await peer.receive()) is not None:
        await (client.send_str(message) if isinstance(message, str) else client.send_bytes(message))
