"""One operation that the host has asked for, and the ways to handle one."""

from __future__ import annotations

import _thread
import errno
import os
import time

from hutch.channel import payloads
from hutch.channel.codecs import dumps
from hutch.channel.frames import Message
from hutch.guest import threads
from hutch.guest.stdlib import socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Generic, Protocol

    from typing_extensions import TypeVar

    from hutch.guest.state import Guest

    H = TypeVar("H", covariant=True, default=object)
    T = TypeVar("T")
    Reply = dict[str, Any]
    """A result's header."""
    Result = Reply | tuple[Reply, bytes]
    Handler = Callable[["Call[H]"], None]

    class Carrier(Protocol):
        """What a call needs of its connection."""

        guest: Guest
        calls: dict[str, Call]
        lock: _thread.LockType
        lanes: dict[int, socket.socket]

        @property
        def congested(self) -> bool: ...

        def send(self, kind: str, operation: str, operation_kind: str, payload: bytes) -> None: ...

else:  # These make `Generic[H]` mean `object` at run time.
    H = None
    Generic = {H: object}


class Refused(Exception):
    """A handler's way to say no. It promises that nothing happened."""

    def __init__(self, code: str, message: str, **details: Any) -> None:
        super().__init__(message)
        self.code, self.details = code, details


