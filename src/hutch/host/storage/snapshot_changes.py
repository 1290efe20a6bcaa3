"""What has changed since a snapshot.

A temporary guest is started from the snapshot, and it and the Computer's own each describe their files, in one order.
So this works on any backend, in bounded memory, and the host opens none of the files.
"""

import asyncio
import base64
import contextlib
import hashlib
import os
import posixpath
import stat
import string
import zlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Literal, NamedTuple

from hutch.backends.store import Store
from hutch.channel import actions, headers
from hutch.contract.errors import BackendUnavailableError, ComputerFileNotFoundError
from hutch.contract.limits import MAX_EDIT_FILE_BYTES
from hutch.contract.snapshots import CompareSnapshot, FileChange
from hutch.host.computers.backends import Backends
from hutch.host.computers.computer import Computer, PerComputer, make_spec
from hutch.host.computers.link import Done, Link
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request
from hutch.host.core.tasks import Tasks
from hutch.host.files import edits
from hutch.host.storage.snapshots import Snapshots
from hutch.host.storage.sources import Sources

_MAX_ENTRY_BYTES = 64 * 1024
_PATIENCE = 600
"""One large file is read to its end before anything more is said."""
_LENGTHS = (string.ascii_uppercase + string.ascii_lowercase).encode()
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


async def _manifest(link: Link, path: str, temporary: bool, gitignore: bool) -> AsyncGenerator[_Entry, None]:
    header, rest = headers.Manifest(path=path, passing=temporary, gitignore=gitignore), b""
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


def _diff(entry: _Entry, was: _Entry | None, now: _Entry | None, old: bytes | None, new: bytes | None) -> bytes:
    text = edits.diff(os.fsdecode(entry.path), old, new, (was or entry).mode, (now or entry).mode)
    if entry.type == "symlink":  # To git, a file that holds its target and has a mode of its own.
        return text.replace(b" file mode 100755\n", b" file mode 120000\n", not (was and now))
    header, is_binary, _ = text.partition(b"\nBinary files ")
    if not is_binary or any(side and side.size > MAX_EDIT_FILE_BYTES for side in (was, now)):
        return text
    # git refuses the whole of a patch in which one file, be it only a .pyc, has a note in place of its content.
    packed = zlib.compress(new or b"")
    rows = [packed[start : start + 52] for start in range(0, len(packed), 52)]
    lines = b"".join([b"%c%b\n" % (_LENGTHS[len(row) - 1], base64.b85encode(row, pad=True)) for row in rows])
    ids = _blob_id(old), _blob_id(new)
    return b"%b\nindex %b..%b\nGIT binary patch\nliteral %d\n%b\n" % (header, *ids, len(new or b""), lines)


def _blob_id(content: bytes | None) -> bytes:
    if content is None:
        return b"0" * 40
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest().encode()


async def _content(entry: _Entry | None) -> bytes | None:
    """One that is too large to compare by lines gets a stand-in, which makes it binary."""
    if entry is None:
        return None
    if entry.size > MAX_EDIT_FILE_BYTES:
        return b"\0" + entry.fingerprint
    data = bytearray()
    with entry.link.open(actions.SNAPSHOTS_READ, headers.ReadEntry(limit=MAX_EDIT_FILE_BYTES), entry.path) as exchange:
        async for piece in exchange:
            data += piece
            if len(data) > MAX_EDIT_FILE_BYTES:
                raise entry.link.drop("more of a file than was asked for")
    return bytes(data)


class SnapshotChanges:
    def __init__(self, store: Store, tasks: Tasks, backends: Backends, sources: Sources, snapshots: Snapshots) -> None:
        self._store, self._tasks, self._backends = store, tasks, backends
        self._sources, self._snapshots = sources, snapshots
        self._turns = PerComputer(lambda _: asyncio.Lock())

    @contextlib.asynccontextmanager
    async def _temporary_guest(self, computer: Computer, snapshot_id: str) -> AsyncIterator[Link]:
        backend_id = computer.plan.backends[0]
        backend = self._backends[backend_id]
        with self._sources.holding(snapshot_id, computer.image), self._store.scratch_folder() as disk:
            spec = make_spec(self._store, computer.name, computer.plan, backend_id, disk, computer.image, snapshot_id)
            starting = self._tasks.spawn(backend.start(spec))

            async def stop() -> None:
                started = await starting
                await backend.stop(spec, started.identity)

            try:
                started = await asyncio.shield(starting)
                binding = computer.new_binding(backend_id, started.image_digest)
                link = await Link.over(started.stream, binding, {"bind": started.settings}, backend.patience)
                with contextlib.closing(link):
                    if link.closed:
                        raise BackendUnavailableError(f"A guest did not start from {snapshot_id}. Try again.")
                    yield link
            finally:
                await asyncio.shield(self._tasks.spawn(stop()))

    @contextlib.asynccontextmanager
    async def _entries(
        self, request: Request, computer: Computer, snapshot: str | None, top: str, gitignore: bool
    ) -> AsyncIterator[AsyncGenerator[_Entry, None]]:
        """Those of a snapshot, or with None the Computer's own."""
        async with contextlib.AsyncExitStack() as stack:
            if snapshot:
                self._snapshots.check_fit(row := self._sources.find_snapshot(request, snapshot), computer)
                link = await stack.enter_async_context(self._temporary_guest(computer, row["id"]))
            else:
                link = await computer.link()
                if gitignore:
                    (await computer.guest()).require_release(2, "`gitignore`")
            yield await stack.enter_async_context(contextlib.aclosing(_manifest(link, top, bool(snapshot), gitignore)))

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
                    if text := await asyncio.to_thread(_diff, entry, was, now, old, new):
                        yield text
