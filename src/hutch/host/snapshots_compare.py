"""What has changed since a snapshot.

A passing guest is started from the snapshot, and it and the Computer's own each describe their files, in one order.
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

from hutch.contract.errors import BackendUnavailableError, ComputerFileNotFoundError
from hutch.contract.limits import MAX_EDIT_FILE_BYTES
from hutch.contract.snapshots import CompareSnapshot, FileChange
from hutch.host import edits, origins, snapshots
from hutch.host.computer import Computer
from hutch.host.guest import new_binding
from hutch.host.link import Done, Link
from hutch.host.registry import handles
from hutch.host.request import Request

_MAX_ENTRY_BYTES = 8192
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

    @property
    def type(self) -> Literal["file", "directory", "symlink"]:
        return _TYPES.get(stat.S_IFMT(self.mode), "file")


_Difference = tuple[_Entry, _Entry | None, _Entry | None]
"""What to call it by, what it was, and what it is."""


@contextlib.asynccontextmanager
async def _passing_guest(computer: Computer, snapshot_id: str) -> AsyncIterator[Link]:
    core, backend_id = computer.core, computer.plan.backends[0]
    backend = core.backend(backend_id)
    with origins.holding(core, snapshot_id, computer.image), core.store.scratch_folder() as disk:
        spec = origins.spec(
            core, computer.name, computer.plan, backend_id, disk / backend_id, computer.image, snapshot_id
        )
        starting = core.spawn(backend.start(spec))

        async def stop() -> None:
            started = await starting
            await backend.stop(spec, started.identity)

        try:
            started = await asyncio.shield(starting)
            binding = new_binding(computer, backend_id, started.image_digest)
            link = await Link.over(started.stream, binding, {"bind": started.settings}, backend.patience)
            with contextlib.closing(link):
                if link.closed:
                    raise BackendUnavailableError(f"A guest did not start from {snapshot_id}. Try again.")
                yield link
        finally:
            await asyncio.shield(core.spawn(stop()))


async def _manifest(link: Link, path: str, passing: bool) -> AsyncGenerator[_Entry, None]:
    header, rest = {"path": path, "passing": passing}, b""
    with link.open("file-snapshot", "snapshots.manifest", header, patience=_PATIENCE) as exchange:
        async for piece in exchange:
            *rows, rest = (rest + piece).split(b"\0")
            for row in rows:
                try:
                    mode, size, fingerprint, name = row.split(b" ", 3)
                    entry = _Entry(name, int(mode) & 0xFFFF, int(size), fingerprint, link)
                except ValueError:
                    raise link.drop("a malformed manifest") from None
                yield entry
            if len(rest) > _MAX_ENTRY_BYTES:
                raise link.drop("a malformed manifest")
        await exchange.result(Done)


async def _differences(request: Request, asked: CompareSnapshot) -> AsyncGenerator[_Difference, None]:
    computer, top = request.computer, posixpath.normpath(f"/{asked.path.lstrip('/')}")
    async with request.core.naming(f"compare:{computer.id}"):  # One passing guest at a time for each Computer.
        snapshots.check_fit(row := origins.find_snapshot(request, asked.snapshot), computer)
        async with (
            _passing_guest(computer, row["id"]) as link,
            contextlib.aclosing(_manifest(link, top, True)) as olds,
            contextlib.aclosing(_manifest(await computer.link(), top, False)) as news,
        ):
            old, new = await anext(olds, None), await anext(news, None)
            if not (old or new):  # "No changes" would be believed.
                raise ComputerFileNotFoundError(f"Neither {computer.name} nor the snapshot has {top}. Check the path.")
            while entry := min(filter(None, (old, new)), key=lambda entry: entry.path.split(b"/"), default=None):
                was = old if old and old.path == entry.path else None
                now = new if new and new.path == entry.path else None
                if was and now and was.type != now.type:
                    yield was, was, None
                    yield now, None, now
                elif not (was and now and _alike(was, now)):
                    yield entry, was, now
                old = await anext(olds, None) if was else old
                new = await anext(news, None) if now else new


def _alike(was: _Entry, now: _Entry) -> bool:
    return (was.mode, was.fingerprint) == (now.mode, now.fingerprint)


@handles("snapshots.changes")
async def changes(request: Request, asked: CompareSnapshot) -> AsyncIterator[FileChange]:
    async with contextlib.aclosing(_differences(request, asked)) as differences:
        async for entry, was, now in differences:
            path = entry.path.decode(errors="replace")
            yield FileChange(path, "modified" if was and now else "added" if now else "deleted", entry.type)


@handles("snapshots.patch")
async def patch(request: Request, asked: CompareSnapshot) -> AsyncIterator[bytes]:
    async with contextlib.aclosing(_differences(request, asked)) as differences:
        async for entry, was, now in differences:
            if entry.type != "directory":
                old, new = await _content(was), await _content(now)
                if text := await asyncio.to_thread(_diff, entry, was, now, old, new):
                    yield text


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
    with entry.link.open("file-read", "snapshots.read", {"limit": MAX_EDIT_FILE_BYTES}, entry.path) as exchange:
        async for piece in exchange:
            data += piece
            if len(data) > MAX_EDIT_FILE_BYTES:
                raise entry.link.drop("more of a file than was asked for")
    return bytes(data)
