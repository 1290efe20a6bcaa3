"""The guest's end of the way out: loopback ports whose connections are carried to the host, which decides on them.

One is the HTTP proxy's. The kernel redirects plain TCP connections to the other.
"""

from __future__ import annotations

import errno
import os
import sys

from hutch.guest.calls import Refused
from hutch.guest.loop import READ
from hutch.guest.network import resolver
from hutch.guest.network.relay import Pump
from hutch.guest.stdlib import accept_connection, socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from hutch.channel import headers
    from hutch.guest.calls import Call

_SO_ORIGINAL_DST = 80

_listeners: dict[int, Any] = {}
_redirected: set[int] = set()


def _open(port: int) -> None:
    if port not in _listeners:
        listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            listener.bind(("127.0.0.1", port))
            listener.listen(1024)
        except OSError as error:
            listener.close()
            raise Refused("conflict", f"The proxy's port {port} cannot be opened: {error.strerror}.") from None
        _listeners[port] = listener


def listen(call: Call[headers.Port]) -> None:
    """Open the port, unless it is open. It stays open with no host, so connections wait for the next one."""
    _open(call.header["port"])
    call.finish()


def listen_redirected(call: Call[headers.Port]) -> None:
    _open(call.header["port"])
    _redirected.add(call.header["port"])
    call.finish()


def configure(call: Call[headers.Netlink]) -> None:
    """Pass the body to the kernel. Only a VM's guest has the power: a sandbox is configured from outside."""
    try:
        kernel = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, call.header["protocol"])
        try:
            kernel.send(call.body)
            code = -int.from_bytes(kernel.recv(4096)[16:20], sys.byteorder, signed=True)
        finally:
            kernel.close()
    except OSError as error:
        code = error.errno or errno.EIO
    if code not in (errno.EAGAIN, errno.EEXIST):  # It had no complaint, or this was done before.
        raise Refused("backend_unavailable", f"The guest's kernel refused a network setting: {os.strerror(code)}")
    call.finish()


def _destination(connection: socket.socket) -> bytes | None:
    """The `host:port` that a redirected connection was meant for. None if it came straight to the port."""
    try:
        original = connection.getsockopt(socket.IPPROTO_IP, _SO_ORIGINAL_DST, 16)
    except OSError:
        return None
    port, address = int.from_bytes(original[2:4]), original[4:8]
    host = resolver.name_at(address) or socket.inet_ntoa(address).encode()
    return None if address[0] == 127 else b"%b:%d" % (host, port)


def accept(call: Call[headers.Port]) -> None:
    """Carry the next connection to the port, or the next that was redirected.

    The first piece says that it has come: `+`, followed by its destination if it was redirected.
    """
    loop = call.guest.loop
    listeners = {port: _listeners[port] for port in (call.header["port"], *_redirected)}

    def stop_waiting() -> None:
        for listener in listeners.values():
            loop.forget(listener.fileno())

    def abandoned() -> None:
        if call.closed:
            stop_waiting()

    def arrived(port: int) -> None:
        try:
            connection = socket.socket(fileno=accept_connection(listeners[port]))
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            call.fail(error)
            abandoned()
            return
        if (to := _destination(connection) if port in _redirected else b"") is None:
            connection.close()
            return
        stop_waiting()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        call.send(b"+" + to)
        Pump(call, connection, resets=bool(to))

    call.on_change = abandoned
    for port, listener in listeners.items():
        loop.watch(listener.fileno(), READ, lambda port=port: arrived(port))  # type: ignore[misc]
