"""A three-way merge of one path, as git makes it. `hutch apply` and a step's revert both stand on it.

Lines are merged by `git merge-file`, which is run only when both sides have changed the content of one file.
"""

import os
import stat
import subprocess
import tempfile
from typing import NamedTuple, TypeVar

from hutch.contract.errors import BackendUnavailableError

T = TypeVar("T")

_MAX_CONFLICTS = 127
"""git's exit code counts conflicts up to this. A higher one is its own failure."""


class MergeConflict(Exception):
    """Its text says why, in words that can follow a file's name."""


class Version(NamedTuple):
    """What is at a path."""

    mode: int
    """With the bits of its type, as in `st_mode`."""
    content: bytes = b""
    """A file's bytes, or a symlink's target."""


def merge(base: Version | None, ours: Version | None, theirs: Version | None) -> Version | None:
    """`base` with the changes of both sides, or MergeConflict. None stands for an absent path."""
    if theirs in (base, ours):
        return ours
    if ours == base:
        return theirs
    if ours is None or theirs is None:
        raise MergeConflict("deleted on one side and changed on the other")
    if base is None:
        raise MergeConflict("added on both sides")
    if len({stat.S_IFMT(side.mode) for side in (base, ours, theirs)}) > 1:
        raise MergeConflict("changed on both sides, and of another type on one")
    mode = _changed(base.mode, ours.mode, theirs.mode, "given another mode on each side")
    if not stat.S_ISREG(mode):
        return Version(mode, _changed(base.content, ours.content, theirs.content, "given another target on each side"))
    return Version(mode, merge_content(base.content, ours.content, theirs.content))


def merge_content(base: bytes, ours: bytes, theirs: bytes) -> bytes:
    """Blocks while git runs. Bytes are never decoded, so line endings and encodings stay as they are."""
    if len({base, ours, theirs}) < 3 or any(b"\0" in side for side in (base, ours, theirs)):
        return _changed(base, ours, theirs, "binary, and changed on both sides")
    with tempfile.TemporaryDirectory(prefix="hutch-merge-") as folder:
        sides = {"ours": ours, "base": base, "theirs": theirs}
        for name, content in sides.items():
            with open(f"{folder}/{name}", "wb") as file:
                file.write(content)
        # No repository and no settings, so that the result is the same for everyone.
        environment = {"PATH": os.getenv("PATH", os.defpath), "GIT_DIR": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        try:
            git = subprocess.run(["git", "merge-file", "-p", *sides], cwd=folder, env=environment, capture_output=True)
        except FileNotFoundError:
            raise BackendUnavailableError("Merging two changes to one file takes git. Install it.") from None
    if 0 < git.returncode <= _MAX_CONFLICTS:
        raise MergeConflict("changed in the same place on both sides")
    if git.returncode:
        raise BackendUnavailableError(f"git could not merge a file: {git.stderr.decode(errors='replace').strip()}")
    return git.stdout


def _changed(base: T, ours: T, theirs: T, conflict: str) -> T:
    """The side that has changed, of a value that cannot be merged in parts."""
    if theirs in (base, ours):
        return ours
    if ours == base:
        return theirs
    raise MergeConflict(conflict)
