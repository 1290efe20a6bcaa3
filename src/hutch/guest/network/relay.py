"""The built-in relay: one operation carries one TCP connection."""

from __future__ import annotations

import errno
import sys

from hutch.channel.envelope import MAX_CHUNK_BYTES
from hutch.guest.calls import Refused
from hutch.guest.loop import READ, WRITE
from hutch.guest.network.splice import Splice
from hutch.guest.stdlib import socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.channel import headers
    from hutch.guest.calls import Call

_READ_BYTES = MAX_CHUNK_BYTES - 1  # One frame. With more, malloc would map fresh pages for each.
_NO_LINGER = (1).to_bytes(4, sys.byteorder) + bytes(4)  # On, for 0 seconds: closing sends a reset.
_TAKES_NO_MORE = (errno.EPIPE, errno.ECONNRESET, errno.ENOTCONN)
# A server on 0.0.0.0 answers at the first, and one on :: at either.
_LOOPBACKS = ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"))


class Pump:
    """Copies both ways between a call and a connected socket, which it owns. `first` goes to the socket first.

    Each direction ends by itself, and the call is answered when both have. A reset fails the call, so that the host can
    tell a stream that was cut from one that ended. With `resets`, the socket's peer can too.
    """

    def __init__(self, call: Call, connection: socket.socket, first: bytes = b"", *, resets: bool = False) -> None:
        connection.setblocking(False)
        self._call, self._socket, self._fd = call, connection, connection.fileno()
        self._unsent = memoryview(first)
        self._reading = self._writing = True
        self._resets = resets
        self._lane: socket.socket | None = None
        self._inward: Splice | None = None
        self._outward: Splice | None = None
        call.on_change = self._write
        self._write()

    def _take_lane(self, lane: socket.socket) -> None:
        try:
            self._inward = Splice()
            self._outward = Splice()
        except OSError:  # No descriptors, so the stream stays in frames.
            self._call.lane = None
            self._close_splices()
        else:
            self._lane = lane
            lane.setblocking(False)

    def _close_splices(self) -> None:
        for splice in (self._inward, self._outward):
            if splice:
                splice.close()
        self._inward = self._outward = None

    def _write(self) -> None:
        call = self._call
        if call.lane and not self._lane:
            self._take_lane(call.lane)
        try:
            while self._writing:
                if self._unsent:
                    self._unsent = self._unsent[self._socket.send(self._unsent, socket.MSG_NOSIGNAL) :]
                elif self._inward and (lane := call.next_in_lane()):
                    if self._inward.move(lane.fileno(), self._fd):
                        break  # Other work gets its turn.
                    call.leave_lane()
                elif (data := call.take()) is None:
                    break
                elif data:
                    self._unsent = memoryview(data)
                else:
                    self._writing = False
                    self._socket.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError as error:
            if error.errno in _TAKES_NO_MORE:  # What the peer has sent, such as the reason, is still to be read.
                self._writing, self._unsent = False, memoryview(b"")
            else:
                call.fail(error)
        self._watch()

    def _read(self) -> None:
        call = self._call
        if self._outward and (lane := call.switch()):
            if not self._outward.move(self._fd, lane.fileno()):
                lane.shutdown(socket.SHUT_WR)
                call.send(b"")
                self._reading = False
        elif call.credit > 0:
            data = self._socket.recv(_READ_BYTES)
            call.send(data)
            self._reading = bool(data)

    def _ready(self) -> None:
        try:
            if self._reading:
                self._read()
        except BlockingIOError:
            pass
        except OSError as error:
            self._call.fail(error)
        self._write()

    def _watch(self) -> None:
        call, loop = self._call, self._call.guest.loop
        if not (self._reading or self._writing):
            call.finish()
        if call.closed:
            call.on_change = None
            loop.forget(self._fd)
            if self._lane:
                loop.forget(self._lane.fileno())
                self._lane.close()
            self._close_splices()
            if self._resets and self._writing:
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
            self._socket.close()
            return
        can_send = not self._outward.held if self._outward else call.credit > 0
        waits = self._writing and bool(self._unsent or (self._inward and self._inward.held))
        loop.watch(self._fd, READ * (self._reading and can_send) | WRITE * waits, self._ready)
        if self._lane:
            takes = self._writing and not waits and bool(call.next_in_lane())
            loop.watch(self._lane.fileno(), READ * takes | WRITE * (not can_send), self._ready)


def connect(call: Call[headers.Relay], loopback: int = 0) -> None:
    """Relay to `port` on this guest's loopback. The body is the first bytes to send, which saves a round trip."""
    loop, port = call.guest.loop, call.header["port"]
    if loopback == len(_LOOPBACKS):
        call.fail(Refused("not_found", f"Nothing is listening on port {port}."))
        return
    family, address = _LOOPBACKS[loopback]
    try:
        connection = socket.socket(family, socket.SOCK_STREAM)
    except OSError as error:
        if error.errno == errno.EAFNOSUPPORT:
            connect(call, loopback + 1)
        else:
            call.fail(Refused("process_limit", f"The guest cannot open a connection: {error.strerror}."))
        return
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def attempt() -> None:
        # Asking again gives the outcome. Over loopback that is known at once, unless the server's backlog is full.
        outcome = connection.connect_ex((address, port))
        if outcome in (errno.EINPROGRESS, errno.EALREADY) and not call.closed:
            if outcome == errno.EINPROGRESS:
                attempt()
            else:
                call.on_change = attempt
                loop.watch(connection.fileno(), WRITE, attempt)
            return
        call.on_change = None
        loop.forget(connection.fileno())
        if outcome in (0, errno.EISCONN) and not call.closed:
            if call.header.get("confirm"):
                call.send(b"\0")
            Pump(call, connection, call.body)
            return
        connection.close()
        if not call.closed:
            connect(call, loopback + 1)

    attempt()
