"""The one-time changes to a machine that `hutch doctor --fix` makes, as root."""

import grp
import os
import pwd
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from hutch.backends import apparmor, ids

_RANGE = 65_536
_FIRST_SUBORDINATE = 100_000


class Change(NamedTuple):
    description: str
    make: Callable[[], object]
    """Raises OSError or CalledProcessError."""


def needed(user: pwd.struct_passwd) -> list[Change]:
    """What this machine lacks for a host that runs as `user`."""
    changes = list(_for_apparmor(user.pw_uid or ids.SANDBOX_ID)) if apparmor.restricts() else []
    return changes + list(_for_subordinates(user) if user.pw_uid else ())


def _command(*argv: str) -> Change:
    return Change(f"Run: {shlex.join(argv)}", lambda: subprocess.run(argv, check=True))


def _put(path: Path, content: bytes, mode: int, owner: int = 0) -> None:
    """Whole or not at all. Its folders stay root's."""
    for folder in reversed(path.parents):
        if not folder.exists():
            folder.mkdir()
            folder.chmod(0o755)
    new = path.with_name(f".{path.name}.new")
    new.write_bytes(content)
    new.chmod(mode)
    os.chown(new, owner, 0)
    new.rename(path)


def _for_apparmor(uid: int) -> Iterator[Change]:
    path, text, launcher = apparmor.profile_path(uid), apparmor.profile(uid), apparmor.launcher_path(uid)
    if launcher.exists() and path.exists() and path.read_bytes() == text.encode():
        return

    def write_and_load() -> None:
        _put(path, text.encode(), 0o644)
        try:
            subprocess.run(["apparmor_parser", "--replace", path], check=True)
        except (OSError, subprocess.CalledProcessError):
            path.unlink()  # It would fail again at every boot.
            raise

    yield Change(f"Write {path}, and load it with apparmor_parser:\n\n{text}", write_and_load)
    yield Change(
        f"Copy /usr/bin/env to {launcher}, which only user {uid} can run",
        lambda: _put(launcher, Path("/usr/bin/env").read_bytes(), 0o500, uid),
    )


def _for_subordinates(user: pwd.struct_passwd) -> Iterator[Change]:
    if lacking := [kind for kind in ("uid", "gid") if not ids.first_subordinate(kind, user.pw_uid)]:
        line = f"{user.pw_name}:{_free_range(user)}:{_RANGE}"
        for kind in lacking:
            yield _add_line(Path(f"/etc/sub{kind}"), line)
    if not shutil.which("newuidmap") and shutil.which("apt-get"):  # Other distributions install it from the start.
        yield _command("apt-get", "install", "--yes", "uidmap")


def _free_range(user: pwd.struct_passwd) -> int:
    """The first id of a range that overlaps no other range, and no known user or group."""
    single = {user.pw_uid, user.pw_gid, *(each.pw_uid for each in pwd.getpwall()), *(g.gr_gid for g in grp.getgrall())}
    taken = [(first, count) for kind in ("uid", "gid") for _, first, count in ids.subordinate_ranges(kind)]
    start = _FIRST_SUBORDINATE
    for first, count in sorted([*taken, *((number, 1) for number in single), (ids.SANDBOX_ID, _RANGE)]):
        if first < start + _RANGE:
            start = max(start, first + count)
    return start


def _add_line(path: Path, line: str) -> Change:
    """Not by usermod, which refuses a user who comes from a directory service."""

    def add() -> None:
        if not path.exists():
            _put(path, b"", 0o644)
        unfinished = path.read_bytes()[-1:] not in (b"", b"\n")
        with path.open("ab") as file:
            file.write(b"\n" * unfinished + os.fsencode(line) + b"\n")

    return Change(f"Add to {path}: {line}", add)
