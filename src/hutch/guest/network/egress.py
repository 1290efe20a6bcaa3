"""The guest's end of the proxy: a loopback port whose connections are carried to the host, which decides on them."""

from __future__ import annotations

from hutch.guest.calls import Refused
from hutch.guest.loop import READ
from hutch.guest.network.relay import Pump
from hutch.guest.stdlib import accept_connection, socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from hutch.channel import headers
    from hutch.guest.calls import Call

_listeners: dict[int, Any] = {}


def listen(call: Call[headers.Port]) -> None:
    """Open the port, unless it is open. It stays open with no host, so connections wait for the next one."""
    port = call.header["port"]
    if port not in _listeners:
        listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            listener.bind(("127.0.0.1", port))
            listener.listen(1024)
        except OSError as error:
            listener.close()
            raise Refused("conflict", f"The proxy's port {port} cannot be opened: {error.strerror}.") from None
        _listeners[port] = listener
    call.finish()


def accept(call: Call[headers.Port]) -> None:
    """Carry the port's next connection. The first piece is one byte, which says that it has come."""
    loop, listener = call.guest.loop, _listeners[call.header["port"]]

    def abandoned() -> None:
        if call.closed:
            loop.forget(listener.fileno())

    def arrived() -> None:
        try:
            connection = socket.socket(fileno=accept_connection(listener))
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            call.fail(error)
            abandoned()
            return
        loop.forget(listener.fileno())
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        call.send(b"+")
        Pump(call, connection)

    call.on_change = abandoned
    loop.watch(listener.fileno(), READ, arrived)
