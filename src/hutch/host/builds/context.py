"""A build's context on the host: a listing, from which the files of one COPY are fetched when it is not cached."""

import asyncio
import hashlib
import os
import posixpath
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from hutch.backends import ids
from hutch.contract.builds import ContextFile, Reach
from hutch.contract.errors import ConflictError, InvalidRequestError

_BATCH_BYTES = 1 << 20


def check(files: Sequence[ContextFile]) -> None:
    """Each is new and lies in a listed folder, so none can be written through a symlink or outside the context."""
    folders, seen = {""}, set()
    for file in files:
        folder, name = posixpath.split(file.path)
        is_plain = name not in ("", ".", "..") and file.path == posixpath.join(folder, name)
        if folder not in folders or file.path in seen or not is_plain or "\0" in f"{file.path}{file.link}":
            raise InvalidRequestError(f"`files` has {file.path[:200]!r}, which is not a new name in a listed folder.")
        if len(name.encode()) > 255 or (file.digest and file.link):
            raise InvalidRequestError(f"`files` has {file.path[:200]!r}, which is too long, or is of two kinds.")
        seen.add(file.path)
        if not (file.digest or file.link):
            folders.add(file.path)


class Listing:
    """Checked files by folder, so that a COPY looks only into the folders that it reaches."""

    def __init__(self, files: Sequence[ContextFile]) -> None:
        self._files = files
        self._inside: dict[str, list[int]] = {}
        for place, file in enumerate(files):
            self._inside.setdefault(file.path.rpartition("/")[0], []).append(place)

    def select(self, sources: Sequence[str]) -> list[ContextFile]:
        """In the order of the listing."""
        reach, places, left = Reach(sources), [], list(self._inside.get("", ()))
        while left:
            if reach.includes((file := self._files[place := left.pop()]).path):
                if file.link and reach.follows(file.path):
                    return list(self._files)
                places.append(place)
                left += self._inside.get(file.path, ())
        return [self._files[place] for place in sorted(places)]


def identity(files: Sequence[ContextFile]) -> Sequence[object]:
    return sorted((file.path, file.mode, file.digest, file.link) for file in files)


def _hand_over(path: Path, file: ContextFile) -> None:
    if ids.is_root():
        os.lchown(path, ids.SANDBOX_ID, ids.SANDBOX_ID)
    if not file.link:
        path.chmod(file.mode)
    os.utime(path, (file.modified, file.modified), follow_symlinks=False)


class _Writer:
    """Cuts a stream of bytes into the files that it was promised to be."""

    def __init__(self, folder: Path, files: Sequence[ContextFile]) -> None:
        self._folder, self._files, self._done = folder, files, 0
        self._written, self._digest = 0, hashlib.sha256()

    def take(self, data: memoryview) -> None:
        while self._done < len(self._files):
            file = self._files[self._done]
            path = self._folder / file.path
            if file.link:
                path.symlink_to(file.link)
            elif not file.digest:
                path.mkdir()
            else:
                piece, data = data[: file.size - self._written], data[file.size - self._written :]
                with open(path, "ab") as content:
                    self._written += content.write(piece)
                self._digest.update(piece)
                if self._written < file.size:
                    return
                if f"sha256:{self._digest.hexdigest()}" != file.digest:
                    raise ConflictError(f"{file.path} changed during the build. Build again.")
                self._written, self._digest = 0, hashlib.sha256()
            self._done += 1
        if data:
            raise InvalidRequestError("The upload is longer than the files that were asked for.")

    def finish(self, data: memoryview) -> None:
        self.take(data)
        if self._done < len(self._files):
            raise InvalidRequestError(f"The upload ends within {self._files[self._done].path}.")
        for file in reversed(self._files):
            _hand_over(self._folder / file.path, file)


async def receive(folder: Path, files: Sequence[ContextFile], body: AsyncIterator[bytes] | None) -> None:
    """Fill an empty folder. `body` has the content of each regular file, in their order."""
    writer, held = _Writer(folder, files), bytearray()
    while body and (piece := await anext(body, None)) is not None:
        held += piece
        if len(held) >= _BATCH_BYTES:
            await asyncio.to_thread(writer.take, memoryview(held))
            held = bytearray()
    await asyncio.to_thread(writer.finish, memoryview(held))
