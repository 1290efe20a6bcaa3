"""This machine's side of a build: finding the Dockerfile, and listing and reading the files that it may copy."""

import contextlib
import errno
import hashlib
import os
import stat
from collections.abc import Iterator, Sequence

from e2b_dockerfile_utils import PatternMatcher, parse_dockerfile_ast

from hutch.contract.builds import MAX_CONTEXT_FILES, MAX_DOCKERFILE_LENGTH, ContextFile, Reach
from hutch.contract.errors import InvalidRequestError

_PIECE_BYTES = 512 * 1024
_EVERYTHING = Reach(["."])


def _read_text(path: str) -> str:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        if len(text := file.read(MAX_DOCKERFILE_LENGTH + 1)) > MAX_DOCKERFILE_LENGTH:
            raise InvalidRequestError(f"{path} is longer than {MAX_DOCKERFILE_LENGTH} characters.")
        return text


def _sources(text: str) -> list[str]:
    """What COPY and ADD name in the context. Only the host can fill in variables, so one stands for anything."""
    instructions = []
    with contextlib.suppress(ValueError, RecursionError):  # The host will say what is wrong.
        instructions = parse_dockerfile_ast(text).instructions
    words = [
        word
        for each in instructions
        if each.name in ("COPY", "ADD") and not any(flag.startswith("--from") for flag in each.flags)
        for word in each.args[:-1]
    ]
    return [word if set(word).isdisjoint("$\\`\"'") else "." for word in words]


class Context:
    """Sockets, FIFOs and devices are left out. No symlink is followed."""

    def __init__(self, folder: str | None, text: str | None, dockerfile: str | None) -> None:
        self._folder = folder or "."
        if folder is not None and not stat.S_ISDIR(os.stat(folder).st_mode):
            raise OSError(errno.ENOTDIR, "A build's context must be a folder", folder)
        if text is None:
            names = [dockerfile] if dockerfile else ["Dockerfile", "dockerfile", "Containerfile"]
            paths = [os.path.join(self._folder, name) for name in names]
            text = _read_text(dockerfile := next(filter(os.path.exists, paths), paths[0]))
        self.text = text
        self.files: list[ContextFile] = []
        if folder is not None and (sources := _sources(text)):
            self._ignored = self._read_ignored(dockerfile)
            self.files = self._list(reach := Reach(sources))
            if any(file.link and reach.follows(file.path) for file in self.files):
                self.files = self._list(_EVERYTHING)
        self._sizes = {file.path: file.size for file in self.files if file.digest}

    def _read_ignored(self, dockerfile: str | None) -> PatternMatcher:
        paths = [*([f"{dockerfile}.dockerignore"] if dockerfile else []), f"{self._folder}/.dockerignore"]
        path = next(filter(os.path.exists, paths), None)
        try:
            return PatternMatcher(_read_text(path).split("\n") if path else [])
        except ValueError as error:
            raise InvalidRequestError(f"{path}: {error}.") from None

    def _list(self, reach: Reach) -> list[ContextFile]:
        found: list[tuple[str, os.stat_result, bool]] = []
        folders = [""]
        while folders:
            with os.scandir(f"{self._folder}/{(above := folders.pop())}") as entries:
                for entry in sorted(entries, key=lambda entry: entry.name):
                    if not reach.includes(path := above + entry.name):
                        continue
                    is_ignored = self._ignored.matches(path)
                    if entry.is_dir(follow_symlinks=False) and (not is_ignored or self._ignored.may_match_under(path)):
                        folders.append(f"{path}/")
                    elif is_ignored or not (entry.is_file() or entry.is_symlink()):
                        continue
                    found.append((path, entry.stat(follow_symlinks=False), is_ignored))
            if len(found) > MAX_CONTEXT_FILES:
                raise InvalidRequestError(
                    f"The build copies over {MAX_CONTEXT_FILES} files of {self._folder}. List some in .dockerignore."
                )
        files, needed = [], set()
        for path, status, is_ignored in reversed(found):
            if not is_ignored or path in needed:  # An ignored folder stays only for what was let back into it.
                needed.add(os.path.dirname(path))
                files.append(self._describe(path, status))
        return files[::-1]

    def _describe(self, path: str, status: os.stat_result) -> ContextFile:
        place, mode, modified = f"{self._folder}/{path}", stat.S_IMODE(status.st_mode), max(int(status.st_mtime), 0)
        if path.encode(errors="replace").decode() != path:
            raise OSError(errno.EILSEQ, "Its name is not UTF-8. Rename it, or list it in .dockerignore", place)
        if stat.S_ISDIR(status.st_mode):
            return ContextFile(path, mode, modified)
        if stat.S_ISLNK(status.st_mode):
            return ContextFile(path, mode, modified, link=os.readlink(place))
        with open(place, "rb", buffering=0) as file:
            is_large = status.st_size > _PIECE_BYTES
            digest = hashlib.file_digest(file, "sha256") if is_large else hashlib.sha256(file.read())
            return ContextFile(path, mode, modified, file.tell(), f"sha256:{digest.hexdigest()}")

    def pieces(self, paths: Sequence[str]) -> Iterator[bytes]:
        """The content of these listed files, end to end. No piece is empty."""
        held = bytearray()
        for path in paths:
            if (left := self._sizes.get(path)) is None:
                raise InvalidRequestError(f"The host asked for {path!r}, which is not in the build's context.")
            with open(f"{self._folder}/{path}", "rb", buffering=0) as file:
                while left and (part := file.read(min(left, _PIECE_BYTES))):
                    left -= len(part)
                    held += part
                    if len(held) >= _PIECE_BYTES:
                        yield bytes(held)
                        held.clear()
            if left:
                raise OSError(errno.EBUSY, "It shrank during the build", f"{self._folder}/{path}")
        if held:
            yield bytes(held)
