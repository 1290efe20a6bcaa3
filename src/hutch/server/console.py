"""The console's page and assets."""

from aiohttp import web

from hutch.host.core import Core


async def intercept(core: Core, request: web.BaseRequest) -> web.StreamResponse | None:
    return None
