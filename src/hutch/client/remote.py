"""The transport to a host in another process.

Any request may be sent again after a failure: it is harmless to repeat, or has an id by which it runs once.
"""

import contextlib
import os
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

import msgspec

from hutch._home import SOCKET, find_home
from hutch.client.http import BodyFailed, Connection
from hutch.client.transport import Body, Waiting
from hutch.client.wire import Address, AsyncWire, BlockingWire
from hutch.contract.errors import HostUnavailableError, HutchError, InvalidRequestError
from hutch.contract.ids import mint_request_id
from hutch.contract.leases import LEASE_HEADER, Lease
from hutch.contract.operation import Operation, Socket
from hutch.contract.seam import Carriage, Carried
from hutch.contract.shape import Name, checked, convert, encode, without_added

_IDLE_CONNECTIONS = 64
_LONG_TRY_SECONDS = 15
_COMMANDS = ("exec", "bash", "commands.")
_BEGUN_AGAIN = ("images.build", "images.pull")
"""Each try does the work again that the last one left unfinished."""
_USER_AGENT = "User-Agent: hutch-sdk/2\r\n"
"""The number counts releases. A host spells its replies so that the release can read them."""


class Remote:
    def __init__(
        self,
        waiting: Waiting,
        url: str | None,
        token: str | None,
        home: "os.PathLike[str] | str | None",
        patience: float,
        start: bool,
        ca_cert: "os.PathLike[str] | str | None" = None,
    ) -> None:
        self.waiting = waiting
        self._patience, self._start = patience, start
        self._idle: list[Connection] = []
        self._owner: object = None
        self._answered = False
        if url := url or (None if home else os.environ.get("HUTCH_URL")):
            self._home, self.place = None, url
            token = token or os.environ.get("HUTCH_TOKEN", "")
            self._address, self._prefix, self._headers = _parse(url, token, ca_cert)
        else:
            self._home = self.place = find_home(home)
            self._address, self._prefix, self._headers = Address(f"{self._home}/{SOCKET}"), "", "Host: localhost\r\n"

    async def call(
        self, operation: Operation, name: str, asked: Any,
        *, carriage: Carriage | None = None, body: Body | None = None, key: str | None = None,
        lease: Lease | None = None,
    ) -> Any:  # fmt: skip
        key = key or (mint_request_id() if operation.effect == "once" else None)
        head, json = self._request(operation, name, asked, carriage, key)
        if lease:
            head += f"{LEASE_HEADER}: {lease.id}{' locked' * lease.locked}\r\n"
        retries = _Retries(self, operation)
        while True:
            connection = await self._connect(retries)
            try:
                await self._exchange(connection, head, json if body is None else body)
                return msgspec.json.decode(await connection.read(), type=operation.output)
            except (OSError, HostUnavailableError) as error:
                await retries.wait(error)
            except BodyFailed as failed:
                raise failed.__cause__ or failed from None
            except msgspec.DecodeError as error:
                raise HostUnavailableError(f"{self.place} does not answer as a Hutch host does: {error}.") from None
            finally:
                self._release(connection)

    async def stream(
        self, operation: Operation, name: str, asked: Any,
        *, carriage: Carriage | None = None, resume: Callable[[], Any] | None = None,
    ) -> AsyncGenerator[Any, None]:  # fmt: skip
        retries, begun, events = _Retries(self, operation), False, operation.mode == "events"
        was_cut = True
        while True:
            head, json = self._request(operation, name, resume() if begun and resume else asked, carriage, None)
            connection, flowed = await self._connect(retries), False
            try:
                await self._exchange(connection, head, json)
                async with contextlib.aclosing(connection.lines() if events else connection.pieces()) as items:
                    async for item in items:
                        if events and item.startswith(b'{"error":'):
                            raise _error(500, item)
                        begun = flowed = True
                        yield msgspec.json.decode(item, type=operation.output) if events else item
                return
            except (OSError, HostUnavailableError) as error:
                if begun and not resume:
                    raise HostUnavailableError(f"{operation.name} was cut off ({error}). Ask for it again.") from None
                if flowed:  # A new outage, unless the host has ended two tries running: it may end every one so.
                    is_cut = isinstance(error, OSError)
                    if is_cut or was_cut:
                        retries = _Retries(self, operation)
                    was_cut = is_cut
                await retries.wait(error)
            finally:
                self._release(connection)

    async def socket(self, operation: Operation, name: str, asked: Any) -> Socket:
        from hutch.client.websocket import UPGRADE, WebSocket

        head, retries = self._request(operation, name, asked, None, None)[0] + UPGRADE, _Retries(self, operation)
        while True:
            connection = await self._connect(retries)
            try:
                await self._exchange(connection, head, b"")
                return WebSocket(connection.wire, connection.unread(), self.waiting)
            except BaseException as error:
                connection.wire.close()
                if not isinstance(error, OSError | HostUnavailableError):
                    raise
                await retries.wait(error)

    def _request(
        self, operation: Operation, name: str, asked: Any, carriage: Carriage | None, key: str | None
    ) -> tuple[str, bytes]:
        """A request's head and JSON body."""
        path = operation.carriage_path if carriage else operation.path
        target = self._prefix + (path.replace("{name}", convert(name, Name)) if "{name}" in path else path)
        sent = without_added(checked(asked))
        json = encode(Carried(sent, checked(carriage)) if carriage else sent)
        kind = "application/octet-stream" if operation.mode == "upload" else "application/json"
        if operation.input_in_url:
            target, json = target + _query(msgspec.json.decode(json)), b""
        head = f"{operation.method} {target} HTTP/1.1\r\n{self._headers}{_USER_AGENT}Content-Type: {kind}\r\n"
        return head + (f"Idempotency-Key: {key}\r\n" if key else ""), json

    async def _exchange(self, connection: Connection, head: str, body: Body) -> None:
        status = await connection.request(head, body)
        self._answered = True
        if status not in (101, 200):
            raise _error(status, await connection.read())

    async def _connect(self, retries: "_Retries") -> Connection:
        if (owner := self._current_owner()) != self._owner:  # A forked child or a new loop may not use these.
            self._owner, self._idle = owner, []
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        while True:
            try:
                return await self._open()
            except OSError as error:
                if (
                    self._home
                    and self._start
                    and isinstance(error, FileNotFoundError | NotADirectoryError | ConnectionRefusedError)
                ):
                    from hutch.client.background import start_host

                    await self.waiting.offload(start_host, self._home)
                elif not self._answered:  # The host has never answered, so the address is more likely wrong than down.
                    advice = f"Check {'HUTCH_HOME' if self._home else 'the URL'}, and that `hutch serve` runs there."
                    raise HostUnavailableError(f"Cannot reach a host at {self.place}: {error}. {advice}") from None
                await retries.wait(error)

    async def _open(self) -> Connection:
        return Connection(await (BlockingWire if self.waiting.blocks else AsyncWire).open(self._address))

    async def _check_answers(self) -> None:
        """Ask what a host answers at once. A refusal will do, if it is not that of a gateway with no host behind it."""
        connection = await self._open()
        try:
            status = await connection.request(f"GET {self._prefix}/v1/host HTTP/1.1\r\n{self._headers}", b"")
            if isinstance(error := _error(status, await connection.read()), HostUnavailableError):
                raise error
        finally:
            self._release(connection)

    def _current_owner(self) -> object:
        if self.waiting.blocks:
            return os.getpid()
        import asyncio

        return os.getpid(), asyncio.get_running_loop()

    def _release(self, connection: Connection) -> None:
        if connection.reusable and len(self._idle) < _IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.wire.close()

    def local_home(self) -> str | None:
        if not self._home or os.path.exists(f"{self._home}/host.lock"):
            return self._home
        if not self._start or os.path.exists(f"{self._home}/{SOCKET}"):  # A socket alone is forwarded from elsewhere.
            return None
        os.makedirs(self._home, 0o700, exist_ok=True)
        return self._home

    def for_thread(self) -> "Remote":
        aside = object.__new__(Remote)
        vars(aside).update(vars(self), waiting=Waiting(), _patience=1, _start=False, _idle=[])
        return aside

    async def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle if self._owner == self._current_owner() else ():
            connection.wire.close()


