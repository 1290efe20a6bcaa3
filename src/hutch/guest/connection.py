"""A connection to the host: its frames, and the calls that they open."""

from __future__ import annotations

import _thread
import os
import stat
import sys

from hutch.channel import payloads
from hutch.channel.codecs import loads
from hutch.channel.envelope import Violation
from hutch.channel.frames import Channel, Message
from hutch.guest.calls import Call, Refused
from hutch.guest.loop import READ, WRITE
from hutch.guest.stdlib import socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from hutch.guest.calls import Handler, Reply
    from hutch.guest.state import Guest

_READ_BYTES = 120 * 1024  # Below the size at which malloc would map fresh pages each time.
_ONE_DESCRIPTOR = socket.CMSG_LEN(4)
_MAX_UNSENT_BYTES = 16 * 1024 * 1024
_CONGESTED_BYTES = 2 * payloads.WINDOW_BYTES
"""More than one stream can cause alone."""


class Connection:
    """Speaks the channel on a descriptor, which it owns."""

    def __init__(
        self, guest: Guest, fd: int, channel: Channel, find_handler: Callable[[str], Handler[Any]],
        on_handshake: Callable[[Connection, dict[str, Any]], None], on_close: Callable[[Connection], None],
    ) -> None:  # fmt: skip
        self.guest, self.channel = guest, channel
        self._find_handler, self._on_handshake, self._on_close = find_handler, on_handshake, on_close
        self._handlers: dict[str, Handler[Any]] = {}
        self.calls: dict[str, Call] = {}
        self.lock = _thread.allocate_lock()
        self.lanes: dict[int, socket.socket] = {}
        """By inode: those that have come, and whose offers are yet to be read."""
        self._fd = fd
        self._socket = socket.socket(fileno=fd) if stat.S_ISSOCK(os.fstat(fd).st_mode) else None
        self._unsent = bytearray()
        os.set_blocking(fd, False)
        guest.loop.watch(fd, READ, self._ready)

    @property
    def congested(self) -> bool:
        return len(self._unsent) > _CONGESTED_BYTES

    def greet(self, greeting: Reply) -> None:
        with self.lock:
            self._write(self.channel.handshake(greeting))

    def send(self, kind: str, operation: str, operation_kind: str, payload: bytes) -> None:
        with self.lock:
            self._write(self.channel.message(kind, operation, operation_kind, payload))

    def _write(self, lines: bytes) -> None:
        if self._fd < 0:
            return
        self._unsent += lines
        try:
            del self._unsent[: os.write(self._fd, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # The host has gone, which the next read will show.
        # While a host leaves its results unread, its next requests are not read either.
        events = (READ if len(self._unsent) < _MAX_UNSENT_BYTES else 0) | (WRITE if self._unsent else 0)
        self.guest.loop.watch(self._fd, events, self._ready)

    def _ready(self) -> None:
        if self._unsent:
            with self.lock:
                self._write(b"")
        if len(self._unsent) >= _MAX_UNSENT_BYTES:
            return
        try:
            data = self._read()
        except BlockingIOError:
            return
        except OSError:
            data = b""
        try:
            for message in self.channel.feed(data):
                self._receive(message)
        except Violation:
            data = b""
        if not data:
            self.close()

    def _read(self) -> bytes:
        if not self._socket:
            return os.read(self._fd, _READ_BYTES)
        data, handed, _, _ = self._socket.recvmsg(_READ_BYTES, _ONE_DESCRIPTOR, socket.MSG_CMSG_CLOEXEC)
        for _, _, number in handed:  # With no descriptor free there is none, and the stream stays in frames.
            if number:
                fd = int.from_bytes(number, sys.byteorder)
                self.lanes[os.fstat(fd).st_ino] = socket.socket(fileno=fd)
        return data

    def _receive(self, message: Message) -> None:
        call = self.calls.get(message.operation)
        if message.kind == "handshake":
            self._on_handshake(self, loads(message.payload or b"{}"))
        elif message.kind == "request" and call is None:
            self._begin(message)
        elif message.kind != "chunk":
            raise Violation("a frame that only a guest sends, or an operation id in use")
        elif call and message.fault:
            call.fail(Refused(message.fault, f"A piece of the request was {message.fault}."))
            call.receive(payloads.ABANDON)
        elif call:
            call.receive(message.payload)
        elif message.payload[:1] == payloads.OFFER:
            self.lanes.pop(int(message.payload[1:]), None)

    def _begin(self, request: Message) -> None:
        call: Call[Any] = Call(self, request)
        self.calls[request.operation] = call
        try:
            if request.fault:
                raise Refused(request.fault, f"The request was {request.fault}.")
            header, call.body = payloads.split(request.payload)
            call.header = loads(header)
            if (action := call.header["do"]) not in self._handlers:
                self._handlers[action] = self._find_handler(action)
            self._handlers[action](call)
        except Exception as error:
            call.fail(error)

    def close(self) -> None:
        with self.lock:
            if self._fd < 0:
                return
            self.guest.loop.forget(self._fd)
            os.close(self._socket.detach() if self._socket else self._fd)
            self._fd = -1
        for call in list(self.calls.values()):
            call.receive(payloads.ABANDON)
        self._on_close(self)
