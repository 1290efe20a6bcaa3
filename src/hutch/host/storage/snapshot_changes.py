"""What has changed since a snapshot.

A temporary guest is started from the snapshot, and it and the Computer's own each describe their files, in one order.
So this works on any backend, in bounded memory, and the host opens none of the files.
"""

import asyncio
import contextlib
import os
import posixpath
import stat
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Literal, NamedTuple

from hutch.channel import actions, headers
from hutch.contract.errors import ComputerFileNotFoundError
from hutch.contract.limits import MAX_EDIT_FILE_BYTES
from hutch.contract.snapshots import CompareSnapshot, FileChange
from hutch.host.computers.computer import Computer, PerComputer
from hutch.host.computers.link import Done, Link
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request
from hutch.host.files import edits
from hutch.host.storage.snapshots import Snapshots
from hutch.host.storage.sources import Sources
from hutch.host.storage.temporary_guests import TemporaryGuests

_MAX_ENTRY_BYTES = 64 * 1024
_PATIENCE = 600
"""One large file is read to its end before anything more is said."""
_TYPES: dict[int, Literal["file", "directory", "symlink"]] = {stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}


class _Entry(NamedTuple):
    path: bytes
    mode: int
    size: int
    fingerprint: bytes
    link: Link
    ignored: bool

    @property
    def type(self) -> Literal["file", "directory", "symlink"]:
        return _TYPES.get(stat.S_IFMT(self.mode), "file")


_Difference = tuple[_Entry, _Entry | None, _Entry | None]
"""What to call it by, what it was, and what it is."""


async def _manifest(link: Link, path: str, gitignore: bool) -> AsyncGenerator[_Entry, None]:
    header, rest = headers.Manifest(path=path, gitignore=gitignore), b""
    with link.open(actions.SNAPSHOTS_MANIFEST, header, patience=_PATIENCE) as exchange:
        async for piece in exchange:
            *rows, rest = (rest + piece).split(b"\0")
            for row in rows:
                try:
                    mode, size, fingerprint, name = row.split(b" ", 3)
                    entry = _Entry(name, abs(int(mode)) & 0xFFFF, int(size), fingerprint, link, int(mode) < 0)
                except ValueError:
                    raise link.drop("a malformed manifest") from None
                yield entry
            if len(rest) > _MAX_ENTRY_BYTES:
                raise link.drop("a malformed manifest")
        await exchange.result(Done)


def _alike(was: _Entry, now: _Entry) -> bool:
    return (was.mode, was.fingerprint) == (now.mode, now.fingerprint)


async def _content(entry: _Entry | None) -> edits.Side | None:
    if entry is None:
        return None
    if entry.size > MAX_EDIT_FILE_BYTES:
        return edits.Side(entry.mode, entry.fingerprint, is_large=True)
    data = bytearray()
    with entry.link.open(actions.SNAPSHOTS_READ, headers.ReadEntry(limit=MAX_EDIT_FILE_BYTES), entry.path) as exchange:
        async for piece in exchange:
            data += piece
            if len(data) > MAX_EDIT_FILE_BYTES:
                raise entry.link.drop("more of a file than was asked for")
    return edits.Side(entry.mode, bytes(data))


class SnapshotChanges:
    def __init__(self, temporary_guests: TemporaryGuests, sources: Sources, snapshots: Snapshots) -> None:
        self._temporary_guests, self._sources, self._snapshots = temporary_guests, sources, snapshots
        self._turns = PerComputer(lambda _: asyncio.Lock())

    @contextlib.asynccontextmanager
    async def _entries(
        self, request: Request, computer: Computer, snapshot: str | None, top: str, gitignore: bool
    ) -> AsyncIterator[AsyncGenerator[_Entry, None]]:
        """Those of a snapshot, or with None the Computer's own."""
        async with contextlib.AsyncExitStack() as stack:
            if snapshot:
                self._snapshots.check_fit(row := self._sources.find_snapshot(request, snapshot), computer)
                link, _, _ = await stack.enter_async_context(self._temporary_guests.start(computer, row["id"]))
            else:
                link = await computer.link()
                if gitignore:
                    (await computer.guest()).require_release(2, "`gitignore`")
            yield await stack.enter_async_context(contextlib.aclosing(_manifest(link, top, gitignore)))

    async def _differences(
        self, request: Request, computer: Computer, asked: CompareSnapshot
    ) -> AsyncGenerator[_Difference, None]:
        top = posixpath.normpath(f"/{asked.path.lstrip('/')}")
        async with (
            self._turns[computer],  # One comparison at a time for each Computer.
            self._entries(request, computer, asked.snapshot, top, asked.gitignore) as olds,
            self._entries(request, computer, asked.to, top, asked.gitignore) as news,
        ):
            old, new = await anext(olds, None), await anext(news, None)
            if not (old or new):  # "No changes" would be believed.
                other = asked.to or computer.name
                raise ComputerFileNotFoundError(f"Neither {other} nor the snapshot has {top}. Check the path.")
            while entry := min(filter(None, (old, new)), key=lambda entry: entry.path.split(b"/"), default=None):
                was = old if old and old.path == entry.path else None
                now = new if new and new.path == entry.path else None
                if all(side.ignored for side in (was, now) if side):
                    pass
                elif was and now and was.type != now.type:
                    yield was, was, None
                    yield now, None, now
                elif not (was and now and _alike(was, now)):
                    yield entry, was, now
                old = await anext(olds, None) if was else old
                new = await anext(news, None) if now else new

    @handles("snapshots.changes")
    async def changes(self, request: Request, computer: Computer, asked: CompareSnapshot) -> AsyncIterator[FileChange]:
        async with contextlib.aclosing(self._differences(request, computer, asked)) as differences:
            async for entry, was, now in differences:
                path = entry.path.decode(errors="replace")
                yield FileChange(path, "modified" if was and now else "added" if now else "deleted", entry.type)

    @handles("snapshots.patch")
    async def patch(self, request: Request, computer: Computer, asked: CompareSnapshot) -> AsyncIterator[bytes]:
        async with contextlib.aclosing(self._differences(request, computer, asked)) as differences:
            async for entry, was, now in differences:
                if entry.type != "directory":
                    old, new = await _content(was), await _content(now)
                    if text := await asyncio.to_thread(edits.git_diff, os.fsdecode(entry.path), old, new):
                        yield text
