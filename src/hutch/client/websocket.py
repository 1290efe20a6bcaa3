"""The client's end of a WebSocket, on the `websockets` library's core, which does no I/O."""

import asyncio
import base64
import collections
import contextlib
import os
import threading
from collections.abc import AsyncIterator

from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import Protocol, Side, State

from hutch.client.transport import Waiting
from hutch.client.wire import Wire
from hutch.contract.errors import HostUnavailableError
from hutch.contract.limits import MAX_SOCKET_MESSAGE_BYTES

UPGRADE = (
    "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
    f"Sec-WebSocket-Key: {base64.b64encode(os.urandom(16)).decode()}\r\n"
)


class WebSocket:
    def __init__(self, wire: Wire, unread: bytes, waiting: Waiting) -> None:
        self._wire, self._unread = wire, unread
        self._protocol = Protocol(Side.CLIENT, max_size=MAX_SOCKET_MESSAGE_BYTES)
        self._frames: collections.deque[Frame] = collections.deque()
        self._state = threading.Lock()
        self._writing = threading.Lock() if waiting.blocks else asyncio.Lock()
        self._closed = False

    async def send(self, message: bytes | str) -> None:
        async with self._write_lock():
            with self._state:
                if self._protocol.state is not State.OPEN:
                    raise HostUnavailableError("The connection to the host is closed.")
                if isinstance(message, str):
                    self._protocol.send_text(message.encode())
                else:
                    self._protocol.send_binary(message)

    @contextlib.asynccontextmanager
    async def _write_lock(self) -> AsyncIterator[None]:
        """Be the only writer, and then write what the protocol has queued."""
        if isinstance(self._writing, asyncio.Lock):
            await self._writing.acquire()
        else:
            self._writing.acquire()
        try:
            yield
            with self._state:
                data = b"".join(self._protocol.data_to_send())
            await self._wire.send(data)
        except OSError as error:
            raise HostUnavailableError(f"The connection to the host was cut: {error}.") from None
        finally:
            self._writing.release()

    async def receive(self) -> bytes | str | None:
        parts: list[Frame] = []
        while frame := await self._next():
            if frame.opcode is Opcode.PING and not self._writing.locked():  # A writer would send the answer anyway.
                async with self._write_lock():
                    pass
            elif frame.opcode in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT):
                parts.append(frame)
                if frame.fin:
                    data = b"".join([part.data for part in parts])
                    return data.decode() if parts[0].opcode is Opcode.TEXT else data
        ending, by_caller = self._protocol.close_rcvd, self._closed
        self._wire.close()
        if by_caller or (ending and ending.code == CloseCode.NORMAL_CLOSURE):
            return None
        raise HostUnavailableError((ending and ending.reason) or "The connection to the host was cut.")

    async def _next(self) -> Frame | None:
        while not self._frames and self._protocol.state is State.OPEN:
            data, self._unread = self._unread, b""
            with contextlib.suppress(OSError):
                data = data or await self._wire.receive()
            if not data:
                return None
            with self._state:
                self._protocol.receive_data(data)
                self._frames += [event for event in self._protocol.events_received() if isinstance(event, Frame)]
        return self._frames.popleft() if self._frames else None

    def close(self) -> None:
        self._closed = True
        self._wire.close()
