"""`computer.files`."""

import contextlib
import copy
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from typing import TYPE_CHECKING, Any, Self, TypeVar

import msgspec

from hutch.client.face import Blocking, Face, blocking, blocking_iterator, resolve, user_text, whole
from hutch.contract import files
from hutch.contract.errors import InvalidRequestError
from hutch.contract.limits import MAX_ENTRIES, MAX_FILE_BYTES

if TYPE_CHECKING:
    from hutch.client.checkouts.merging import AppliedChange

R = TypeVar("R")
_Applied = list["AppliedChange"]
_Path = str | os.PathLike[str]
_Progress = Callable[[int, int | None], object]

_PIECE_BYTES = 1024 * 1024


def _check_text(**arguments: object) -> None:
    """JSON would turn bytes into base64, and that text would land in the file."""
    for name, value in arguments.items():
        if isinstance(value, bytes | bytearray | memoryview):
            raise InvalidRequestError(f"`{name}` is bytes and must be text. Decode it, or use `write_bytes`.")


def _globs(exclude: str | Iterable[str]) -> list[str]:
    return [exclude] if isinstance(exclude, str) else list(exclude)


class AsyncFiles(Face):
    """A relative path inside the Computer starts at /workspace. Every write is atomic, and on disk when it returns."""

    _operations = files.OPERATIONS
    _user: str | None = None

    def as_user(self, user: str | int | None) -> Self:
        """The same operations with a user's permissions, and that user owns what they make. None is the plan's."""
        other = copy.copy(self)
        other._user = user_text(user)
        return other

    async def _call(self, operation: str, asked: Any, reply: type[R], **options: Any) -> R:
        return await super()._call(operation, msgspec.structs.replace(asked, user=self._user), reply, **options)

    async def read(self, path: _Path) -> files.FileContent:
        """A whole UTF-8 file of up to 128 KiB, exactly."""
        return await self._call("files.read", files.ReadFile(resolve(path)), files.FileContent)

    async def read_bytes(self, path: _Path, byte_offset: int = 0, byte_length: int = MAX_FILE_BYTES) -> files.FileBytes:
        """A window of up to 128 KiB of any file. `truncated` says that the file goes on."""
        asked = files.ReadBytes(resolve(path), byte_offset, byte_length)
        return await self._call("files.readBytes", asked, files.FileBytes)

    async def read_lines(self, path: _Path, offset: int = 1, limit: int = 2_000) -> files.FileLines:
        """Up to 128 KiB of lines from a text file of any size. `offset=-20` gives the last twenty."""
        return await self._call("files.readLines", files.ReadLines(resolve(path), offset, limit), files.FileLines)

    async def read_all(self, path: _Path) -> bytes:
        """A whole file of any size, in memory."""
        return b"".join(await whole(lambda: self.stream(path)))

    def stream(self, path: _Path) -> AsyncGenerator[bytes, None]:
        """Yield a file of any size in pieces."""
        return self._pieces(files.Download(resolve(path)))

    def _pieces(self, asked: files.Download) -> AsyncGenerator[bytes, None]:
        asked = msgspec.structs.replace(asked, user=self._user)
        return self._transport.stream(self._operation("files.download"), self._name, asked)

    async def write(self, path: _Path, content: str) -> files.FileWritten:
        """Create or overwrite a file with up to 128 KiB of text. Missing folders are made, and its mode stays."""
        _check_text(content=content)
        return await self._call("files.write", files.WriteFile(resolve(path), content), files.FileWritten)

    async def write_bytes(self, path: _Path, content: bytes, *, mode: int | None = None) -> files.FileWritten:
        """Like `write`, for bytes of any size."""
        if isinstance(content, str):
            raise InvalidRequestError("`content` is text, and `write_bytes` takes bytes. Encode it, or use `write`.")
        view = memoryview(content).cast("B")

        async def pieces() -> AsyncIterator[bytes]:
            for start in range(0, len(view), _PIECE_BYTES):
                yield bytes(view[start : start + _PIECE_BYTES])

        body = bytes(view) if len(view) <= _PIECE_BYTES else pieces
        sent = await self._call("files.upload", files.Upload(resolve(path), mode=mode), files.Transferred, body=body)
        return files.FileWritten(sent.path, sent.bytes)

    async def replace(self, path: _Path, expected_content: str, content: str) -> files.FileWritten:
        """Overwrite a file if it still equals `expected_content`; otherwise raise ComputerFileConflict."""
        _check_text(expected_content=expected_content, content=content)
        asked = files.ReplaceFile(resolve(path), expected_content, content)
        return await self._call("files.replace", asked, files.FileWritten)

    async def edit(self, path: _Path, old_text: str, new_text: str, *, replace_all: bool = False) -> files.FileEdited:
        """Replace the one occurrence of `old_text`, or with `replace_all` each. Every other byte stays."""
        _check_text(old_text=old_text, new_text=new_text)
        asked = files.EditFile(resolve(path), old_text, new_text, replace_all)
        return await self._call("files.edit", asked, files.FileEdited)

    async def patch(self, patch: str, *, cwd: _Path = ".") -> files.PatchOutput:
        """Apply a unified diff or an envelope, whole or not at all. Look at `exit_code`: a misfit does not raise."""
        _check_text(patch=patch)
        return await self._call("files.patch", files.PatchFiles(patch, resolve(cwd)), files.PatchOutput)

    async def list(self, path: _Path = "/", *, limit: int = 100, offset: int = 0) -> files.FileList:
        """One page of a folder, sorted by name."""
        return await self._call("files.list", files.ListFiles(resolve(path), limit, offset), files.FileList)

    async def glob(
        self, path: _Path, pattern: str,
        *, limit: int = MAX_ENTRIES, gitignore: bool = False, exclude: str | Iterable[str] = (),
    ) -> files.GlobMatches:  # fmt: skip
        """The files under `path` that match: `*` stays within a folder, and `**` crosses them."""
        asked = files.GlobFiles(resolve(path), pattern, limit, gitignore, _globs(exclude))
        return await self._call("files.glob", asked, files.GlobMatches)

    async def grep(
        self, path: _Path, pattern: str,
        *, regex: bool = False, ignore_case: bool = False, include: str | None = None, limit: int = MAX_ENTRIES,
        gitignore: bool = False, exclude: str | Iterable[str] = (), context: int = 0, before: int | None = None,
        after: int | None = None, output: files.GrepOutput = "lines",
    ) -> files.GrepMatches:  # fmt: skip
        """The lines in a folder or a file that hold `pattern`, in path order; or only their `files`, or `counts`."""
        asked = files.GrepFiles(
            resolve(path), pattern, regex, ignore_case, include, limit, gitignore, _globs(exclude), context, before,
            after, output,
        )  # fmt: skip
        return await self._call("files.grep", asked, files.GrepMatches)

    async def watch(self, path: _Path = ".", *, recursive: bool = True) -> AsyncGenerator[files.FileEvent, None]:
        """Yield `ready`, and then each change to a folder or a file. It begins when the first event is asked for."""
        asked, begun = files.WatchFiles(resolve(path), recursive, user=self._user), False
        events = self._transport.stream(self._operation("files.watch"), self._name, asked, resume=lambda: asked)
        async with contextlib.aclosing(events):
            async for event in events:
                cut = begun and event.kind == "ready"
                yield files.FileEvent("missed", asked.path, reason="disconnected") if cut else event
                if event.kind == "ended":
                    return
                begun = True

    async def mkdir(self, path: _Path, *, recursive: bool = True) -> files.FilePath:
        """Make a folder. With `recursive`, missing parents are made and one that exists is no error."""
        return await self._call("mkdir", files.MakeFolder(resolve(path), recursive), files.FilePath)

    async def stat(self, path: _Path, *, follow_symlinks: bool = False) -> files.FileInfo:
        return await self._call("files.stat", files.StatFile(resolve(path), follow_symlinks), files.FileInfo)

    async def move(self, path: _Path, to: _Path, *, overwrite: bool = False) -> files.FilePath:
        """Give a file, a folder or a symlink the path `to`. Only a file may overwrite, and only another file."""
        return await self._call("files.move", files.MoveFile(resolve(path), resolve(to), overwrite), files.FilePath)

    async def remove(self, path: _Path, *, recursive: bool = False) -> files.FileRemoved:
        """Remove a file, a symlink or a folder. That nothing is there is no error."""
        return await self._call("files.remove", files.RemoveFile(resolve(path), recursive), files.FileRemoved)

    async def upload(
        self, local_path: _Path, remote_path: _Path,
        *, on_progress: _Progress | None = None, exclude: str | Iterable[str] = (), gitignore: bool = False,
        keep_base: bool = False,
    ) -> files.Transferred:  # fmt: skip
        """Copy a file or a folder in, as `remote_path`. A folder merges into one that is there.

        `on_progress` gets the bytes done and the total. `exclude` and `gitignore` leave out parts of a folder, and
        `keep_base` notes what it held, for `apply`. A fault of this machine's files is an OSError.
        """
        from hutch.client.files_sending import Source, SourceBody

        offload, path = self._transport.waiting.offload, resolve(remote_path)
        source = await offload(Source, os.fspath(local_path), _globs(exclude), gitignore)
        if keep_base and source.is_folder:
            from hutch.client.checkouts import bases

            source.recorder = await offload(bases.Recorder, source.path)

        body = SourceBody(source, self._transport.waiting, on_progress)
        asked = files.Upload(path, source.is_folder, None if source.is_folder else source.mode)
        sent = await self._call("files.upload", asked, files.Transferred, body=body)
        if source.recorder:
            await bases.Bases(self).keep_sent(path, source.path, source.recorder.base)
        return sent

    async def download(
        self, remote_path: _Path, local_path: _Path,
        *, on_progress: _Progress | None = None, exclude: str | Iterable[str] = (), gitignore: bool = False,
    ) -> files.Transferred:  # fmt: skip
        """Copy a file or a folder out, as `local_path`. A folder merges into one that is there.

        `on_progress` gets the bytes done and the total, which is None for a folder. `exclude` and `gitignore` leave out
        parts of a folder. A fault of this machine's files is an OSError.
        """
        from hutch.client.files_receiving import FileSink, FolderSink

        offload, local = self._transport.waiting.offload, os.fspath(local_path)
        info = await self.stat(remote_path, follow_symlinks=True)
        is_folder = info.type == "directory"
        asked = files.Download(resolve(remote_path), is_folder, gitignore, _globs(exclude))
        sink = FolderSink(local) if is_folder else FileSink(local, info.mode)
        try:
            async with contextlib.aclosing(self._pieces(asked)) as pieces:
                async for piece in pieces:
                    await offload(sink.feed, piece)
                    if on_progress:
                        on_progress(sink.done, None if is_folder else info.size)
            await offload(sink.finish)
        finally:
            await offload(sink.close)
        return files.Transferred(local, sink.entries, sink.done)

    async def apply(
        self, local_path: _Path,
        *, remote_path: _Path | None = None, since: str | int | None = None, exclude: str | Iterable[str] = (),
        dry_run: bool = False, keep_mine: bool = False,
    ) -> _Applied:  # fmt: skip
        """Merge what has changed in a folder that was uploaded with `keep_base`, or `since` a snapshot, into yours.

        Your edits and your `.git` stay. A conflict changes nothing and raises ComputerFileConflict, unless `keep_mine`.
        A number for `since` is a step.
        """
        from hutch.client.checkouts.applying import apply

        path = None if remote_path is None else resolve(remote_path)
        return await apply(self, os.fspath(local_path), path, since, _globs(exclude), dry_run, keep_mine)


