"""The user and group ids that a sandbox has.

Its root is always sandboxes' user. With subordinate ids it has 65,535 more, so that files can have owners and a command
can switch user. A host that runs as root has those to spare; another needs a range in /etc/subuid and /etc/subgid.
"""

import functools
import os
import pwd
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hutch.backends import apparmor

SANDBOX_ID = 0x7000_0000
"""The first of 65,536 user and group ids, in a range that neither useradd nor systemd hands out."""
_OTHERS = 65_535


@functools.cache
def is_root() -> bool:
    """Root of the machine, and not merely of a user namespace that an ordinary user made."""
    return os.geteuid() == 0 and Path("/proc/self/uid_map").read_text().split()[:2] == ["0", "0"]


def subordinate_ranges(kind: str) -> list[tuple[str, int, int]]:
    """The owner, first id and length of each range of `uid` or `gid`."""
    with suppress(OSError):
        rows = [line.strip().split(":") for line in os.fsdecode(Path(f"/etc/sub{kind}").read_bytes()).splitlines()]
        return [
            (row[0], int(row[1]), int(row[2])) for row in rows if len(row) == 3 and all(map(str.isdecimal, row[1:]))
        ]
    return []


@functools.cache
def first_subordinate(kind: str, uid: int) -> int | None:
    owners = [str(uid)]
    with suppress(KeyError):
        owners.append(pwd.getpwuid(uid).pw_name)
    return next(
        (first for owner, first, count in subordinate_ranges(kind) if owner in owners and count >= _OTHERS), None
    )


def in_profile() -> list[str]:
    """Arguments to put before a command that makes a user namespace as sandboxes' user."""
    return apparmor.launcher(SANDBOX_ID if is_root() else os.geteuid())


@functools.cache
def has_subordinates() -> bool:
    """A range can be listed and yet unusable, as under no_new_privs, so the first call tries it."""
    if is_root():
        return True
    if not all(first_subordinate(kind, os.geteuid()) and shutil.which(f"new{kind}map") for kind in ("uid", "gid")):
        return False
    try:
        with _namespace("true", []) as probe:
            assign(probe.pid, subordinates=True)
    except OSError:
        return False
    return True


def assign(pid: int, subordinates: bool) -> None:
    """Give the new user namespace of a waiting process its root and, if `subordinates`, the subordinate ids."""
    if not subordinates:
        Path(f"/proc/{pid}/setgroups").write_bytes(b"deny")
    for kind, own in (("uid", os.geteuid()), ("gid", os.getegid())):
        if subordinates and not is_root():
            first = first_subordinate(kind, os.geteuid())
            argv = [f"new{kind}map", str(pid), "0", str(own), "1", "1", str(first), str(_OTHERS)]
            if (done := subprocess.run(argv, capture_output=True)).returncode:
                raise OSError(os.fsdecode(done.stderr).strip())
        else:
            row = b"0 %d %d" % (SANDBOX_ID if is_root() else own, 1 + _OTHERS * subordinates)
            Path(f"/proc/{pid}/{kind}_map").write_bytes(row)


@contextmanager
def _namespace(command: str, arguments: list[str]) -> Iterator["subprocess.Popen[bytes]"]:
    """A process in a new user namespace, which runs the command when the block ends."""
    argv = [*in_profile(), "unshare", "--user", "sh", "-c", 'echo; read _; exec "$@"', "sh", command, *arguments]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if not (process.stdout and process.stdout.readline()):
            raise OSError("a user namespace could not be made")
        yield process


def remove_subordinates_files(paths: list[str]) -> None:
    """Remove what an unprivileged host cannot as itself, because subordinate ids own it."""
    if not is_root() and has_subordinates():
        with suppress(OSError), _namespace("rm", ["-rf", "--", *paths]) as process:
            assign(process.pid, subordinates=True)
