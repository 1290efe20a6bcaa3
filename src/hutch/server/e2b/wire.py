"""How E2B's requests, replies and errors travel: as JSON, as a stream, or by Connect, the RPC of its guest daemon."""

import asyncio
import contextlib
import datetime
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from hutch.contract.errors import HutchError, InvalidRequestError
from hutch.contract.limits import MAX_REQUEST_BYTES
from hutch.contract.shape import convert, decode
from hutch.server.routes import body_pieces

T = TypeVar("T")
Routes = Mapping[str, Callable[..., Awaitable[web.StreamResponse]]]
"""By `METHOD /path`. A handler gets the request, and then what stood for each `*` of its path."""

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_RPC_CODES = {
    400: "invalid_argument", 401: "unauthenticated", 403: "permission_denied", 404: "not_found",
    409: "failed_precondition", 413: "invalid_argument", 429: "resource_exhausted", 502: "unavailable",
    503: "unavailable", 507: "resource_exhausted",
}  # fmt: skip
_KEEPALIVE_SECONDS = 30
_LAST_MESSAGE = 2
_PIECE_BYTES = 1024 * 1024


class Message(msgspec.Struct, rename="camel", kw_only=True):
    """What an SDK sends. Unknown keys are passed over."""


class Failure(Exception):
    """An error that Hutch's own have no class for. `code` is Connect's word for it."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.code = status, message, code or _RPC_CODES.get(status, "internal")

    @staticmethod
    def of(error: "Failure | HutchError") -> "Failure":
        if isinstance(error, Failure):
            return error
        # The SDKs send a request again after a 502 or a 503, which neither of these may invite.
        status = 500 if error.code == "outcome_unknown" else 400 if error.details.get("badPlan") else error.status
        return Failure(status, error.message)


class NotRunning(Failure):
    """The SDKs know this by its status, and by the words `was not found`."""

    def __init__(self, sandbox_id: str) -> None:
        cause = "the sandbox was killed or reached its end of life, or it is paused"
        super().__init__(502, f"{sandbox_id[:64]} was not found: {cause}.")


def reply(value: Any = None, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    if value is None:
        return web.Response(status=204)
    body = msgspec.json.encode(value)
    return web.Response(
        body=body, status=status, content_type="application/json", headers={**_HEADERS, **(headers or {})}
    )


def failure_reply(http: web.BaseRequest, failure: Failure) -> web.Response:
    is_rpc = http.path.startswith(("/process.", "/filesystem.")) and not isinstance(failure, NotRunning)
    return reply({"code": failure.code if is_rpc else failure.status, "message": failure.message}, failure.status)


def time_text(ms: int) -> str:
    """A guest can give a file any time, and RFC 3339 has four digits for the year."""
    moment = datetime.datetime.fromtimestamp(min(max(ms, 0) / 1000, 253_402_300_799), datetime.UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def query(http: web.BaseRequest, shape: type[T]) -> T:
    return convert({key: ",".join(http.query.getall(key)) for key in http.query}, shape, from_text=True)


def page(
    items: Sequence[Any], limit: int, token_of: Callable[[Any], object], show: Callable[[Any], Any]
) -> web.Response:
    """`items` are all that come after the request's `nextToken`."""
    more = {"X-Next-Token": str(token_of(items[limit - 1]))} if len(items) > limit else None
    return reply([show(item) for item in items[:limit]], headers=more)


