"""What a search, a download or a comparison leaves out: what matches `exclude`, and what git would ignore."""

from __future__ import annotations

import os
import re

from hutch.channel.globs import TOKENS
from hutch.guest import scan
from hutch.guest.calls import Refused
from hutch.guest.files.paths import SHORTAGES, open_regular, read_up_to
from hutch.guest.files.patterns import Glob

_MAX_FILE_BYTES = 1024 * 1024


class _Rule:
    """A line of an ignore file."""

    def __init__(self, line: str) -> None:
        self.negated = line.startswith("!")
        tokens = TOKENS.findall(line.removeprefix("!"))
        while tokens[-1:] == [" "]:
            tokens.pop()
        # To git, braces are characters, and stars cross folders only as a whole name.
        text = "".join(f"\\{token}" if token in ("{", "}") else token for token in tokens)
        names = [re.sub(r"^\*+", "*", name) if name.strip("*") else name[:2] for name in text.split("/")]
        self.glob = Glob("/".join(names).removeprefix("/"))
        self.folders_only = text.endswith("/")
        last = self.glob.parts[-2] if len(self.glob.parts) > 1 and "/" not in text.rstrip("/") else ""
        self.name = None if isinstance(last, str) else last
        """Set if it goes by a name alone, at any depth."""


def _read(path: str) -> str:
    """Nothing, if there is no such regular file or it cannot be read."""
    try:
        fd, _ = open_regular(path)
    except (OSError, Refused) as error:
        if isinstance(error, OSError) and error.errno in SHORTAGES:
            raise
        return ""
    try:
        return os.fsdecode(read_up_to(fd, _MAX_FILE_BYTES).removeprefix(b"\xef\xbb\xbf"))
    finally:
        os.close(fd)


def _rules_in(path: str) -> list[_Rule]:
    rules = []
    for line in re.split("\r?\n|\r$", _read(path)):
        try:
            rules += [_Rule(line)] if line.strip("!/ ") and not line.startswith("#") else []
        except Refused:  # To git too, a malformed pattern matches nothing.
            pass
    return rules


def _repository(folder: str) -> str:
    """Where the files of `.git` are. For a submodule or a worktree, that is elsewhere."""
    pointer = _read(f"{folder}/.git").removeprefix("gitdir:").strip().replace("\0", "")
    git = os.path.join(folder, pointer or ".git")
    return os.path.join(git, _read(f"{git}/commondir").strip().replace("\0", ""))


class _Ignored:
    """The rules that hold in one folder, each with its rank. The highest that matches decides."""

    def __init__(
        self, by_name: list[tuple[int, _Rule]], by_path: list[tuple[int, _Rule, set[int]]], ranks: int,
        any_name: re.Pattern[str] | None = None,
    ) -> None:  # fmt: skip
        self._by_name, self._by_path, self._ranks = by_name, by_path, ranks
        # One search settles most names, however many rules there are.
        self._any_name = any_name or re.compile("|".join(rule.name.pattern for _, rule in by_name if rule.name))

    def has(self, name: str, is_folder: bool) -> bool:
        found = [
            (rank, rule)
            for rank, rule in (self._by_name if self._any_name.match(name) else ())
            if rule.name and rule.name.match(name) and (is_folder or not rule.folders_only)
        ]
        found += [
            (rank, rule)
            for rank, rule, states in self._by_path
            if rule.glob.names(rule.glob.after(states, name), is_folder)
        ]
        return bool(found) and not max(found)[1].negated

    def below(self, name: str) -> _Ignored:
        moved = [(rank, rule, rule.glob.after(states, name)) for rank, rule, states in self._by_path]
        alive = [(rank, rule, states) for rank, rule, states in moved if rule.glob.goes_on(states)]
        return _Ignored(self._by_name, alive, self._ranks, self._any_name)

    def with_files_of(self, folder: str, is_searched: bool = False) -> _Ignored:
        """With the folder's own rules. A repository starts afresh."""
        outer, rules = self, _rules_in(f"{folder}/.gitignore")
        if is_searched and [rule.name and rule.name.pattern for rule in rules] == [_EVERYTHING]:
            return _NOTHING  # It is a venv or a cache, and was asked for by name.
        if os.path.lexists(f"{folder}/.git"):
            outer, rules = _NOTHING, _rules_in(f"{_repository(folder)}/info/exclude") + rules
        if not rules:
            return outer
        ranked = list(enumerate(rules, outer._ranks))
        by_name = outer._by_name + [(rank, rule) for rank, rule in ranked if rule.name]
        by_path = outer._by_path + [(rank, rule, rule.glob.start) for rank, rule in ranked if not rule.name]
        return _Ignored(by_name, by_path, outer._ranks + len(rules))


_NOTHING = _Ignored([], [], 0)
_EVERYTHING = getattr(_Rule("*").name, "pattern", "")


class Filter:
    """Says which names in one folder a search leaves out."""

    def __init__(self, ignored: _Ignored | None, excluded: list[tuple[Glob, set[int]]]) -> None:
        self._ignored, self._excluded = ignored, excluded

    @classmethod
    def above(cls, root: str, gitignore: bool, exclude: list[str]) -> Filter:
        """With the rules of the folders above `root`. One that ignores `root` itself does not count."""
        globs = [Glob(pattern, anywhere=True) for pattern in exclude]
        ignored, folder = _NOTHING, ""
        for name in os.path.realpath(root).split("/")[1:] if gitignore else ():
            ignored = ignored.with_files_of(folder or "/")
            ignored = _NOTHING if ignored.has(name, True) else ignored.below(name)
            folder += f"/{name}"
        return cls(ignored if gitignore else None, [(glob, glob.start) for glob in globs])

    def inside(self, folder: scan.Entry) -> Filter:
        """The filter for a folder that this one has kept."""
        ignored, excluded = self._ignored, self._excluded
        if folder.depth:
            ignored = ignored and ignored.below(folder.name)
            excluded = [(glob, glob.after(states, folder.name)) for glob, states in excluded]
        return Filter(ignored and ignored.with_files_of(f"/proc/self/fd/{folder.fd()}", not folder.depth), excluded)

    def leaves_out(self, name: str, is_folder: bool) -> bool:
        if self._ignored and self._ignored.has(name, is_folder):
            return True
        return any(glob.names(glob.after(states, name), is_folder) for glob, states in self._excluded)
