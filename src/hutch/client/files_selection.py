"""Which of this machine's files are left out: those that match `exclude`, and those that git ignores."""

import errno
import functools
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence

from hutch.channel import globs
from hutch.contract.errors import InvalidRequestError

LeavesOut = Callable[[str, bool], bool]
"""Gets a path from the folder, and whether it is a folder itself."""

_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
"""A git hook has these set for its own repository."""


def git(folder: str, *arguments: str, given: bytes = b"") -> "subprocess.CompletedProcess[bytes]":
    """Ask git something. It writes nothing to the repository, and starts none of its programs."""
    environment = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-C", folder, *arguments]
    return subprocess.run(command, env=environment | {"LC_ALL": "C"}, input=given, capture_output=True)


def excluding(patterns: Sequence[str]) -> LeavesOut:
    """True for what a glob names, and for all that is inside that."""
    try:
        compiled = [globs.Glob(pattern, anywhere=True) for pattern in patterns]
    except globs.Malformed as error:
        raise InvalidRequestError(str(error)) from None

    def leaves_out(path: str, is_folder: bool) -> bool:
        names = path.split("/")
        for glob in compiled:
            states = glob.start
            for depth, name in enumerate(names, 1):
                if glob.names(states := glob.after(states, name), is_folder or depth < len(names)):
                    return True
        return False

    return leaves_out


def ignoring(folder: str) -> LeavesOut:
    """True for what git neither tracks nor would add. A `.git` is kept, and a nested repository has its own rules."""
    kept: set[str] = set()
    repositories = [""]
    while repositories:
        prefix = repositories.pop()
        kept.add(f"{prefix}.git")
        for name in _not_ignored(os.path.join(folder, prefix)):
            path = prefix + name.rstrip("/")
            if _is_repository(os.path.join(folder, path)):
                repositories.append(f"{path}/")
            while path and path not in kept:
                kept.add(path)
                path = os.path.dirname(path)

    def leaves_out(path: str, _: bool) -> bool:
        above, in_git, _rest = f"/{path}".partition("/.git/")
        return (f"{above}/.git"[1:] if in_git else path) not in kept

    return leaves_out


def ignored_from_outside(folder: str, paths: Iterable[str]) -> set[str]:
    """Those that git ignores by a rule in no `.gitignore` of the folder, which a copy of it therefore lacks."""
    if not (_is_repository(folder) or _is_in_repository(folder)):
        return set()

    @functools.cache
    def is_plain(inner: str) -> bool:
        """git refuses a path through a link, and a nested repository has its own rules."""
        place = os.path.join(folder, inner)
        return not inner or (is_plain(os.path.dirname(inner)) and not (os.path.islink(place) or _is_repository(place)))

    asked = b"".join(os.fsencode(f"./{path}\0") for path in paths if is_plain(os.path.dirname(path)))
    prefix = os.fsdecode(git(folder, "rev-parse", "--show-prefix").stdout).removesuffix("\n")
    said = os.fsdecode(git(folder, "check-ignore", "--no-index", "-vz", "--stdin", given=asked).stdout).split("\0")
    return {
        path.removeprefix("./")
        for source, rule, path in zip(said[::4], said[2::4], said[3::4], strict=False)
        if not rule.startswith("!")
        and (os.path.isabs(source) or not (source.startswith(prefix) and source.endswith(".gitignore")))
    }


def _is_repository(path: str) -> bool:
    return os.path.lexists(f"{path}/.git") and not os.path.islink(path)


def _not_ignored(folder: str) -> list[str]:
    listing = "ls-files", "-z", "--cached", "--others", "--exclude-standard"
    if _is_repository(folder) or _is_in_repository(folder):
        done = git(folder, *listing)
    else:
        with tempfile.TemporaryDirectory(prefix="hutch-") as empty:
            git(empty, "init", "--bare", "--template=")
            done = git(folder, f"--git-dir={empty}", "--work-tree=.", *listing)
    if done.returncode:
        said = os.fsdecode(done.stderr).strip().partition("\n")[0]
        raise OSError(errno.EINVAL, f"git cannot say what it ignores there ({said})", folder)
    return [name for name in os.fsdecode(done.stdout).split("\0") if name not in ("", "./")]


def _is_in_repository(folder: str) -> bool:
    """A folder that its repository ignores was asked for by name, so it stands alone."""
    done = git(folder, "check-ignore", "--quiet", ".")
    return done.returncode != 0 and b"not a git repository" not in done.stderr
