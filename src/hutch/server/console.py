"""The console's page and assets. They are the same for everyone, and the page asks the API for all that it shows."""

import functools
import hashlib
import ipaddress
import re
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from hutch.contract.errors import ForbiddenError
from hutch.host.wiring import Host

_FOLDER = Path(__file__).with_name("console_assets")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9.-]+))(?::[0-9]+)?")

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "connect-src 'self'",
    "img-src 'self' blob:",
    "style-src 'self' 'unsafe-inline'",  # xterm.js makes style elements and attributes.
    "require-trusted-types-for 'script'",  # With no policy allowed, the browser turns no string into markup.
    "trusted-types 'none'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
)
_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cross-Origin-Opener-Policy": "same-origin",  # A preview that opens the console keeps no handle on its window.
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # Under `no-referrer` an upload would be sent with `Origin: null`.
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class _Asset(NamedTuple):
    body: bytes
    type: str
    tag: str


@functools.cache
def _assets() -> dict[str, _Asset]:
    """By their path in a URL. A request only ever picks from these, and never names a file."""
    assets = {}
    for file in _FOLDER.rglob("*"):
        if file.suffix in _TYPES:
            body = file.read_bytes()
            path = "/" if file.name == "index.html" else f"/console/{file.relative_to(_FOLDER)}"
            assets[path] = _Asset(body, _TYPES[file.suffix], f'"{hashlib.sha256(body).hexdigest()[:20]}"')
    return assets


def _is_own(host: str, preview_domain: str) -> bool:
    """Any other name may be a stranger's that points here for now, and whose own pages would share the origin."""
    if not (found := _AUTHORITY.fullmatch(host)):
        return False
    name = found[1] or found[2]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name in ("localhost", preview_domain.lower())
    return True


async def intercept(host: Host, request: web.BaseRequest) -> web.StreamResponse | None:
    """The response, or None if the request is not for the console."""
    if request.method not in ("GET", "HEAD") or not (request.path == "/" or request.path.startswith("/console/")):
        return None
    authority, origin = request.headers.get("Host", "").lower(), request.headers.get("Origin")
    if not (request.secure or _is_own(authority, host.ports.domain)):  # With TLS, the certificate decides.
        raise ForbiddenError(
            "The console is not served under this name. Open it by the host's IP address, as localhost, or by the "
            "name that `hutch serve --preview-domain` was given."
        )
    if origin is not None and origin.partition("://")[2].lower() != authority:
        raise ForbiddenError("Pages of another origin may not load the console.")
    if (asset := _assets().get(request.path)) is None:
        return web.Response(status=404, headers=_HEADERS, text="The console has no such file.\n")
    headers = _HEADERS | {"ETag": asset.tag}
    if request.headers.get("If-None-Match") == asset.tag:
        return web.Response(status=304, headers=headers)
    return web.Response(body=asset.body, content_type=asset.type, charset="utf-8", headers=headers)