class _Retries:
    """The backoff of one request. Its time limit starts again after a long try, such as that of a long command.

    A try is also long if a gateway or a network is slow to fail. So at a URL, none is made until the host has answered.
    """

    def __init__(self, remote: Remote, operation: Operation) -> None:
        self._remote, self._operation = remote, operation
        self._since = self._last = self._pause = 0.0

    async def wait(self, error: BaseException) -> None:
        now = time.monotonic()
        if not self._since or (now - self._last > _LONG_TRY_SECONDS and not self._would_recur(error)):
            self._since, self._pause = now, 0.0
        else:
            self._check_patience(error)
        while failure := await self._pause_and_check():
            self._check_patience(failure)
        self._last = time.monotonic()

    def _would_recur(self, error: BaseException) -> bool:
        """A command goes on between tries, and so ends. Other work may outlast a gateway, or fail, every time."""
        if not isinstance(error, HutchError):
            return False
        if gateway_status := error.details.get("gatewayStatus"):
            return gateway_status == 504 and not self._operation.name.startswith(_COMMANDS)
        return self._operation.name in _BEGUN_AGAIN

    def _check_patience(self, error: BaseException) -> None:
        remote = self._remote
        if time.monotonic() - self._since >= remote._patience:
            raise HostUnavailableError(
                f"The host at {remote.place} did not answer for {remote._patience:g} s ({error}). The request may "
                "have taken effect; a command sent again with the same request id still runs only once."
            ) from None

    async def _pause_and_check(self) -> Exception | None:
        """Why it is too soon for another try, if it is."""
        remote = self._remote
        await remote.close()  # What cut this connection has cut the idle ones too.
        await remote.waiting.sleep(self._pause)
        self._pause = min(self._pause * 2 + 0.01, 1.0)
        try:
            if not remote._home:
                await remote._check_answers()
        except (OSError, HostUnavailableError) as error:
            return error
        return None


