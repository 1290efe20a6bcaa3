"""Terminals and their viewers. A terminal ends with its guest, so the guest holds the only record of it."""

import asyncio
import contextlib
import os
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from hutch.contract.errors import (
    BackendUnavailableError,
    ComputerProcessLimitError,
    HutchError,
    InvalidRequestError,
    NotFoundError,
    OutcomeUnknownError,
)
from hutch.contract.ids import now_ms
from hutch.contract.shape import Empty, Offset, Reply, decode, encode
from hutch.contract.terminals import (
    MAX_TERMINAL_VIEWERS,
    MAX_TERMINALS,
    AttachTerminal,
    OpenTerminal,
    Terminal,
    TerminalExit,
    TerminalList,
    TerminalOffset,
    TerminalReference,
    TerminalRefusal,
    TerminalResize,
    TerminalSignal,
)
from hutch.host import jobs, workspace
from hutch.host.computer import Computer
from hutch.host.guest import Guest, GuestLost
from hutch.host.link import PATIENCE, Done, LinkLost
from hutch.host.registry import handles
from hutch.host.request import Request
from hutch.host.terminal_queries import split_unfinished, without_queries

_MESSAGE_BYTES = 65_536
_FIRST_VIEWER_MS = 5000
"""A program's questions are still open for a first viewer who comes this soon after its start."""
_CONTROL: Any = TerminalResize | TerminalSignal


class _Described(jobs.Report, frozen=True, kw_only=True):
    key: Annotated[str, Meta(pattern=r"\Aterminal_[0-9a-f]{12}\Z")]
    command: Annotated[str, Meta(max_length=1024)] | None
    started_at: Offset
    columns: Offset
    rows: Offset


class _Survey(Reply, frozen=True):
    terminals: Annotated[list[_Described], Meta(max_length=4 * MAX_TERMINALS)]


class _Typed(Reply, frozen=True):
    taken: bool


class _Audience:
    def __init__(self, computer: Computer) -> None:
        self.viewers: list[Viewer] = []
        """Of all its terminals, in the order in which they last attached or typed."""
        self.unseen: dict[str, int] = {}
        """When each terminal was opened that is new and has had no viewer."""

    def of(self, key: str) -> "list[Viewer]":
        return [viewer for viewer in self.viewers if viewer.key == key]


def _public(guest: Guest, it: _Described) -> Terminal:
    viewers = len(guest.computer.part(_Audience).of(it.key))
    return Terminal(
        it.key, it.command, guest.backend_id, it.columns, it.rows, "exited" if it.ended else "running", it.exit_code,
        viewers, it.started_at,
    )  # fmt: skip


async def _survey(guest: Guest) -> list[_Described]:
    try:
        link = await guest.link()
    except GuestLost:
        return []
    return (await link.call("quiesce", "terminals.survey", {}, _Survey))[0].terminals


async def _find(computer: Computer, key: str) -> tuple[Guest, _Described]:
    for guest in sorted(computer.guests.values(), key=lambda guest: guest.attached):
        for described in await _survey(guest):
            if described.key == key:
                return guest, described
    raise NotFoundError(f"{computer.name} has no terminal {key!r}; none outlasts a sleep. List them, or open one.")


@handles("terminals.open")
async def open_terminal(request: Request, asked: OpenTerminal) -> Terminal:
    computer, key = request.computer, f"terminal_{os.urandom(6).hex()}"
    guest = await computer.guest(asked.backend)
    if guest.attached:
        await workspace.push(guest)
    header = {
        "key": key, "command": asked.command, "cwd": asked.cwd, "env": jobs.environment(guest),
        "prompt": f"{computer.name}:$PWD$ ", "columns": asked.columns, "rows": asked.rows,
        "startedAt": now_ms(), "limit": MAX_TERMINALS,
    }  # fmt: skip
    described, _ = await jobs.insist(guest, "open-pty", "terminals.start", header, _Described, b"", PATIENCE)
    audience, now = computer.part(_Audience), now_ms()
    audience.unseen = {key: at for key, at in audience.unseen.items() if at > now - _FIRST_VIEWER_MS} | {key: now}
    if guest.attached:
        request.core.spawn(_ended(guest, key))
    return _public(guest, described)


async def _ended(guest: Guest, key: str) -> tuple[int | None, list[str]]:
    """Wait for the exit, and bring back what was changed on an attached backend. Returns what to say of both."""
    report, _ = await jobs.insist(
        guest, "open-pty", "jobs.wait", {"key": key, "until": "ended"}, jobs.Report, b"", None
    )
    guest.computer.touch()
    return report.exit_code, (await jobs.bring_back(guest))[1]


@handles("terminals.list")
async def list_terminals(request: Request, _: Empty) -> TerminalList:
    terminals = []
    for guest in list(request.computer.guests.values()):
        # An attached machine that is away must not hide the terminals of the others.
        with contextlib.suppress(*(BackendUnavailableError,) if guest.attached else ()):
            terminals += [_public(guest, described) for described in await _survey(guest)]
    return TerminalList(sorted(terminals, key=lambda terminal: terminal.started_at))


