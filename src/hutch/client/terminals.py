"""`computer.terminals`, and a viewer of one terminal."""

import asyncio
import contextlib
import os
import queue
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, Self

import msgspec

from hutch.client.face import Blocking, Face, blocking, blocking_as, resolve, user_text
from hutch.client.transport import Waiting
from hutch.contract import terminals
from hutch.contract.errors import ConflictError, HostUnavailableError, HutchError, NotFoundError
from hutch.contract.operation import Socket
from hutch.contract.shape import Empty, convert, encode
from hutch.contract.terminals import (
    AttachTerminal,
    OpenTerminal,
    SignalName,
    Terminal,
    TerminalExit,
    TerminalList,
    TerminalOffset,
    TerminalReference,
    TerminalRefusal,
    TerminalResize,
    TerminalSignal,
)

_MESSAGE_BYTES = 65_536
_UNREAD_MESSAGES = 16
"""Few, since all that is queued must still be shown after a Ctrl-C."""
_NOTICES = msgspec.json.Decoder(TerminalOffset | TerminalRefusal | TerminalExit)

_Event = tuple[bytes, int] | TerminalExit | Exception | None
"""Output and the offset after it, the exit, something to raise, or the end."""


class _Events:
    """A bounded queue, for either way of waiting."""

    def __init__(self, waiting: Waiting) -> None:
        self._queue: Any = (queue.Queue if waiting.blocks else asyncio.Queue)(_UNREAD_MESSAGES)
        self._blocks = waiting.blocks

    async def put(self, event: _Event) -> None:
        if self._blocks:
            self._queue.put(event)
        else:
            await self._queue.put(event)

    async def get(self, seconds: float | None) -> _Event:
        try:
            if self._blocks:
                event: _Event = self._queue.get(timeout=seconds)
            else:
                async with asyncio.timeout(seconds):
                    event = await self._queue.get()
        except (queue.Empty, TimeoutError):
            raise TimeoutError(f"The terminal printed nothing for {seconds:g} s.") from None
        return event

    def end(self) -> None:
        """Wake both the reader and the writer."""
        with contextlib.suppress(queue.Empty, asyncio.QueueEmpty):
            while True:
                self._queue.get_nowait()
        self._queue.put_nowait(None)


