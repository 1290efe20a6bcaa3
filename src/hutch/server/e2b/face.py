"""From a request to its route, past the credential that the route needs.

| routes                           | need                                                                       |
|----------------------------------|----------------------------------------------------------------------------|
| the REST API                     | the home's key                                                             |
| commands, files and watches      | the sandbox's access token, or for /files a signature made with it         |
| the code interpreter             | that token. For /contexts, where the SDKs send none, its traffic token too |
| any other port of a sandbox      | its id, and its traffic token too if it allows no public traffic           |
| a volume's content               | the volume's token                                                         |
| a build's upload                 | the signature in the URL that the API gave for it                          |
"""

import base64
import contextlib
import hashlib
import re
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from urllib.parse import unquote

from aiohttp import BasicAuth, web

from hutch.contract.errors import (
    ComputerNotFoundError,
    ForbiddenError,
    HutchError,
    NotFoundError,
    UnauthorizedError,
)
from hutch.contract.ports import MAX_PREVIEW_TTL_MS
from hutch.host.core.errors import logged_fault
from hutch.host.network.ports import Target
from hutch.host.wiring import Host
from hutch.server import previews
from hutch.server.e2b import wire
from hutch.server.e2b.api import SandboxApi
from hutch.server.e2b.builds import Builds
from hutch.server.e2b.catalog import Catalog
from hutch.server.e2b.files import Files
from hutch.server.e2b.interpreter import Interpreter
from hutch.server.e2b.metrics import Metrics
from hutch.server.e2b.operations import Operations, same
from hutch.server.e2b.processes import Processes
from hutch.server.e2b.sandboxes import Sandbox, Sandboxes
from hutch.server.e2b.secrets import Secrets
from hutch.server.e2b.snapshots import Snapshots
from hutch.server.e2b.templates import Templates
from hutch.server.e2b.views import Views
from hutch.server.e2b.volumes import Volumes
from hutch.server.e2b.watches import Watches
from hutch.server.e2b.wire import Failure, NotRunning

_DAEMON_PORT, _INTERPRETER_PORT = 49983, 49999
_PORT_HOST = re.compile(r"([0-9]{1,5})-([a-z0-9]+)\.localhost\.?(?::[0-9]+)?")
_OLD_PYTHON_SDK = re.compile(r"e2b-python-sdk/(1\.|2\.[12]?[0-9]\.|2\.3[0-8]\.)")
"""Those whose interpreter package is from before E2B_SANDBOX_URL."""
_Handler = Callable[..., Awaitable[web.StreamResponse]]


class _Router:
    def __init__(self, *tables: wire.Routes) -> None:
        routes = {route: handler for table in tables for route, handler in table.items()}
        self._exact = {route: handler for route, handler in routes.items() if "*" not in route}
        self._patterns = [
            (re.compile(re.escape(route).replace(r"\*", "([^/]+)")), handler)
            for route, handler in routes.items()
            if "*" in route
        ]

    def find(self, http: web.BaseRequest) -> tuple[_Handler, list[str]] | None:
        route = f"{http.method} {http.rel_url.raw_path}"
        if route in self._exact:
            return self._exact[route], []
        found = ((handler, pattern.fullmatch(route)) for pattern, handler in self._patterns)
        return next(((handler, list(map(unquote, match.groups()))) for handler, match in found if match), None)


def _no_route(http: web.BaseRequest) -> NotFoundError:
    return NotFoundError(f"Hutch does not serve {http.method} {http.path[:200]} of E2B's protocol.")


def _finds_names_under_localhost() -> bool:
    """glibc does by way of systemd, and otherwise only if the name server happens to."""
    for path, signs in ("/etc/nsswitch.conf", r"^hosts:.*(myhostname|resolve)"), ("/etc/resolv.conf", r"127\.0\.0\.53"):
        with contextlib.suppress(OSError):
            if re.search(signs, Path(path).read_text("latin-1"), re.MULTILINE):
                return True
    return False