@handles("terminals.close")
async def close_terminal(request: Request, asked: TerminalReference) -> Terminal:
    guest, described = await _find(request.computer, asked.id)
    link = await guest.link()
    report, _ = await link.call("terminal-signal", "terminals.hang_up", {"key": asked.id}, jobs.Report)
    await jobs.bring_back(guest)
    return _public(guest, msgspec.structs.replace(described, ended=report.ended, exit_code=report.exit_code))


@handles("terminals.attach")
async def attach(request: Request, asked: AttachTerminal) -> "Viewer":
    guest, described = await _find(request.computer, asked.id)
    audience, total = request.computer.part(_Audience), described.totals[0]
    if asked.offset > total:
        raise InvalidRequestError(f"`offset` is {asked.offset}, but the terminal has printed only {total} bytes.")
    if len(audience.of(asked.id)) >= MAX_TERMINAL_VIEWERS:
        raise ComputerProcessLimitError(
            f"The terminal has {MAX_TERMINAL_VIEWERS} viewers, which is the limit. Detach one."
        )
    fresh = audience.unseen.pop(asked.id, 0) > now_ms() - _FIRST_VIEWER_MS and not described.ended
    return Viewer(guest, asked.id, asked.offset, 0 if fresh else total)


class Viewer:
    """One attachment, as the server pumps it. The messages are those of `contract.terminals`."""

    def __init__(self, guest: Guest, key: str, offset: int, live_from: int) -> None:
        self.key = key
        self._guest, self._live_from = guest, live_from
        self._audience = guest.computer.part(_Audience)
        self._audience.viewers.append(self)
        self._counted: int | None = None
        """The offset that the viewer has come to, by its own count."""
        self._messages: asyncio.Queue[bytes | str | None] = asyncio.Queue(2)
        self._showing = guest.computer.core.spawn(self._show(offset))
        self._showing.add_done_callback(lambda _: self._leave())

    async def receive(self) -> bytes | str | None:
        return None if self._showing.done() and self._messages.empty() else await self._messages.get()

    def close(self) -> None:
        self._showing.cancel()
        self._leave()

    def _leave(self) -> None:
        if self in self._audience.viewers:
            self._audience.viewers.remove(self)
        with contextlib.suppress(asyncio.QueueFull):  # Then nobody is waiting.
            self._messages.put_nowait(None)

    async def _show(self, offset: int) -> None:
        code, held = None, b""
        await self._count(offset)
        with contextlib.suppress(GuestLost, HutchError):
            async with contextlib.aclosing(jobs.follow(self._guest, self.key, [offset], paces=True)) as output:
                async for _, start, data in output:
                    if start == offset:
                        held = await self._pass_on(start - len(held), held + data)
                    else:  # Some is no longer kept, and what is may start inside a sequence.
                        if start < self._live_from:  # A full-screen program has to draw what has been dropped.
                            with contextlib.suppress(LinkLost, HutchError):
                                await self._control(TerminalSignal("SIGWINCH"))
                        line = data.find(b"\n", 0, 4096) + 1
                        held = await self._pass_on(start + line, data[line:])
                    offset = start + len(data)
            code, remarks = await _ended(self._guest, self.key)
            if last := held + "".join(f"\r\n[hutch: {remark}]\r\n" for remark in remarks).encode():
                await self._count(max(0, offset - len(last)))
                await self._messages.put(last)
        await self._messages.put(encode(TerminalExit(code)).decode())

    async def _pass_on(self, offset: int, data: bytes) -> bytes:
        """Send output that starts at `offset`. Returns its end, if that must wait for what follows."""
        answers = self._audience.of(self.key)[-1:] == [self]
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
        except (GuestLost, NotFoundError):
            pass  # The viewer is about to be told of the exit.
        except (LinkLost, HutchError) as error:
            if not isinstance(error, HutchError):  # Sending it again might type it twice.
                error = OutcomeUnknownError("The guest was out of reach for a moment. Look whether your input arrived.")
            await self._messages.put(encode(TerminalRefusal(error.code, error.message)).decode())

    async def _control(self, asked: TerminalResize | TerminalSignal) -> None:
        name = "resize" if isinstance(asked, TerminalResize) else "signal"
        header = {"key": self.key, **msgspec.structs.asdict(asked)}
        await (await self._guest.link()).call(f"terminal-{name}", f"terminals.{name}", header, Done)

    async def _type(self, keys: bytes) -> None:
        if self in self._audience.viewers:
            self._audience.viewers.remove(self)
            self._audience.viewers.append(self)
        link, header = await self._guest.link(), {"key": self.key}
        for start in range(0, len(keys), _MESSAGE_BYTES):
            piece = keys[start : start + _MESSAGE_BYTES]
            while not (await link.call("terminal-input", "terminals.write", header, _Typed, piece))[0].taken:
                await link.call("terminal-input", "jobs.write", header, Done, patience=None)  # Until it has been read.