class AsyncViewer:
    """An attachment to a terminal. If its connection is cut, it attaches again and goes on where it was.

    Iterating it yields output until the exit. As a context manager it detaches at the end.
    """

    def __init__(
        self, waiting: Waiting, socket: Socket, attach: Callable[[int], Awaitable[Socket]], offset: int
    ) -> None:
        self.offset = offset
        """After the output that has been read. Attach with it later to see each byte once."""
        self.exit_code: int | None = None
        """Set once the output has been read to its end, if the exit was seen."""
        self._socket, self._attach, self._waiting = socket, attach, waiting
        self._events = _Events(waiting)
        self._detached = self._ended = False
        # Received in the background, so that a read can time out and it reconnects between reads.
        self._stop = waiting.in_background(self._receive(offset))

    async def _receive(self, offset: int) -> None:
        try:
            while (resume := await self._receive_until_cut(offset)) is not None:
                self._socket.close()
                await self._waiting.sleep(0.05)  # A host that hangs up again and again must not spin the client.
                self._socket = await self._attach(offset := resume)
        except NotFoundError:  # It ended with its guest meanwhile.
            pass
        except Exception as error:
            await self._events.put(error)
        finally:
            self._socket.close()
        await self._events.put(None)

    async def _receive_until_cut(self, offset: int) -> int | None:
        """Returns the offset to go on from, or None if there is no more."""
        counted = offset
        with contextlib.suppress(HostUnavailableError):
            while not self._detached and (message := await self._socket.receive()) is not None:
                if isinstance(message, bytes):
                    offset = counted = counted + len(message)
                    await self._events.put((message, offset))
                    continue
                with contextlib.suppress(msgspec.ValidationError):  # A newer host may have more to say.
                    notice = _NOTICES.decode(message)
                    if isinstance(notice, TerminalOffset):
                        counted = notice.offset
                    elif isinstance(notice, TerminalRefusal):
                        await self._events.put(HutchError.from_json(msgspec.structs.asdict(notice)))
                    else:
                        await self._events.put(notice)
                        return None
        return None if self._detached else offset

    async def read(self, *, timeout_ms: int | None = None) -> bytes:
        """The next output; empty once the terminal has exited or is detached. Raises TimeoutError, losing nothing."""
        if not self._ended:
            event = await self._events.get(None if timeout_ms is None else max(0, timeout_ms) / 1000)
            if isinstance(event, tuple):
                data, self.offset = event
                return data
            if isinstance(event, Exception):
                raise event
            self._ended, self.exit_code = True, event.exit_code if event else None
        return b""

    async def write(self, keys: bytes | str) -> None:
        """Type. Enter is "\\r" and Ctrl-C is "\\x03". Keys are never sent twice, so a cut connection raises."""
        data = keys.encode() if isinstance(keys, str) else keys
        for start in range(0, len(data), _MESSAGE_BYTES):
            await self._send(data[start : start + _MESSAGE_BYTES])

    async def resize(self, columns: int, rows: int) -> None:
        await self._send(encode(convert({"columns": columns, "rows": rows}, TerminalResize)).decode())

    async def signal(self, signal: SignalName) -> None:
        """Signal the foreground job."""
        await self._send(encode(convert({"signal": signal}, TerminalSignal)).decode())

    async def _send(self, message: bytes | str) -> None:
        if self._ended:
            raise ConflictError("The terminal has exited or is detached. Open one, or attach again.")
        await self._socket.send(message)

    async def detach(self) -> None:
        """Stop viewing. The terminal goes on."""
        self._detached = self._ended = True
        self._stop()
        self._socket.close()
        self._events.end()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while data := await self.read():
            yield data

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.detach()


class Viewer(Blocking[AsyncViewer]):
    """The blocking twin of AsyncViewer. One thread may read while another writes."""

    read = blocking(AsyncViewer.read)
    write = blocking(AsyncViewer.write)
    resize = blocking(AsyncViewer.resize)
    signal = blocking(AsyncViewer.signal)
    detach = blocking(AsyncViewer.detach)
    __exit__ = blocking(AsyncViewer.__aexit__)

    @property
    def offset(self) -> int:
        return self._inner.offset

    @property
    def exit_code(self) -> int | None:
        return self._inner.exit_code

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.read, b"")

    def __enter__(self) -> Self:
        return self


class AsyncTerminals(Face):
    _operations = terminals.OPERATIONS

    async def open(
        self, command: str | None = None, *, cwd: str | os.PathLike[str] | None = None, backend: str | None = None,
        columns: int = 80, rows: int = 24, user: str | int | None = None,
    ) -> Terminal:  # fmt: skip
        """Start an interactive shell, or `command`, on a new terminal. It runs whether or not anyone is attached."""
        asked = OpenTerminal(
            command, None if cwd is None else resolve(cwd), backend, columns, rows, user=user_text(user)
        )
        return await self._call("terminals.open", asked, Terminal)

    async def attach(self, id: str, *, offset: int = 0) -> AsyncViewer:
        """View a terminal, starting with the output that is kept of it, or from an earlier viewer's `offset`."""

        async def attach(offset: int) -> Socket:
            operation = self._operation("terminals.attach")
            return await self._transport.socket(operation, self._name, AttachTerminal(id, offset))

        return AsyncViewer(self._transport.waiting, await attach(offset), attach, offset)

    async def list(self) -> TerminalList:
        return await self._call("terminals.list", Empty(), TerminalList)

    async def close(self, id: str) -> Terminal:
        """Hang up a terminal, and end all that was started on it."""
        return await self._call("terminals.close", TerminalReference(id), Terminal)


class Terminals(Blocking[AsyncTerminals]):
    open = blocking(AsyncTerminals.open)
    attach = blocking_as(Viewer, AsyncTerminals.attach)
    list = blocking(AsyncTerminals.list)
    close = blocking(AsyncTerminals.close)
