"""Merging one folder of this machine into another. `theirs` came from a Computer, and `ours` is the user's.

As in git, only files and symlinks count, and of a mode only whether it may be run. Nothing is read or written through
a symlink, and nothing in a `.git`.
"""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from typing import Literal, NamedTuple

from hutch._merge import MergeConflict, Version, merge
from hutch.client.checkouts.bases import Base, Entry, blob_hash, git_mode, is_of_git, same
from hutch.client.files_selection import git
from hutch.contract.errors import ComputerFileConflict
from hutch.contract.limits import MAX_EDIT_FILE_BYTES

_OTHER = Entry(0, b"")
"""A folder, a socket or the like."""


class AppliedChange(NamedTuple):
    path: str
    """From the folder."""
    change: Literal["added", "modified", "merged", "deleted", "conflict"]
    """`merged` has changes of both sides. A `conflict` is left as it is."""
    reason: str | None = None


def parents(path: str) -> list[str]:
    """From the top."""
    names = path.split("/")
    return ["/".join(names[:depth]) for depth in range(1, len(names))]


def _status(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _stamp(path: str) -> tuple[int, int, int] | None:
    status = _status(path)
    return status and (status.st_ino, status.st_size, status.st_ctime_ns)


def is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _read(path: str) -> bytes:
    if os.path.islink(path):
        return os.fsencode(os.readlink(path))
    with open(path, "rb") as file:
        return file.read()


def _describe(path: str, with_content: bool = False) -> Entry | None:
    if not (status := _status(path)):
        return None
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
        return _OTHER
    if status.st_size > MAX_EDIT_FILE_BYTES:
        with open(path, "rb") as file:
            blob = blob_hash(status.st_size)
            while part := file.read(1 << 20):
                blob.update(part)
        return Entry(git_mode(status.st_mode), blob.digest())
    content = _read(path)
    (blob := blob_hash(len(content))).update(content)
    return Entry(git_mode(status.st_mode), blob.digest(), content if with_content and b"\0" not in content else None)


def paths_in(root: str) -> Iterator[str]:
    """Of all that is no folder."""
    pending = [""]
    while pending:
        with os.scandir(os.path.join(root, prefix := pending.pop())) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(f"{prefix}{entry.name}/")
                else:
                    yield prefix + entry.name


def survey(root: str) -> Base:
    return {path: _describe(f"{root}/{path}") for path in paths_in(root)}


class Merge:
    """`plan` only reads, and `carry_out` then writes."""

    def __init__(self, ours: str, theirs: str, base: Base, base_folder: str | None) -> None:
        """`base_folder` has the base's files, if they are not in its entries."""
        self._ours, self._theirs, self._base, self._base_folder = os.path.realpath(ours), theirs, base, base_folder
        self.changes: list[AppliedChange] = []
        self.new_base: Base = {}
        """What the Computer has, wherever that differs from the base."""
        self._stamps: dict[str, tuple[int, int, int] | None] = {}
        self._deleted: set[str] = set()
        self._vacated: set[tuple[str, tuple[int, int, int] | None]] = set()
        """Those in lower case, with their stamps. Where case does not count, a new name may lead to the old file."""

    def plan(self, paths: set[str]) -> None:
        present = paths.intersection(paths_in(self._theirs))
        repositories = self._repositories()
        for path in sorted(paths, key=lambda path: (path in present, path)):  # Deletions make room for the rest.
            if is_of_git(path) or f"{self._ours}/{path}/".startswith(repositories):
                continue
            theirs = _describe(f"{self._theirs}/{path}", with_content=True) if path in present else None
            if not same(theirs, self._base.get(path)):
                self.new_base[path] = theirs
                try:
                    self._decide(path, self._base.get(path), theirs)
                except MergeConflict as conflict:
                    self.changes.append(AppliedChange(path, "conflict", str(conflict)))
        self.changes.sort(key=lambda change: change.path)

    def _repositories(self) -> tuple[str, ...]:
        """Where git keeps its files, if inside the folder. That need not be named `.git`."""
        with contextlib.suppress(FileNotFoundError):
            said = os.fsdecode(git(self._ours, "rev-parse", "--git-dir", "--git-common-dir").stdout)
            return tuple(os.path.realpath(os.path.join(self._ours, line)) + "/" for line in said.splitlines())
        return ()

    def _decide(self, path: str, base: Entry | None, theirs: Entry | None) -> None:
        place = f"{self._ours}/{path}"
        blocker = next((above for above in parents(path) if not is_folder(f"{self._ours}/{above}")), None)
        if theirs and blocker and blocker not in self._deleted and _status(f"{self._ours}/{blocker}"):
            raise MergeConflict(f"inside {blocker}, which is no folder here")
        stamp = None if blocker else _stamp(place)
        is_renamed = theirs and not base and (path.casefold(), stamp) in self._vacated
        ours = None if blocker or is_renamed else _describe(place)
        if ours is _OTHER:
            if not theirs:
                return
            if not is_folder(place) or not all(f"{path}/{inside}" in self._deleted for inside in paths_in(place)):
                raise MergeConflict("not a file here")
            ours = None
        elif not (blocker and _status(f"{self._ours}/{blocker}")):
            self._stamps[path] = stamp
        if same(ours, theirs):
            return
        if same(ours, base):
            self.changes.append(AppliedChange(path, "deleted" if not theirs else "modified" if ours else "added"))
            if not theirs:
                self._deleted.add(path)
                self._vacated.add((path.casefold(), stamp))
        elif self._merge_into_theirs(path, base, ours, theirs):
            self.changes.append(AppliedChange(path, "merged"))

    def _merge_into_theirs(self, path: str, base: Entry | None, ours: Entry | None, theirs: Entry | None) -> bool:
        """False if ours has their change already."""
        sides = base, ours, theirs
        staged, place = f"{self._theirs}/{path}", f"{self._ours}/{path}"
        if not (base and ours and theirs) or len({base.blob, ours.blob, theirs.blob}) < 3 or os.path.islink(staged):
            # No lines need merging, so a hash can stand for the content.
            merged = merge(*[Version(side.mode, b"\0" + side.blob) if side else None for side in sides])
            assert merged and ours
            if merged.content[1:] == ours.blob:
                if merged.mode == ours.mode:
                    return False
                os.unlink(staged)
                shutil.copyfile(place, staged)
        else:
            if max(os.lstat(side).st_size for side in (staged, place)) > MAX_EDIT_FILE_BYTES:
                raise MergeConflict("changed on both sides, and too large to merge")
            mine, others = Version(ours.mode, _read(place)), Version(theirs.mode, _read(staged))
            binary = b"\0" in mine.content or b"\0" in others.content
            merged = merge(Version(base.mode, b"\0" + base.blob if binary else self._content(path, base)), mine, others)
            assert merged
            if merged == mine:
                return False
            os.unlink(staged)
            with open(staged, "xb") as file:
                file.write(merged.content)
        os.chmod(staged, stat.S_IMODE(merged.mode))
        return True

    def _content(self, path: str, base: Entry) -> bytes:
        if self._base_folder:
            return _read(f"{self._base_folder}/{path}")
        if base.content is not None:
            return base.content
        if (found := git(self._ours, "cat-file", "blob", base.blob.hex())).returncode:
            raise MergeConflict("changed on both sides, and what it held at first was not kept")
        return found.stdout

    def carry_out(self) -> None:
        """All is staged first, so that a full disk or a read-only folder changes nothing."""
        changes = [change for change in self.changes if change.change != "conflict"]
        if not changes:
            return
        with tempfile.TemporaryDirectory(prefix=".hutch-", dir=self._ours) as staging:
            written = {change.path: f"{staging}/{n}" for n, change in enumerate(changes) if change.change != "deleted"}
            for path, staged in written.items():
                self._stage(path, staged)
            for change in changes:
                self._check(change.path)
            for path in self._deleted:
                os.unlink(f"{self._ours}/{path}")
            for folder in sorted({above for path in self._deleted for above in parents(path)}, reverse=True):
                if not is_folder(f"{self._theirs}/{folder}"):
                    with contextlib.suppress(OSError):  # It holds files of the user's.
                        os.rmdir(f"{self._ours}/{folder}")
            for path, staged in written.items():
                self._place(path, staged)

    def _stage(self, path: str, staged: str) -> None:
        """A file keeps the mode that the user gave it, but for whether it may be run. A new one follows the umask."""
        source = f"{self._theirs}/{path}"
        if os.path.islink(source):
            os.symlink(os.readlink(source), staged)
            return
        runs = bool(os.stat(source).st_mode & 0o100)
        os.close(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if runs else 0o666))
        shutil.copyfile(source, staged)
        if self._stamps.get(path) and stat.S_ISREG(mode := os.lstat(f"{self._ours}/{path}").st_mode):
            if runs != bool(mode & 0o100):
                mode = mode | (mode & 0o444) >> 2 if runs else mode & ~0o111
            os.chmod(staged, mode & 0o777)

    def _check(self, path: str) -> None:
        place = f"{self._ours}/{path}"
        if path in self._stamps and _stamp(place) != self._stamps[path]:
            raise ComputerFileConflict(f"{place!r} changed just now, so nothing was applied. Try again.")
        folder = self._ours
        for above in parents(path):
            if not is_folder(f"{self._ours}/{above}"):
                break
            folder = f"{self._ours}/{above}"
        if not os.access(folder, os.W_OK):
            raise OSError(errno.EACCES, "The folder is read-only, so nothing was applied", folder)

    def _place(self, path: str, staged: str) -> None:
        for above in parents(path):
            if not is_folder(f"{self._ours}/{above}"):  # A link, which `mkdir` refuses, may have just been made.
                os.mkdir(f"{self._ours}/{above}")
        if is_folder(place := f"{self._ours}/{path}"):
            for folder, _, _ in os.walk(place, topdown=False):
                os.rmdir(folder)
        os.rename(staged, place)