def _addressee(http: web.BaseRequest) -> tuple[int, str] | None:
    """The port and the sandbox that the URL names."""
    names = [http.headers.get("Host", "").lower()]
    with contextlib.suppress(ValueError):
        names.append(BasicAuth.decode(http.headers.get("Authorization", "")).login)
    return next(((int(found[1]), found[2]) for name in names if (found := _PORT_HOST.fullmatch(name))), None)


def _signature(http: web.BaseRequest, token: str) -> str:
    query, operation = http.query, "read" if http.method == "GET" else "write"
    parts = [
        query.get("path", ""),
        operation,
        query.get("username", ""),
        token,
        *query.getall("signature_expiration", []),
    ]
    digest = hashlib.sha256(":".join(parts).encode(errors="replace")).digest()
    return "v1_" + base64.b64encode(digest).decode().rstrip("=")


class Face:
    def __init__(self, host: Host, key: str, port: int, ceiling: Sequence[str]) -> None:
        self._host, self._key, self._port = host, key, port
        operations = Operations(host, key)
        self._sandboxes, templates = Sandboxes(operations, ceiling), Templates(operations)
        self._volumes, watches = Volumes(operations), Watches(host.tasks)
        secrets, builds = Secrets(operations), Builds(operations, self._sandboxes, templates)
        views = Views(host, self._domain_for)
        self._api = _Router(
            SandboxApi(self._sandboxes, templates, secrets, views, host.clock).routes,
            Metrics(host, self._sandboxes, views).routes,
            Snapshots(operations, self._sandboxes, templates, views).routes,
            Catalog(templates, builds).routes, self._volumes.routes, secrets.routes, builds.routes,
        )  # fmt: skip
        self._signed = _Router(builds.signed_routes)
        self._volume_content = _Router(self._volumes.content_routes)
        self._daemon = _Router(Processes(host.tasks).routes, Files(watches).routes, watches.routes)
        self._interpreter = _Router(Interpreter(host.tasks).routes)
        self._names_resolve = _finds_names_under_localhost()

    async def recover(self) -> None:
        await self._sandboxes.discard_unfinished()
        await self._volumes.discard_computers()

    def variables(self) -> dict[str, str]:
        url = f"http://127.0.0.1:{self._port}"
        urls = dict.fromkeys(("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"), url)
        return {"E2B_API_KEY": self._key, "E2B_DOMAIN": f"localhost:{self._port}", **urls}

    async def narrow(self, ceiling: Sequence[str]) -> None:
        """Hold every sandbox to what the host's owner allows now."""
        self._sandboxes.ceiling = ceiling
        for sandbox in self._sandboxes.all():
            with contextlib.suppress(ComputerNotFoundError):
                await self._sandboxes.hold_to_ceiling(sandbox)

    def _domain_for(self, http: web.BaseRequest) -> str:
        """An SDK puts `https://PORT-ID.` before this.

        An old interpreter package goes nowhere else. Where it could not look such a name up, an `@` makes the name
        the URL's user, and leaves `localhost` as its host.
        """
        if not self._names_resolve and _OLD_PYTHON_SDK.match(http.headers.get("User-Agent", "")):
            return f"localhost@localhost:{self._port}"
        return f"localhost:{self._port}"

    async def answer(self, http: web.BaseRequest) -> web.StreamResponse:
        try:
            self._host.status.check_open()
            with self._host.status.in_use():
                return await self._route(http)
        except (Failure, HutchError) as error:
            return wire.failure_reply(http, Failure.of(error))
        except ConnectionError:  # The client has gone.
            return web.Response(status=499)
        except Exception:
            message = logged_fault("a request of E2B's protocol", self._host.home.path).message
            return wire.failure_reply(http, Failure(500, message))

    async def _route(self, http: web.BaseRequest) -> web.StreamResponse:
        port, sandbox_id = _addressee(http) or (None, http.headers.get("E2b-Sandbox-Id"))
        if (
            port is None
            and sandbox_id
            and re.fullmatch("[0-9]{1,5}", given := http.headers.get("E2b-Sandbox-Port", ""))
        ):
            port = int(given)
        if sandbox_id and port not in (None, _DAEMON_PORT, _INTERPRETER_PORT):
            return await self._visit(http, sandbox_id, port or 0)
        if http.path == "/health" or self._daemon.find(http) or self._interpreter.find(http):
            return await self._inside(http, sandbox_id)
        if found := self._signed.find(http):
            return await found[0](http, *found[1])
        if found := self._volume_content.find(http):
            if not self._volumes.admits(found[1][0], http.headers.get("Authorization")):
                raise UnauthorizedError("Send the volume's token, as `Authorization: Bearer TOKEN`.")
        elif not same(http.headers.get("X-API-KEY"), self._key):
            raise UnauthorizedError("Send this home's key as `X-API-KEY`. `hutch e2b env` prints it.")
        elif not (found := self._api.find(http)):
            raise _no_route(http)
        return await found[0](http, *found[1])

    def _admits(self, http: web.BaseRequest, sandbox: Sandbox) -> bool:
        if same(http.headers.get("X-Access-Token"), sandbox.access_token):
            return True
        if http.path == "/files":
            return same(http.query.get("signature", "").replace(" ", "+"), _signature(http, sandbox.access_token))
        is_traffic = same(http.headers.get("E2B-Traffic-Access-Token"), sandbox.traffic_token)
        return is_traffic and http.path.startswith(("/contexts", "/health"))

    async def _inside(self, http: web.BaseRequest, sandbox_id: str | None) -> web.StreamResponse:
        """A signed URL names no sandbox, nor do some requests of older SDKs. Then the credential finds it."""
        if sandbox_id and not self._sandboxes.find(sandbox_id):
            raise NotRunning(sandbox_id)
        candidates = [self._sandboxes.get(sandbox_id)] if sandbox_id else self._sandboxes.all()
        if not (sandbox := next((it for it in candidates if self._admits(http, it)), None)):
            raise UnauthorizedError("Send the sandbox's own token as `X-Access-Token`, or sign the URL with it.")
        expires = http.query.get("signature_expiration")
        if expires and not (
            expires.isdecimal() and len(expires) < 20 and int(expires) * 1000 >= self._host.clock.now_ms()
        ):
            raise UnauthorizedError("signature is already expired")
        if http.path == "/health":
            if not sandbox.running:
                raise NotRunning(sandbox.id)
            return wire.reply()
        await sandbox.admit_traffic()
        if not (found := self._daemon.find(http) or self._interpreter.find(http)):
            raise _no_route(http)
        try:
            return await found[0](http, sandbox, *found[1])
        except HutchError:
            await sandbox.check_not_stopped()
            raise

    async def _visit(self, http: web.BaseRequest, sandbox_id: str, port: int) -> web.StreamResponse:
        if not (sandbox := self._sandboxes.find(sandbox_id)) or not 0 < port <= 65535:
            raise NotRunning(sandbox_id)
        rules = sandbox.record.network
        if rules.allow_public_traffic is False and not same(
            http.headers.get("E2B-Traffic-Access-Token"), sandbox.traffic_token
        ):
            raise ForbiddenError("This sandbox allows no public traffic. Send `E2B-Traffic-Access-Token`.")
        await sandbox.admit_traffic()
        if not sandbox.computer.guests:  # The template's start command comes back with it.
            await sandbox.call("wake")
            await sandbox.until_ready()
        target = Target(sandbox.computer, port, self._host.clock.now_ms() + MAX_PREVIEW_TTL_MS, None)
        shown_host = rules.mask_request_host and rules.mask_request_host.replace("${PORT}", str(port))
        return await previews.serve(self._host, http, target, sandbox.computer.route(None), shown_host)
