"""Which paths git ignores, by the ignore files and the indexes that a step has recorded."""

import os
import struct
import weakref
from typing import NamedTuple

from hutch.channel import gitignore
from hutch.channel.steps import ancestors, parent
from hutch.host.steps.entries import Difference
from hutch.host.steps.log import Log

MAX_INDEX_BYTES = 256 * 1024 * 1024
"""Of an index, and of the memory that the names in all of a step's take. Their folders can make that much more."""
_NAME_BYTES = 80
_MAX_RULES = 50_000
_MAX_RULES_BYTES = 4 * 1024 * 1024
"""In all of a step's ignore files. One that does not fit counts as empty."""


class _Index(NamedTuple):
    digests: bytes
    names: set[bytes]
    size: int


_last_index = weakref.WeakKeyDictionary[Log, _Index]()
"""So that a step that writes one ignored file does not cost what the repository holds."""


def tracked_paths(index: bytes, room: int = MAX_INDEX_BYTES) -> set[bytes]:
    """Those in a git index, with their folders, as far as there is room. The format is in gitformat-index(5)."""
    paths: set[bytes] = set()
    try:
        _, version, count = struct.unpack_from(">4sII", index)
        at, path = 12, b""
        for _ in range(count):
            start, at = at, at + (64 if index[at + 60] & 0x40 else 62)
            if version == 4:  # Each path is told by how much to drop from the end of the one before.
                dropped = index[at] & 127
                while index[at] & 128 and dropped < len(path):
                    at += 1
                    dropped = (dropped + 1) << 7 | index[at] & 127
                path, at = path[: len(path) - dropped], at + 1
            end = index.index(b"\0", at)
            path = ((path if version == 4 else b"") + index[at:end])[:4096]
            at = end + 1 if version == 4 else start + (end - start + 8) // 8 * 8
            name = path
            while name and name not in paths:
                if (room := room - len(name) - _NAME_BYTES) < 0:
                    return paths
                paths.add(name)
                name = name.rpartition(b"/")[0]
    except (struct.error, IndexError, ValueError):
        pass
    return paths


class Ignoring:
    """As after one step."""

    def __init__(self, log: Log, number: int) -> None:
        self._log, self._number = log, number
        self._folders: dict[bytes, tuple[gitignore.Ignored | None, bytes]] = {}
        """The rules inside each, or None if it is ignored whole; and the repository that it is in."""
        self._tracked: dict[bytes, set[bytes]] = {}
        self._rules_left, self._rules_bytes_left, self._index_bytes_left = _MAX_RULES, _MAX_RULES_BYTES, MAX_INDEX_BYTES

    def _read(self, path: bytes, most_bytes: int) -> bytes:
        entry = self._log.entry(path, self._number)
        return b"".join(self._log.content(entry)) if entry and entry.is_file and entry.size <= most_bytes else b""

    def _rules(self, path: bytes) -> list[gitignore.Rule]:
        text = self._read(path, min(gitignore.MAX_FILE_BYTES, self._rules_bytes_left))
        self._rules_bytes_left -= len(text)
        if text.count(b"\n") > self._rules_left:
            return []
        self._rules_left -= len(rules := gitignore.rules_in(os.fsdecode(text)))
        return rules

    def _in_index(self, path: bytes) -> set[bytes]:
        entry = self._log.entry(path, self._number)
        if not (entry and entry.is_file and entry.size <= self._index_bytes_left):
            return set()
        if not (index := _last_index.get(self._log)) or index.digests != entry.content:
            names = tracked_paths(b"".join(self._log.content(entry)), self._index_bytes_left)
            size = max(entry.size, sum(map(len, names)) + len(names) * _NAME_BYTES)
            index = _last_index[self._log] = _Index(entry.content, names, size)
        self._index_bytes_left -= index.size
        return index.names

    def _inside(self, folder: bytes) -> tuple[gitignore.Ignored | None, bytes]:
        for path in [] if folder in self._folders else [*reversed(ancestors(folder)), folder]:
            if path not in self._folders:
                self._folders[path] = self._enter(path)
        return self._folders[folder]

    def _enter(self, folder: bytes) -> tuple[gitignore.Ignored | None, bytes]:
        ignored, repository = (gitignore.NOTHING, b"") if folder == b"/" else self._folders[parent(folder)]
        name, prefix = os.fsdecode(folder.rpartition(b"/")[2]), folder.rstrip(b"/")
        if ignored is None or (name and ignored.has(name, True)):
            return None, repository
        ignored, rules = ignored.below(name), self._rules(prefix + b"/.gitignore")
        if self._log.entry(prefix + b"/.git", self._number):
            return gitignore.NOTHING.with_rules(self._rules(prefix + b"/.git/info/exclude") + rules), prefix + b"/"
        return ignored.with_rules(rules), repository

    def has(self, path: bytes, is_folder: bool) -> bool:
        """All of `.git` counts too."""
        if b"/.git/" in path + b"/":
            return True
        ignored, repository = self._inside(parent(path))
        if ignored is not None and not ignored.has(os.fsdecode(path.rpartition(b"/")[2]), is_folder):
            return False
        if repository and repository not in self._tracked:
            self._tracked[repository] = self._in_index(repository + b".git/index")
        return not (repository and path[len(repository) :] in self._tracked[repository])


class Folding:
    """For the differences between two steps. What was deleted is judged by the rules from before."""

    def __init__(self, log: Log, since: int, number: int) -> None:
        self._old, self._new = Ignoring(log, since), Ignoring(log, number)

    def folds(self, difference: Difference) -> bool:
        return (self._new if difference.new else self._old).has(difference.path, difference.is_folder)
