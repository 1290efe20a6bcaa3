"""The reverse proxy: a request whose Host is under the preview domain goes to a Computer's port, and nowhere else."""

import asyncio
import contextlib

from aiohttp import web

from hutch.contract.errors import (
    BackendUnavailableError,
    ComputerPortLimitError,
    HostUnavailableError,
    HutchError,
    NotFoundError,
)
from hutch.host.computers.computer import PerComputer
from hutch.host.computers.link import Link
from hutch.host.core.errors import GuestLost
from hutch.host.network.ports import Target
from hutch.host.wiring import Host
from hutch.server.previews.headers import request_head, response_headers, wants_websocket
from hutch.server.previews.pages import page
from hutch.server.previews.tunnel import tunnel
from hutch.server.previews.upstream import BadResponse, Head, Pool, Upstream

_POOLS = PerComputer(lambda _: Pool())
_BROKEN = (BadResponse, GuestLost, HutchError)
_SMALL_BODY_BYTES = 65_536
"""One that has already arrived goes to the app in one piece with the head."""


async def intercept(host: Host, request: web.BaseRequest) -> web.StreamResponse | None:
    """The response, or None if the request is not for a preview."""
    name = request.headers.get("Host", "").lower().partition(":")[0].rstrip(".")
    if (label := name.removesuffix(f".{host.ports.domain.lower()}")) == name:
        return None
    try:
        host.status.check_open()
    except HostUnavailableError:
        return page(request, 503, "The host is stopping", "This preview works again once it has started.", waits=True)
    if (target := host.ports.find(label)) is None:
        return page(request, 404, "There is no such preview", "It has expired or been revoked. Ask for a new link.")
    return await serve(host, request, target, host.ports.backend_of(target.computer, target.port))


async def serve(
    host: Host, request: web.BaseRequest, target: Target, backend_id: str | None, shown_host: str | None = None
) -> web.StreamResponse:
    """Pass on a request that may reach `target`. `shown_host` is the Host for the app, if not `localhost:PORT`."""
    if request.method == "CONNECT":
        return page(request, 405, "A preview is not a tunnel", "Send HTTP requests, or open a WebSocket.")
    visit = _Visit(request, target, shown_host)
    try:
        with host.ports.visit(target, visit.cut):
            return await visit.serve(backend_id)
    except ComputerPortLimitError as error:
        return page(request, 503, "Too many connections", error.message, waits=True)


class _Streamed(web.StreamResponse):
    """A response whose headers go out as the app wrote them."""

    untyped = False
    """aiohttp calls a body with no type `application/octet-stream`, which a browser saves where it would show it."""
    is_ascii = True
    """aiohttp writes headers only in UTF-8, and the app's may be in Latin-1."""

    async def _write_headers(self) -> None:
        if self.untyped:
            self.headers.popall("Content-Type", None)
        if self.is_ascii:
            await super()._write_headers()
        elif (request := self._req) is not None and request.transport:
            status = f"HTTP/{request.version.major}.{request.version.minor} {self.status} {self.reason}"
            lines = [status, *(f"{name}: {value}" for name, value in self.headers.items()), "", ""]
            request.transport.write("\r\n".join(lines).encode(errors="surrogateescape"))


class _Whole(_Streamed, web.Response):
    """Its head and body go out in one write."""


