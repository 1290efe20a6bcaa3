"""From an HTTP request to an operation of the table, its input and who asks for it."""

from collections.abc import AsyncIterator, Callable
from typing import Any
from urllib.parse import parse_qs

from aiohttp import web
from aiohttp.http import HttpProcessingError

from hutch.contract.catalog import capabilities
from hutch.contract.errors import HutchError, InvalidRequestError, NotFoundError
from hutch.contract.leases import LEASE_HEADER, Lease
from hutch.contract.limits import MAX_REQUEST_BYTES
from hutch.contract.operation import Operation
from hutch.contract.seam import Carried
from hutch.contract.shape import RequestId, convert, decode, encode
from hutch.contract.table import OPERATIONS
from hutch.host.core.errors import logged_fault
from hutch.host.core.request import OWNER, Request
from hutch.host.wiring import Host
from hutch.server import console, openapi, previews, replies, tickets
from hutch.server.access import Authenticator, presented

_Route = tuple[Operation, Any]
"""An operation, and the shape of what this route takes."""
_DOCUMENTS: dict[str, Callable[[], Any]] = {"/openapi.json": openapi.document, "/v1/capabilities": capabilities}


def _routes() -> dict[str, dict[str, _Route]]:
    routes: dict[str, dict[str, _Route]] = {path: {} for path in ("/healthz", *_DOCUMENTS)}
    for operation in OPERATIONS.values():
        routes.setdefault(operation.path, {})[operation.method] = operation, operation.input
        if operation.carries:
            routes[operation.carriage_path] = {"POST": (operation, operation.carried_input)}
    return routes


_ROUTES = _routes()


async def answer(host: Host, authenticator: Authenticator | None, http: web.BaseRequest) -> web.StreamResponse:
    """`authenticator` is None on the unix socket, which only the home's owner can reach."""
    try:
        if authenticator:
            for intercept in (previews.intercept, console.intercept):
                if (response := await intercept(host, http)) is not None:
                    return response
        return await _answer(host, authenticator, http)
    except HutchError as error:
        return replies.failure(error)
    except ConnectionError:  # The client has gone.
        return web.Response(status=499)
    except Exception:
        return replies.failure(logged_fault("a request", host.home.path))


async def _answer(host: Host, authenticator: Authenticator | None, http: web.BaseRequest) -> web.StreamResponse:
    path, name = _template(http.path)
    if path == "/healthz" and http.method == "GET":
        return replies.whole({"ok": True})
    if authenticator and path.startswith(tickets.PATH) and http.method == "GET":
        token, operation, name, asked = authenticator.tickets.redeem(path)
        return await _perform(host, http, operation, Request(authenticator.admit(http, token), name), asked)
    principal = authenticator.admit(http) if authenticator else OWNER
    if path in _DOCUMENTS and http.method == "GET":
        return replies.whole(_DOCUMENTS[path]())
    if path not in _ROUTES:
        raise NotFoundError(f"There is no route {http.path[:200]!r}. GET /openapi.json lists them.")
    if http.method not in _ROUTES[path]:
        allowed = ", ".join(_ROUTES[path]) or "GET"
        return replies.failure(InvalidRequestError(f"This route takes {allowed}."), 405, {"Allow": allowed})
    operation, shape = _ROUTES[path][http.method]
    request = Request(principal, name, _idempotency_key(http), lease=_lease(http))
    if operation.mode == "upload":
        request.body = _body(http)
    asked = _from_url(http, shape) if operation.input_in_url else decode(await _json(http, operation) or b"{}", shape)
    if isinstance(asked, Carried):
        asked, request.carriage = asked.input, asked.carriage
    if authenticator and operation.mode == "download" and http.headers.get("Prefer") == tickets.PREFERENCE:
        ticket = tickets.Ticket(presented(http), operation, name, asked)
        return replies.whole({"path": authenticator.tickets.issue(ticket)})
    return await _perform(host, http, operation, request, asked)


async def _perform(
    host: Host, http: web.BaseRequest, operation: Operation, request: Request, asked: Any
) -> web.StreamResponse:
    with host.tokens.cut_off_when_revoked(request.principal):
        return await replies.perform(host, http, operation, request, asked)


def _template(path: str) -> tuple[str, str]:
    """A path as the table writes it, and the Computer's name in it."""
    if not path.startswith("/v1/computers/"):
        return path, ""
    name, slash, rest = path.removeprefix("/v1/computers/").partition("/")
    return f"/v1/computers/{{name}}{slash}{rest}", name


def _idempotency_key(http: web.BaseRequest) -> str | None:
    if (key := http.headers.get("Idempotency-Key")) is None:
        return None
    try:
        convert(key, RequestId)
    except InvalidRequestError:
        raise InvalidRequestError("`Idempotency-Key` must be a UUIDv7. Mint one for each invocation.") from None
    return key.lower()


def _lease(http: web.BaseRequest) -> Lease | None:
    if (text := http.headers.get(LEASE_HEADER)) is None:
        return None
    try:
        return convert({"id": text.removesuffix(" locked"), "locked": text.endswith(" locked")}, Lease, from_text=True)
    except InvalidRequestError:
        raise InvalidRequestError(f"`{LEASE_HEADER}` must be a random whole number below 2^53.") from None


def _from_url(http: web.BaseRequest, shape: type[Any]) -> Any:
    try:
        values = parse_qs(http.rel_url.raw_query_string, keep_blank_values=True, errors="strict")
        encode(values)
    except (UnicodeError, InvalidRequestError):
        raise InvalidRequestError("The URL's query is not UTF-8. Percent-encode the UTF-8 of each value.") from None
    if repeated := [key for key, given in values.items() if len(given) > 1]:
        raise InvalidRequestError(f"`{repeated[0][:64]}` is in the URL twice. Give it once.")
    return convert({key: given[0] for key, given in values.items()}, shape, from_text=True)


async def _json(http: web.BaseRequest, operation: Operation) -> bytes:
    data, length = bytearray(), http.content_length or 0
    if length <= MAX_REQUEST_BYTES:
        if length and http.content.is_eof() and "Content-Encoding" not in http.headers:  # It came with its head.
            return http.content.read_nowait()
        async for piece in _body(http):
            data += piece
            if len(data) > MAX_REQUEST_BYTES:
                break
        else:
            return bytes(data)
    raise operation.too_large(
        f"The request's body is larger than {MAX_REQUEST_BYTES} bytes. Send large content as an upload."
    )


async def _body(http: web.BaseRequest) -> AsyncIterator[bytes]:
    if http.headers.get("Content-Encoding", "identity") != "identity":
        raise InvalidRequestError("Send the body without a `Content-Encoding`.")
    async for piece in body_pieces(http):
        yield piece


async def body_pieces(http: web.BaseRequest) -> AsyncIterator[bytes]:
    if http.headers.get("Expect", "").lower() == "100-continue" and http.transport:
        http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    try:
        while piece := await http.content.readany():
            yield piece
    except (web.RequestPayloadError, HttpProcessingError):
        raise InvalidRequestError("The request's body was cut off or malformed. Send it again.") from None