class Files(Blocking[AsyncFiles]):
    """A relative path inside the Computer starts at /workspace. Every write is atomic, and on disk when it returns."""

    def as_user(self, user: str | int | None) -> "Files":
        """The same operations with a user's permissions, and that user owns what they make. None is the plan's."""
        return Files(self._inner.as_user(user))

    read = blocking(AsyncFiles.read)
    read_bytes = blocking(AsyncFiles.read_bytes)
    read_lines = blocking(AsyncFiles.read_lines)
    read_all = blocking(AsyncFiles.read_all)
    stream = blocking_iterator(AsyncFiles.stream)
    write = blocking(AsyncFiles.write)
    write_bytes = blocking(AsyncFiles.write_bytes)
    replace = blocking(AsyncFiles.replace)
    edit = blocking(AsyncFiles.edit)
    patch = blocking(AsyncFiles.patch)
    list = blocking(AsyncFiles.list)
    glob = blocking(AsyncFiles.glob)
    grep = blocking(AsyncFiles.grep)
    watch = blocking_iterator(AsyncFiles.watch)
    mkdir = blocking(AsyncFiles.mkdir)
    stat = blocking(AsyncFiles.stat)
    move = blocking(AsyncFiles.move)
    remove = blocking(AsyncFiles.remove)
    upload = blocking(AsyncFiles.upload)
    download = blocking(AsyncFiles.download)
    apply = blocking(AsyncFiles.apply)