class _Visit:
    """One request, from its head to the end of its response."""

    def __init__(self, request: web.BaseRequest, target: Target, shown_host: str | None) -> None:
        self._shown_host = shown_host
        self._request, self._computer, self._port = request, target.computer, target.port
        self._pool = _POOLS[target.computer]
        self._upstream: Upstream | None = None
        self._upload: asyncio.Task[bool] | None = None
        self._is_cut = False

    def cut(self) -> None:
        """Also how a visitor learns that a response which has begun will not be whole."""
        self._is_cut = True
        self._hang_up()
        if self._request.transport:
            self._request.transport.abort()

    def _hang_up(self) -> None:
        if self._upload:
            self._upload.cancel()
        if self._upstream:
            self._upstream.exchange.close()

    async def serve(self, backend_id: str | None) -> web.StreamResponse:
        request, port = self._request, self._port
        if backend_id is None:
            advice = f"The process that served it has ended. Start one with port {port} again, or expose the port."
            return page(request, 503, f"Nothing is running on port {port}", advice, waits=True)
        # A sleeping Computer has no server, so waking it would not help.
        if (guest := self._computer.guests.get(backend_id)) is None:
            advice = f"Its processes have ended, and its files are kept. Start the server on port {port} again."
            return page(request, 502, "The Computer is asleep", advice, waits=True)
        if guest.paused:
            return page(request, 503, "The Computer is paused", "This preview works again once it resumes.", waits=True)
        try:
            return await self._answer(*await self._ask(await guest.link()))
        except NotFoundError:
            advice = "The server may still be starting. If it has started, check which port its log names."
            return page(request, 502, f"Nothing is listening on port {port} yet", advice, waits=True)
        except BackendUnavailableError:
            advice = "The machine that it runs on is not connected to the host."
            return page(request, 503, f"The server on port {port} cannot be reached", advice, waits=True)
        except _BROKEN as error:
            cause = error if isinstance(error, BadResponse) else "was cut off before it had answered"
            return page(request, 502, f"The server on port {port} {cause}", "Its log may say why.")
        finally:
            self._hang_up()

    async def _ask(self, link: Link) -> tuple[Upstream, Head]:
        request, head = self._request, request_head(self._request, self._port, self._shown_host)
        has_body = request.body_exists and not wants_websocket(request)
        # The server may have just closed an idle connection, so only a request that can be sent again risks one.
        idle = self._upstream = self._pool.take(link, self._port)
        if idle and request.method in ("GET", "HEAD", "OPTIONS") and not has_body:
            with contextlib.suppress(*_BROKEN):
                await idle.exchange.send(head)
                if (answer := await idle.head(request.method)).status != 408:
                    return idle, answer
        if self._is_cut:
            raise GuestLost("the preview has ended")
        if has_body and request.content.is_eof() and 0 < (request.content_length or 0) <= _SMALL_BODY_BYTES:
            head, has_body = head + request.content.read_nowait(), False
        upstream = self._upstream = Upstream(link, self._port, head)
        if idle:  # A server that takes one connection at a time would otherwise not get to the new one.
            idle.exchange.close()
        if has_body:
            self._upload = asyncio.create_task(self._send_body(upstream))
        return upstream, await upstream.head(request.method)

    async def _send_body(self, upstream: Upstream) -> bool:
        """Runs beside the response, which may begin before the request has ended. Says whether all was sent."""
        request, send = self._request, upstream.exchange.send
        chunked = request.content_length is None
        try:
            if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            async for data in request.content.iter_any():
                await send(b"%x\r\n%b\r\n" % (len(data), data) if chunked else data)
            if chunked:
                await send(b"0\r\n\r\n")
        except _BROKEN:  # Whoever reads the response is told too.
            return False
        except Exception:  # The visitor's body broke off, and the app must not take it for a whole one.
            self.cut()
            return False
        return True

    async def _answer(self, upstream: Upstream, head: Head) -> web.StreamResponse:
        request = self._request
        if head.status == 101 and not wants_websocket(request):
            raise BadResponse("switched protocols unasked")
        headers = response_headers(request, head.headers, self._port)
        whole = head.status != 101 and head.length is not None and head.length <= upstream.buffered
        response = (_Whole if whole else _Streamed)(status=head.status, reason=head.reason, headers=headers)
        response.untyped, response.is_ascii = "Content-Type" not in headers, head.is_ascii
        if isinstance(response, _Whole):
            response.body = await upstream.read(head.length) if head.length else None
            self._reuse(upstream, head)
            return response
        if head.length is None and request.version < (1, 1):
            response.force_close()
        try:
            if head.status == 101:
                response.headers.update({"Connection": "Upgrade", "Upgrade": "websocket"})
                await tunnel(request, response, upstream)
            else:
                await response.prepare(request)
                async for data in upstream.body(head):
                    await response.write(data)
                self._reuse(upstream, head)
                await response.write_eof()
        except (*_BROKEN, OSError):
            self.cut()
        except asyncio.CancelledError:
            self.cut()
            raise
        return response

    def _reuse(self, upstream: Upstream, head: Head) -> None:
        upload = self._upload
        sent = upload is None or (upload.done() and not upload.cancelled() and upload.result())
        if sent and head.keeps_alive and (head.chunked or head.length is not None) and not upstream.buffered:
            self._pool.put(upstream)
            self._upstream = None
