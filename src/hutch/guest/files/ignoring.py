"""What a search, a download or a comparison leaves out: what matches `exclude`, and what git would ignore."""

from __future__ import annotations

import os

from hutch.channel.gitignore import MAX_FILE_BYTES, NOTHING, Ignored, Rule, rules_in
from hutch.guest import scan
from hutch.guest.calls import Refused
from hutch.guest.files.paths import SHORTAGES, open_regular, read_up_to
from hutch.guest.files.patterns import Glob

_EVERYTHING = getattr(Rule("*").name, "pattern", "")


def _read(path: str) -> str:
    """Nothing, if there is no such regular file or it cannot be read."""
    try:
        fd, _ = open_regular(path)
    except (OSError, Refused) as error:
        if isinstance(error, OSError) and error.errno in SHORTAGES:
            raise
        return ""
    try:
        return os.fsdecode(read_up_to(fd, MAX_FILE_BYTES).removeprefix(b"\xef\xbb\xbf"))
    finally:
        os.close(fd)


def _repository(folder: str) -> str:
    """Where the files of `.git` are. For a submodule or a worktree, that is elsewhere."""
    pointer = _read(f"{folder}/.git").removeprefix("gitdir:").strip().replace("\0", "")
    git = os.path.join(folder, pointer or ".git")
    return os.path.join(git, _read(f"{git}/commondir").strip().replace("\0", ""))


def _with_files_of(ignored: Ignored, folder: str, is_searched: bool = False) -> Ignored:
    """With the folder's own rules. A repository starts afresh."""
    rules = rules_in(_read(f"{folder}/.gitignore"))
    if is_searched and [rule.name and rule.name.pattern for rule in rules] == [_EVERYTHING]:
        return NOTHING  # It is a venv or a cache, and was asked for by name.
    if os.path.lexists(f"{folder}/.git"):
        ignored, rules = NOTHING, rules_in(_read(f"{_repository(folder)}/info/exclude")) + rules
    return ignored.with_rules(rules)


class Filter:
    """Says which names in one folder a search leaves out."""

    def __init__(self, ignored: Ignored | None, excluded: list[tuple[Glob, set[int]]]) -> None:
        self._ignored, self._excluded = ignored, excluded

    @classmethod
    def above(cls, root: str, gitignore: bool, exclude: list[str]) -> Filter:
        """With the rules of the folders above `root`. One that ignores `root` itself does not count."""
        globs = [Glob(pattern, anywhere=True) for pattern in exclude]
        ignored, folder = NOTHING, ""
        for name in os.path.realpath(root).split("/")[1:] if gitignore else ():
            ignored = _with_files_of(ignored, folder or "/")
            ignored = NOTHING if ignored.has(name, True) else ignored.below(name)
            folder += f"/{name}"
        return cls(ignored if gitignore else None, [(glob, glob.start) for glob in globs])

    def inside(self, folder: scan.Entry) -> Filter:
        """The filter for a folder that this one has kept."""
        ignored, excluded = self._ignored, self._excluded
        if folder.depth:
            ignored = ignored and ignored.below(folder.name)
            excluded = [(glob, glob.after(states, folder.name)) for glob, states in excluded]
        return Filter(ignored and _with_files_of(ignored, f"/proc/self/fd/{folder.fd()}", not folder.depth), excluded)

    def leaves_out(self, name: str, is_folder: bool) -> bool:
        if self._ignored and self._ignored.has(name, is_folder):
            return True
        return any(glob.names(glob.after(states, name), is_folder) for glob, states in self._excluded)
