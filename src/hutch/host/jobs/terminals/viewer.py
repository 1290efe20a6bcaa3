"""One viewer's attachment to a terminal: its keys in, and the output out, each byte once."""

import asyncio
import contextlib
from typing import Any

from hutch.channel import actions, headers
from hutch.contract.errors import HutchError, NotFoundError, OutcomeUnknownError
from hutch.contract.shape import Reply, decode, encode
from hutch.contract.terminals import TerminalExit, TerminalOffset, TerminalRefusal, TerminalResize, TerminalSignal
from hutch.host.computers.guest import Guest
from hutch.host.computers.link import Done
from hutch.host.core.errors import GuestLost
from hutch.host.jobs import runner
from hutch.host.jobs.terminals.queries import split_unfinished, without_queries
from hutch.host.jobs.terminals.terminal import TerminalJob

_MESSAGE_BYTES = 65_536
_KEY_DELAY_SECONDS = 0.1
_CONTROL: Any = TerminalResize | TerminalSignal


class _Typed(Reply, frozen=True):
    taken: bool


class Viewer:
    """One attachment, as the server pumps it. The messages are those of `contract.terminals`."""

    def __init__(self, job: TerminalJob, guest: Guest, viewers: "list[Viewer]", offset: int, live_from: int) -> None:
        """Output before `live_from` is a replay, whose queries have been answered long since."""
        self.key = job.key
        self._job, self._guest, self._viewers, self._live_from = job, guest, viewers, live_from
        self._viewers.append(self)
        self._counted: int | None = None
        """The offset that the viewer has come to, by its own count."""
        self._size: TerminalResize | None = None
        self._messages: asyncio.Queue[bytes | str | None] = asyncio.Queue(2)
        self._showing = job.runner.tasks.spawn(self._show(offset))
        self._showing.add_done_callback(lambda _: self._leave())

    async def receive(self) -> bytes | str | None:
        return None if self._showing.done() and self._messages.empty() else await self._messages.get()

    def close(self) -> None:
        self._showing.cancel()
        self._leave()

    def _leave(self) -> None:
        if self in self._viewers:
            self._viewers.remove(self)
            sized = [viewer for viewer in self._viewers if viewer.key == self.key and viewer._size]
            if self._size and sized:
                self._job.runner.tasks.spawn(sized[-1]._resize_again())
        with contextlib.suppress(asyncio.QueueFull):  # Then nobody is waiting.
            self._messages.put_nowait(None)

    async def _resize_again(self) -> None:
        with contextlib.suppress(GuestLost, HutchError):
            if self._size:
                await self._control(self._size)

    async def _show(self, offset: int) -> None:
        code, held = None, b""
        await self._count(offset)
        with contextlib.suppress(GuestLost, HutchError):
            async with contextlib.aclosing(runner.follow(self._guest, self.key, [offset], paces=True)) as output:
                async for _, start, data in output:
                    if start == offset:
                        held = await self._pass_on(start - len(held), held + data)
                    else:  # Some is no longer kept, and what is may start inside a sequence.
                        if start < self._live_from:  # A full-screen program has to draw what has been dropped.
                            with contextlib.suppress(GuestLost, HutchError):
                                await self._control(TerminalSignal("SIGWINCH"))
                        line = data.find(b"\n", 0, 4096) + 1
                        held = await self._pass_on(start + line, data[line:])
                    offset = start + len(data)
            await self._job.until_over()
            if self._job.report and not self._guest.stopping:  # Whether a sleep's hang-up is seen is down to chance.
                code = self._job.report.exit_code
            remarks = self._job.remarks
            if last := held + "".join(f"\r\n[hutch: {remark}]\r\n" for remark in remarks).encode():
                await self._count(max(0, offset - len(last)))
                await self._messages.put(last)
        await self._messages.put(encode(TerminalExit(code)).decode())

    async def _pass_on(self, offset: int, data: bytes) -> bytes:
        """Send output that starts at `offset`. Returns its end, if that must wait for what follows."""
        answers = [viewer for viewer in self._viewers if viewer.key == self.key][-1:] == [self]
        while data:
            past = self._live_from - offset
            part = data[: min(past, _MESSAGE_BYTES) if past > 0 else _MESSAGE_BYTES]
            shown = part
            if past > 0 or not answers:
                whole = split_unfinished(part)[0]
                if not whole and part == data:
                    break
                part = whole or data[:_MESSAGE_BYTES]
                shown = without_queries(part)
            offset, data = offset + len(part), data[len(part) :]
            if shown:
                await self._count(offset - len(shown))
                await self._messages.put(shown)
                self._counted = offset
        return data

    async def _count(self, offset: int) -> None:
        if offset != self._counted:
            self._counted = offset
            await self._messages.put(encode(TerminalOffset(offset)).decode())

    async def send(self, message: bytes | str) -> None:
        try:
            if isinstance(message, str):
                await self._control(decode(message.encode(errors="replace"), _CONTROL))
            else:
                await self._type(message)
        except (GuestLost, HutchError) as error:
            if self._guest.gone or isinstance(error, NotFoundError):
                return  # The viewer is about to be told of the exit.
            if not isinstance(error, HutchError):  # Sending it again might type it twice.
                error = OutcomeUnknownError("The guest was out of reach for a moment. Look whether your input arrived.")
            await self._messages.put(encode(TerminalRefusal(error.code, error.message)).decode())

    async def _control(self, asked: TerminalResize | TerminalSignal) -> None:
        link = await self._guest.link()
        if isinstance(asked, TerminalResize):
            self._size = asked
            size = headers.ResizeTerminal(key=self.key, columns=asked.columns, rows=asked.rows)
            await link.call(actions.TERMINALS_RESIZE, size, Done)
        else:
            await link.call(actions.TERMINALS_SIGNAL, headers.SignalTerminal(key=self.key, signal=asked.signal), Done)

    async def _type(self, keys: bytes) -> None:
        if self in self._viewers:
            self._viewers.remove(self)
            self._viewers.append(self)
        await self._job.runner.steps.let_capture_finish(self._job.computer, _KEY_DELAY_SECONDS)
        link, header = await self._guest.link(), headers.JobKey(key=self.key)
        for start in range(0, len(keys), _MESSAGE_BYTES):
            piece = keys[start : start + _MESSAGE_BYTES]
            while not (await link.call(actions.TERMINALS_WRITE, header, _Typed, piece))[0].taken:
                # An empty write is answered once the program has read what came before it.
                await link.call(actions.JOBS_WRITE, headers.WriteStdin(key=self.key), Done, patience=None)
