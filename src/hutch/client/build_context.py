"""This machine's side of a build: finding the Dockerfile, and listing and reading the files that it may copy."""

import contextlib
import errno
import hashlib
import os
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from e2b_dockerfile_utils import DockerfileInstruction, PatternMatcher, ShellLex, parse_dockerfile_ast

from hutch.client import unlinked
from hutch.contract.builds import MAX_CONTEXT_FILES, MAX_DOCKERFILE_LENGTH, ContextFile, Reach
from hutch.contract.errors import InvalidRequestError

_PIECE_BYTES = 512 * 1024


Fence = Callable[[str], Path]
"""Gives the real path of a file that may be read, and raises for any other."""


def _read_text(path: str, fence: Fence | None) -> str:
    place, opener = (fence(path), unlinked.opener) if fence else (path, None)
    with open(place, encoding="utf-8-sig", errors="replace", opener=opener) as file:
        if len(text := file.read(MAX_DOCKERFILE_LENGTH + 1)) > MAX_DOCKERFILE_LENGTH:
            raise InvalidRequestError(f"{path} is longer than {MAX_DOCKERFILE_LENGTH} characters.")
        return text


def _parse(text: str) -> list[DockerfileInstruction]:
    with contextlib.suppress(ValueError, RecursionError):  # The host will say what is wrong.
        return parse_dockerfile_ast(text).instructions
    return []


def _sources(instructions: list[DockerfileInstruction]) -> list[str]:
    """What COPY and ADD name in the context. Only the host can fill in variables, so one stands for anything."""
    words = [
        word
        for each in instructions
        if each.name in ("COPY", "ADD") and not any(flag.startswith("--from") for flag in each.flags)
        for word in each.args[:-1]
    ]
    return [word if set(word).isdisjoint("$\\`\"'") else "." for word in words]


class Context:
    """Sockets, FIFOs and devices are left out. No symlink is followed, not even one that is made meanwhile."""

    def __init__(
        self, folder: str | None, text: str | None, dockerfile: str | None, fence: Fence | None = None
    ) -> None:
        self._folder, self._fence = str((fence or os.path.realpath)(folder or ".")), fence
        if folder is not None and not stat.S_ISDIR(os.stat(folder).st_mode):
            raise OSError(errno.ENOTDIR, "A build's context must be a folder", folder)
        if text is None:
            names = [dockerfile] if dockerfile else ["Dockerfile", "dockerfile", "Containerfile"]
            paths = [os.path.join(self._folder, name) for name in names]
            text = _read_text(dockerfile := next(filter(os.path.exists, paths), paths[0]), fence)
        self.text, self._instructions = text, _parse(text)
        self.files: list[ContextFile] = []
        if folder is not None and (sources := _sources(self._instructions)):
            self._ignored = self._read_ignored(dockerfile)
            self.files = self._list(sources)
            reach = Reach(sources)
            if any(file.link and reach.follows(file.path) for file in self.files):
                self.files = self._list(["."])
        self._sizes = {file.path: file.size for file in self.files if file.digest}

    def images(self, build_args: Mapping[str, str]) -> list[str]:
        """What FROM and COPY --from name, other than stages."""
        arguments, stages, found = dict[str, str](), set[str](), list[str]()
        expand = ShellLex("\\", env=arguments, skip_unset_env=False).process_word
        with contextlib.suppress(ValueError, RecursionError):
            for each in self._instructions:
                if each.name == "ARG" and not found:
                    for name, _, default in (word.partition("=") for word in each.args):
                        arguments[name] = build_args[name] if name in build_args else expand(default)
                sources = [flag.removeprefix("--from=") for flag in each.flags if flag.startswith("--from=")]
                names = map(expand, each.args[:1] if each.name == "FROM" else sources)
                found += [name for name in names if name.lower() not in stages]
                stages.update(name.lower() for name in each.args[2:] if each.name == "FROM")
        return found

    def _read_ignored(self, dockerfile: str | None) -> PatternMatcher:
        paths = [*([f"{dockerfile}.dockerignore"] if dockerfile else []), f"{self._folder}/.dockerignore"]
        path = next(filter(os.path.exists, paths), None)
        try:
            return PatternMatcher(_read_text(path, self._fence).split("\n") if path else [])
        except ValueError as error:
            raise InvalidRequestError(f"{path}: {error}.") from None

    def _list(self, sources: Sequence[str]) -> list[ContextFile]:
        found: list[tuple[ContextFile, bool]] = []
        folders = [("", [Reach([source]) for source in dict.fromkeys(sources)])]  # Each with the sources that reach it.
        while folders:
            above, reaches = folders.pop()
            fd = unlinked.opener(os.path.join(self._folder, above), os.O_RDONLY | os.O_DIRECTORY)
            with contextlib.ExitStack() as stack:
                stack.callback(os.close, fd)
                for entry in sorted(stack.enter_context(os.scandir(fd)), key=lambda entry: entry.name):
                    path = above + entry.name
                    if not (reaching := [reach for reach in reaches if reach.includes(path)]):
                        continue
                    is_ignored = self._ignored.matches(path)
                    if entry.is_dir(follow_symlinks=False) and (not is_ignored or self._ignored.may_match_under(path)):
                        folders.append((f"{path}/", reaching))
                    elif is_ignored or not (entry.is_symlink() or entry.is_file()):
                        continue
                    if len(found) >= MAX_CONTEXT_FILES:
                        raise InvalidRequestError(
                            f"The build copies over {MAX_CONTEXT_FILES} files of {self._folder}. "
                            "List some in .dockerignore."
                        )
                    found.append((self._describe(path, entry.stat(follow_symlinks=False), fd), is_ignored))
        files, needed = [], set()
        for file, is_ignored in reversed(found):
            if not is_ignored or file.path in needed:  # An ignored folder stays only for what was let back into it.
                if file.path.encode(errors="replace").decode() != file.path:
                    advice = "Its name is not UTF-8. Rename it, or list it in .dockerignore"
                    raise OSError(errno.EILSEQ, advice, f"{self._folder}/{file.path}")
                needed.add(os.path.dirname(file.path))
                files.append(file)
        return files[::-1]

    def _describe(self, path: str, status: os.stat_result, folder: int) -> ContextFile:
        place, mode, modified = f"{self._folder}/{path}", stat.S_IMODE(status.st_mode), max(int(status.st_mtime), 0)
        if stat.S_ISDIR(status.st_mode):
            return ContextFile(path, mode, modified)
        if stat.S_ISLNK(status.st_mode):
            return ContextFile(path, mode, modified, link=os.readlink(os.path.basename(path), dir_fd=folder))
        with open(unlinked.opener(place, os.O_RDONLY, folder), "rb", buffering=0) as file:
            is_large = status.st_size > _PIECE_BYTES
            digest = hashlib.file_digest(file, "sha256") if is_large else hashlib.sha256(file.read())
            return ContextFile(path, mode, modified, file.tell(), f"sha256:{digest.hexdigest()}")

    def pieces(self, paths: Sequence[str]) -> Iterator[bytes]:
        """The content of these listed files, end to end. No piece is empty."""
        held = bytearray()
        for path in paths:
            if (left := self._sizes.get(path)) is None:
                raise InvalidRequestError(f"The host asked for {path!r}, which is not in the build's context.")
            with open(f"{self._folder}/{path}", "rb", buffering=0, opener=unlinked.opener) as file:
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
