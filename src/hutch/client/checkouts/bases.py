"""The base of a merge: what a folder's files were when they were sent, or last applied.

It is kept among the Computer's own files, so forks, snapshots and backups have it, and it goes with the Computer. Each
folder that was sent has a folder under `BASES_FOLDER`, named by a hash of its path in the Computer:

| file                                | holds                                                |
|-------------------------------------|------------------------------------------------------|
| `origin`                            | an `Origin`                                          |
| `sent`                              | a `Base`                                             |
| the `key` of a folder applied to    | a `Base` of what has changed, and been applied there |
| `BASE_UNDONE`                       | marks, which say that the files are older than this  |

The Computer can write to these, so nothing in them is trusted to be true or to be a safe path.
"""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

import msgspec

from hutch.client.files_selection import LeavesOut, ignoring
from hutch.contract.errors import ComputerFileNotFoundError, ConflictError, HutchError, NotFoundError
from hutch.contract.files import BASE_UNDONE, BASES_FOLDER, base_folder
from hutch.contract.limits import MAX_EDIT_FILE_BYTES, MAX_ENTRIES

if TYPE_CHECKING:
    from hutch.client.files import AsyncFiles

T = TypeVar("T")

KEPT_BYTES = 64 * 1024 * 1024
"""Of text in one base. Other files have only their hash there, by which the checkout's git may still find them."""
_MAX_RECORD_BYTES = 512 * 1024 * 1024


class Entry(msgspec.Struct, frozen=True, array_like=True):
    """A file or a symlink, as git sees it."""

    mode: int
    blob: bytes
    content: bytes | None = None


Base = dict[str, Entry | None]
"""By path from the folder. None is a deletion."""


class Origin(msgspec.Struct, frozen=True):
    path: str
    """In the Computer."""
    key: str
    """Of the folder that it was sent from."""


def key(folder: str) -> str:
    """Stands for a folder of this machine, whose path the Computer need not learn."""
    return hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()[:32]


def same(one: Entry | None, other: Entry | None) -> bool:
    return (one and (one.mode, one.blob)) == (other and (other.mode, other.blob))


def is_of_git(path: str) -> bool:
    """In any case of letters, since some file systems know no difference."""
    return ".git" in path.lower().split("/")


def git_mode(mode: int) -> int:
    return stat.S_IFLNK if stat.S_ISLNK(mode) else stat.S_IFREG | (0o755 if mode & 0o100 else 0o644)


def blob_hash(size: int) -> "hashlib._Hash":
    return hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)


class Recorder:
    """Makes a base of the very bytes that an upload sends. What git ignores is left out, as it is when applying."""

    def __init__(self, folder: str) -> None:
        self._ignored: LeavesOut = lambda *_: False
        with contextlib.suppress(OSError):  # Without git, the base is larger and just as true.
            self._ignored = ignoring(folder)
        self.base: Base = {}
        self._room = KEPT_BYTES

    def restart(self) -> None:
        self.base, self._room = {}, KEPT_BYTES

    def passing(self, path: str, mode: int, size: int, parts: Iterable[bytes]) -> Iterator[bytes]:
        if is_of_git(path) or self._ignored(path, False):
            yield from parts
            return
        blob, kept = blob_hash(size), bytearray() if size <= min(self._room, MAX_EDIT_FILE_BYTES) else None
        for part in parts:
            blob.update(part)
            kept = None if kept is None or b"\0" in part else kept + part
            yield part
        self._room -= len(kept or b"")
        self.base[path] = Entry(git_mode(mode), blob.digest(), None if kept is None else bytes(kept))


class Bases:
    """Those of one Computer."""

    def __init__(self, files: "AsyncFiles") -> None:
        self._files = files.as_user("root")

    async def keep_sent(self, path: str, folder: str, sent: Base) -> None:
        """An upload leaves what an earlier one brought, so the base does too."""
        origin = Origin(os.path.normpath(path), key(folder))
        earlier: Base = {}
        try:
            with contextlib.suppress(NotFoundError, ConflictError):
                earlier = await self.load(origin, folder)
            await self._files.remove(_place(origin), recursive=True)
            await self._write_base(origin, "sent", earlier | sent)
            await self._write(origin, "origin", origin)
        except HutchError as error:
            message = f"The files are in {path}, but what they were could not be noted. {error.message}"
            raise type(error)(message, **error.details, baseNotKept=True) from None

    async def keep_applied(self, origin: Origin, folder: str, applied: Base) -> None:
        await self._write_base(origin, key(folder), await self._read_base(origin, key(folder)) | applied)

    async def load(self, origin: Origin, folder: str) -> Base:
        with contextlib.suppress(ComputerFileNotFoundError):
            await self._files.stat(f"{_place(origin)}/{BASE_UNDONE}")
            raise ConflictError(
                f"A rewind, a revert or a fork has taken back an upload to {origin.path!r}, or a restore, so applying "
                "could take your own edits out of your files. Name that folder, as in NAME:PATH, and give `since` a "
                "step (--since-step) or a snapshot (--since) from before the work that you want."
            )
        return await self._read_base(origin, "sent") | await self._read_base(origin, key(folder))

    async def find(self, path: str | None, folder: str) -> Origin:
        """The one at `path`; or else the one that was sent from `folder`, or the only one."""
        origins = []
        with contextlib.suppress(ComputerFileNotFoundError):
            for entry in (await self._files.list(BASES_FOLDER, limit=MAX_ENTRIES)).entries:
                with contextlib.suppress(ComputerFileNotFoundError):
                    origins.append(await self._read(f"{BASES_FOLDER}/{entry.name}/origin", Origin))
        if path:
            origins = [origin for origin in origins if origin.path == os.path.normpath(path)]
        origins = [origin for origin in origins if origin.key == key(folder)] or origins
        if not origins:
            raise NotFoundError(
                f"Nothing says what {path or 'the folder'} held at first. Send it with `hutch cp`, `--with` or "
                "`keep_base=True`, or give `since` a snapshot (--since) or a step (--since-step)."
            )
        if len(origins) > 1:
            paths = ", ".join(sorted(repr(origin.path) for origin in origins))
            raise ConflictError(f"Several folders were sent: {paths}. Name one, as in NAME:PATH.")
        return origins[0]

    async def _read_base(self, origin: Origin, name: str) -> Base:
        try:
            spelled = await self._read(f"{_place(origin)}/{name}", dict[bytes, Entry | None])
        except ComputerFileNotFoundError:
            return {}
        return {os.fsdecode(path): entry for path, entry in spelled.items()}

    async def _write_base(self, origin: Origin, name: str, base: Base) -> None:
        await self._write(origin, name, {os.fsencode(path): entry for path, entry in base.items()})

    async def _write(self, origin: Origin, name: str, value: object) -> None:
        await self._files.write_bytes(f"{_place(origin)}/{name}", msgspec.msgpack.encode(value), mode=0o600)

    async def _read(self, path: str, shape: type[T]) -> T:
        data = bytearray()
        async with contextlib.aclosing(self._files.stream(path)) as pieces:
            async for piece in pieces:
                data += piece
                if len(data) > _MAX_RECORD_BYTES:
                    break
        try:
            return msgspec.msgpack.decode(data, type=shape)
        except (msgspec.DecodeError, RecursionError):
            raise ConflictError(f"{path} is damaged. Remove its folder, and give `since` a snapshot.") from None


def _place(origin: Origin) -> str:
    return base_folder(origin.path)