class Call(Generic[H]):
    """One operation, from its request to its result. `H` is the shape of the request's header.

    A handler on the main thread never blocks: it sets `on_change` and uses `take` and `send`. A `threaded` handler uses
    `read` and `write`, which go by the lane once the host has offered one.
    """

    def __init__(self, connection: Carrier, request: Message) -> None:
        self.guest = connection.guest
        self.header: H
        self.body = b""
        self.closed = False
        """It has been answered, or the host has gone or lost interest."""
        self.credit = payloads.WINDOW_BYTES
        """Send only while this is positive."""
        self.on_change: Callable[[], object] | None = None
        """Called on the main thread when a piece or credit arrives, and when the host closes the call."""
        self.lane: socket.socket | None = None
        """Only ever shut down, and closed with its last reference: another thread may be using it."""
        self._switched = False
        self._connection = connection
        self._names = request.operation, request.operation_kind
        self._pieces: list[bytes | None] = []
        """None stands for all that comes in the lane."""
        self._consumed = 0
        self._changed = _thread.allocate_lock()

    def finish(self, header: Reply | None = None, body: bytes = b"") -> None:
        self._close_with("result", dumps(header or {}) + b"\n" + body)

    def answer(self, result: Result) -> None:
        header, body = result if isinstance(result, tuple) else (result, b"")
        self.finish(header, body)

    def fail(self, error: BaseException) -> None:
        """Answer with an error. Only `Refused` says that nothing happened."""
        message = str(error).encode(errors="backslashreplace").decode()[:8192]
        if isinstance(error, Refused):
            header = {"outcome": "refused", "code": error.code, "message": message, "details": error.details}
        else:
            code = errno.errorcode.get(getattr(error, "errno", None) or 0, "internal")
            header = {"outcome": "unknown", "code": code, "message": f"{type(error).__name__}: {message}"}
        self._close_with("error", dumps(header))

    def _close_with(self, kind: str, payload: bytes) -> None:
        if not self.closed:
            self._drop_lane()
            self._connection.send(kind, *self._names, payload)
            self.closed = True
            self._connection.calls.pop(self._names[0], None)

    def _drop_lane(self) -> None:
        if lane := self.lane:
            self.lane = None
            lane.shutdown(socket.SHUT_RDWR)

    def switch(self) -> socket.socket | None:
        """The lane, if there is one. From then on all data for the host must go there."""
        if (lane := self.lane) and not self._switched:
            self._switched = True
            self._send_piece(payloads.SWITCH)
        return lane

    def next_in_lane(self) -> socket.socket | None:
        """The lane, if the host's next data is there. At its end, call `leave_lane`."""
        return self.lane if self._pieces and self._pieces[0] is None else None

    def leave_lane(self) -> None:
        del self._pieces[0]

    def send(self, data: bytes) -> None:
        """Send one piece of at most PIECE_BYTES. Empty data ends the stream."""
        with self._connection.lock:
            self.credit -= payloads.cost(data)
        self._send_piece(payloads.DATA + data if data else payloads.END)

    def take(self) -> bytes | None:
        """The next piece that has arrived: empty at the stream's end, and None if there is none yet."""
        if not self._pieces:
            return None
        if data := self._pieces[0]:
            del self._pieces[0]
            self._consumed += payloads.cost(data)
            if self._consumed >= payloads.GRANT_BYTES:
                self._send_piece(payloads.CREDIT + self._consumed.to_bytes(4))
                self._consumed = 0
        return data

    def heartbeat(self) -> None:
        """Grant no credit, which tells the host only that this guest is alive."""
        self._send_piece(payloads.CREDIT + bytes(4))

    def _send_piece(self, piece: bytes) -> None:
        if not self.closed:
            self._connection.send("chunk", *self._names, piece)

    def read(self) -> bytes:
        """Wait for the next piece. Empty means that the stream arrived whole; a cut one raises Refused."""
        while (data := self.take()) is None:
            if lane := self.next_in_lane():
                if data := _in_lane(lane.recv, payloads.PIECE_BYTES):
                    break
                self.leave_lane()
            else:
                self._wait()
        return data

    def write(self, data: bytes) -> None:
        """Send any amount, waiting for room."""
        if lane := self.switch():
            _in_lane(lane.sendall, data)
        else:
            self.write_pieces(data)

    def write_from(self, fd: int, size: int) -> int | None:
        """Send up to `size` bytes of a file without reading them, and return how many. None if there is no lane."""
        lane = self.switch()
        return _in_lane(os.sendfile, lane.fileno(), fd, None, size) if lane else None

    def write_pieces(self, data: bytes) -> None:
        for start in range(0, len(data), payloads.PIECE_BYTES):
            self.wait_for_credit()
            for _ in range(200):  # Not for ever: streams on the main thread do not wait, and could keep it congested.
                if not self._connection.congested:
                    break
                time.sleep(0.005)
            self.send(data[start : start + payloads.PIECE_BYTES])

    def wait_for_credit(self) -> None:
        """Call this before reading what to `write`, and a stream that its reader has left waiting holds no data."""
        while self.credit <= 0 or self.closed:
            self._wait()

    def _wait(self) -> None:
        if self.closed:
            raise Refused("partial", "The transfer was cut off.")
        self._changed.acquire()

    def receive(self, piece: bytes) -> None:
        kind, data = piece[:1], piece[1:]
        if kind == payloads.CREDIT:
            with self._connection.lock:
                self.credit += int.from_bytes(data)
        elif kind == payloads.OFFER:
            self.lane = self._connection.lanes.pop(int(data), None)
        elif kind == payloads.SWITCH:
            self._pieces.append(None)
        elif kind == payloads.ABANDON:
            self.closed = True
            self._drop_lane()
            self._connection.calls.pop(self._names[0], None)
        else:
            self._pieces.append(data)
        if self._changed.locked():
            self._changed.release()
        if self.on_change:
            self.on_change()
        if kind == payloads.OFFER and self.lane:  # The handler has not turned it down.
            self._send_piece(payloads.OFFER)


def _in_lane(move: Callable[..., T], *arguments: object) -> T:
    try:
        return move(*arguments)
    except ConnectionError:
        raise Refused("partial", "The transfer was cut off.") from None


def threaded(work: Callable[[Call[H]], Result]) -> Handler[H]:
    """Run a handler that blocks on a thread of its own. What it returns is the result: a header, or one and a body."""

    def run(call: Call[H]) -> None:
        try:
            call.answer(work(call))
        except Exception as error:
            call.fail(error)

    def start(call: Call[H]) -> None:
        try:
            threads.run(lambda: run(call))
        except RuntimeError:
            raise Refused("process_limit", "The Computer is at its process limit. End something first.") from None

    return start
