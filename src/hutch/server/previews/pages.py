"""The pages that a preview shows when it cannot show the app."""

import html

from aiohttp import web

_STYLE = (
    ":root{color-scheme:light dark}body{font:17px/1.5 system-ui,sans-serif;max-width:36rem;margin:18vh auto;"
    "padding:0 1.5rem}h1{font-size:1.5rem;line-height:1.25}small{opacity:.7}"
)
_RETRY_SECONDS = 2


def page(request: web.BaseRequest, status: int, title: str, advice: str, *, waits: bool = False) -> web.Response:
    """HTML for a browser and text for anything else. A page that `waits` reloads itself until the app is there."""
    headers = {
        "Cache-Control": "no-store",
        "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'",
        "X-Content-Type-Options": "nosniff",
    }
    if waits:
        headers["Retry-After"] = str(_RETRY_SECONDS)
    if "text/html" not in request.headers.get("Accept", ""):
        return web.Response(status=status, headers=headers, text=f"{title}. {advice}\n")
    reloads = waits and request.method == "GET"  # A reload would turn a form's POST into a GET.
    text = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        + (f'<meta http-equiv="refresh" content="{_RETRY_SECONDS}">' if reloads else "")
        + f"<title>{html.escape(title)}</title><style>{_STYLE}</style>"
        + f"<h1>{html.escape(title)}</h1><p>{html.escape(advice)}</p>"
        + f"<p><small>Hutch preview{'. This page reloads by itself.' if reloads else ''}</small></p></html>"
    )
    return web.Response(status=status, headers=headers, text=text, content_type="text/html")