async def content(http: web.BaseRequest) -> AsyncIterator[bytes]:
    """The body, unzipped if it says that it is."""
    if (encoding := http.headers.get("Content-Encoding", "identity")) not in ("identity", "gzip"):
        raise InvalidRequestError("Send the body with no `Content-Encoding`, or with gzip.")
    unzip = zlib.decompressobj(wbits=31)
    async for piece in body_pieces(http):
        if encoding == "identity":
            yield piece
            continue
        rest = piece
        while rest:
            if unzip.eof:  # gzip may have several members, end to end.
                unzip = zlib.decompressobj(wbits=31)
            try:
                yield unzip.decompress(rest, _PIECE_BYTES)
            except zlib.error:
                raise InvalidRequestError("The body is not gzip, though its `Content-Encoding` says so.") from None
            rest = unzip.unused_data if unzip.eof else unzip.unconsumed_tail
    if encoding == "gzip" and not unzip.eof:
        raise InvalidRequestError("The body's gzip ends early. Send it again.")


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise InvalidRequestError(f"The request is larger than {MAX_REQUEST_BYTES} bytes. Put the data in a file.")


async def read(http: web.BaseRequest, shape: type[T]) -> T:
    data = bytearray()
    async for piece in content(http):
        data += piece
        _check_size(len(data))
    return decode(bytes(data) or b"{}", shape)


async def messages(http: web.BaseRequest, shape: type[T]) -> AsyncIterator[T]:
    """Those of a Connect stream. Each is a flag byte, a length in four, and JSON."""
    if http.content_type != "application/connect+json":
        raise Failure(415, "Send Connect's JSON, as application/connect+json.", "unimplemented")
    data = bytearray()
    async for piece in content(http):
        data += piece
        while len(data) >= 5:
            _check_size(size := int.from_bytes(data[1:5]))
            if len(data) < 5 + size:
                break
            message = bytes(data[5 : 5 + size])
            del data[: 5 + size]
            yield decode(message, shape)
    if data:
        raise InvalidRequestError("The request's last message was cut off. Send it again.")


async def only_message(http: web.BaseRequest, shape: type[T]) -> T:
    found: list[T] = []
    async for message in messages(http, shape):
        if found:
            break
        found.append(message)
    if not found:
        raise InvalidRequestError("The request has no message.")
    return found[0]


def _envelope(value: Any, flag: int = 0) -> bytes:
    data = msgspec.json.encode(value)
    return bytes([flag]) + len(data).to_bytes(4) + data


async def stream(
    http: web.BaseRequest, content_type: str, pieces: AsyncGenerator[bytes, None], keepalive: bytes = b"",
    keepalive_seconds: float = _KEEPALIVE_SECONDS,
) -> web.StreamResponse:  # fmt: skip
    """The head waits for the first piece, so that an early error has its status. A later one cuts the connection.

    That is also how the interpreter's SDKs learn that a sandbox has gone under a cell.
    """
    response = web.StreamResponse(headers={**_HEADERS, "Content-Type": content_type})

    async def keep_alive() -> None:
        with contextlib.suppress(ConnectionError):
            while keepalive:
                await asyncio.sleep(keepalive_seconds)
                if response.prepared:
                    await response.write(keepalive)

    beating = asyncio.create_task(keep_alive())
    try:
        async with contextlib.aclosing(pieces):
            async for piece in pieces:
                await response.prepare(http)
                await response.write(piece)
    except Exception:
        if response.prepared and http.transport:
            http.transport.close()
        raise
    finally:
        beating.cancel()
    return response


async def rpc_stream(
    http: web.BaseRequest, events: AsyncGenerator[Any, None], keepalive: object = None
) -> web.StreamResponse:
    async def envelopes() -> AsyncGenerator[bytes, None]:
        last: dict[str, Any] = {}
        try:
            async with contextlib.aclosing(events):
                async for event in events:
                    yield _envelope(event)
        except (Failure, HutchError) as error:
            last["error"] = {"code": Failure.of(error).code, "message": error.message}
        yield _envelope(last, _LAST_MESSAGE)

    return await stream(http, "application/connect+json", envelopes(), _envelope(keepalive) if keepalive else b"")


def timeout_ms(http: web.BaseRequest) -> int | None:
    text = http.headers.get("Connect-Timeout-Ms", "")
    return (int(text) or None) if text.isdecimal() and len(text) <= 10 else None
