"""What a preview changes in a request and in its response.

To the app, a request looks as if a browser inside the Computer had asked `localhost:PORT`. That passes the Host and
Origin checks of development servers with no setting. No `X-Forwarded-Host` is sent, because frameworks that trust it
would then see a host that differs from the Origin.
"""

import re

from aiohttp import web
from multidict import CIMultiDict, MultiMapping

_HOP_BY_HOP = frozenset(
    "connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding "  # noqa: SIM905
    "upgrade".split()
)
_REPLACED = frozenset({"host", "content-length", "expect", "forwarded", "x-forwarded-host", "x-forwarded-proto"})
_NAMES_A_URL = frozenset({"location", "content-location", "access-control-allow-origin"})
_LOOPBACK = re.compile(r"(?:http:)?//(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1?\])(?::(\d+))?(?=[/?#]|\Z)", re.I)
_COOKIE_DOMAIN = re.compile(r";[ \t]*domain[ \t]*=[^;]*", re.I)


def _for_this_hop(headers: MultiMapping[str]) -> frozenset[str]:
    if "Connection" not in headers:
        return _HOP_BY_HOP
    named = ",".join(headers.getall("Connection")).lower().split(",")
    return _HOP_BY_HOP.union(map(str.strip, named))


def wants_websocket(request: web.BaseRequest) -> bool:
    return request.message.upgrade and request.headers.get("Upgrade", "").lower() == "websocket"


def request_head(request: web.BaseRequest, port: int, shown_host: str | None = None) -> bytes:
    """The request line and headers for the app. A body of unknown length is then to be sent in chunks."""
    target = request.raw_path if request.raw_path.startswith(("/", "*")) else request.rel_url.raw_path_qs or "/"
    lines = [f"{request.method} {target} HTTP/1.1", f"Host: {shown_host or f'localhost:{port}'}"]
    dropped, host = _for_this_hop(request.headers), request.host.lower()
    for name, value in request.headers.items():
        if (lower := name.lower()) in dropped or lower in _REPLACED:
            continue
        shown = value
        if lower in ("origin", "referer"):  # Another site's stays as it is, so that the app can refuse it.
            authority, slash, rest = value.partition("://")[2].partition("/")
            if authority.lower() == host:
                shown = f"http://localhost:{port}{slash}{rest}"
        lines.append(f"{name}: {shown}")
    if wants_websocket(request):
        lines += ["Connection: Upgrade", "Upgrade: websocket"]
    elif request.content_length is not None:
        lines.append(f"Content-Length: {request.content_length}")
    elif request.body_exists:
        lines.append("Transfer-Encoding: chunked")
    return "\r\n".join([*lines, "", ""]).encode(errors="surrogateescape")


def response_headers(request: web.BaseRequest, headers: CIMultiDict[str], port: int) -> CIMultiDict[str]:
    """The app's headers, for the visitor."""
    dropped = _for_this_hop(headers)
    shown: CIMultiDict[str] = CIMultiDict()
    for name, value in headers.items():
        if (lower := name.lower()) in dropped:
            continue
        if lower in _NAMES_A_URL and (own := _LOOPBACK.match(value)) and (own[1] or "80") == str(port):
            scheme = "https" if request.headers.get("X-Forwarded-Proto") == "https" else request.scheme
            shown.add(name, f"{scheme}://{request.host}{value[own.end() :]}")
        elif lower == "set-cookie":  # With a domain it would be refused, or else be sent to other previews.
            shown.add(name, _COOKIE_DOMAIN.sub("", value))
        else:
            shown.add(name, value)
    shown.setdefault("Referrer-Policy", "same-origin")  # The origin is the secret, so a link must not give it away.
    return shown