def _parse(url: str, token: str, ca_cert: "os.PathLike[str] | str | None") -> tuple[Address, str, str]:
    """The address, the prefix of every path and the headers of every request."""
    from urllib.parse import quote, urlsplit

    try:
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise ValueError("it must be like http://127.0.0.1:7411")
        address = Address(parts.hostname, parts.port or (443 if parts.scheme == "https" else 80))
    except ValueError as error:
        raise InvalidRequestError(f"The host's URL cannot be used: {error}.") from None
    if parts.scheme == "https":
        from hutch.client.tls import trusting

        ca_cert = ca_cert or os.environ.get("HUTCH_CA_CERT")
        address = address._replace(tls=trusting(os.path.expanduser(ca_cert) if ca_cert else None))
    elif ca_cert:
        raise InvalidRequestError("`ca_cert` is given, but the URL starts with http://, so nothing would be encrypted.")
    if not (token := token.strip()).isprintable():
        raise InvalidRequestError("The token has a control character in it. Copy it again.")
    headers = f"Host: {parts.netloc}\r\n" + (f"Authorization: Bearer {token}\r\n" if token else "")
    return address, quote(parts.path.rstrip("/"), safe="/%"), headers


def _query(values: dict[str, Any]) -> str:
    if not values:
        return ""
    from urllib.parse import urlencode

    given = {key: value for key, value in values.items() if value is not None}
    return "?" + urlencode({key: value if isinstance(value, str) else encode(value) for key, value in given.items()})


def _error(status: int, body: bytes) -> HutchError:
    try:
        return HutchError.from_json(msgspec.json.decode(body, type=dict[str, dict[str, Any]])["error"])
    except (msgspec.DecodeError, KeyError):  # From a proxy on the way, or from another kind of server.
        said = f"HTTP {status}, and not from a Hutch host: {body[:200].decode(errors='replace')!r}. Check the URL."
        return HostUnavailableError(said, gatewayStatus=status) if status in (502, 503, 504) else HutchError(said)
