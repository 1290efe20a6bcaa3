"""Faked user and group ids: a process is told that it has the ids that it asked for. The kernel still sees root.

Ids must pass to children, and outlast exec and the death of a parent. A resource limit does all that, so a process's
soft RLIMIT_RTTIME holds the number of its ids in a table. That limit binds only real-time processes.
"""

from __future__ import annotations

import errno
import os
import resource
import struct

from hutch.guest import syscalls
from hutch.guest.intercept import ANY_BIT, Rule
from hutch.guest.stdlib import socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from hutch.guest.intercept import Request

    Ids = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]
    """The real, effective and saved user id; the same for the group; and the other groups."""

USER, GROUP, _GROUPS = 0, 1, 2
_REAL, EFFECTIVE = 0, 1
ROOT: Ids = ((0, 0, 0), (0, 0, 0), ())

_LIMIT = resource.RLIMIT_RTTIME
_HARD = resource.getrlimit(_LIMIT)[1]
_HIGHEST = 1 << 57 if _HARD < 0 else _HARD
_MOST_GROUPS = 65_536
_UNCHANGED = 0xFFFF_FFFF
_marks: dict[Ids, int] = {}
_by_mark: dict[int, Ids] = {}


def of(pid: int) -> Ids:
    return _by_mark.get(resource.prlimit(pid, _LIMIT)[0], ROOT)


def assign(pid: int, ids: Ids) -> None:
    mark = _marks.setdefault(ids, _HIGHEST - len(_marks) - 1)
    _by_mark[mark] = ids
    resource.prlimit(pid, _LIMIT, (mark, _HARD))


def _get(kind: int, which: int) -> Callable[[Request], int]:
    return lambda request: of(request.pid)[kind][which]


def _get_all(kind: int) -> Callable[[Request], int | None]:
    def answer(request: Request) -> int | None:
        if not any(three := of(request.pid)[kind]):
            return None
        for address, value in zip(request.arguments, three, strict=False):
            request.write(address, struct.pack("I", value))
        return 0

    return answer


def _get_groups(request: Request) -> int:
    groups = of(request.pid)[_GROUPS]
    if room := request.integer(0):
        if room < len(groups):
            return -errno.EINVAL
        request.write(request.arguments[1], struct.pack(f"{len(groups)}I", *groups))
    return len(groups)


def _set(kind: int, count: int) -> Callable[[Request], int]:
    """For setuid, setreuid and setresuid, by how many arguments they have, and the same for groups."""

    def answer(request: Request) -> int:
        ids = of(request.pid)
        before, is_root = ids[kind], ids[USER][EFFECTIVE] == 0
        asked = [argument & _UNCHANGED for argument in request.arguments[:count]]
        # Daemons check that there is no way back. Other changes pass, since a program may have kept a capability.
        if 0 in asked and not is_root and 0 not in before:
            return -errno.EPERM
        if count == 1:
            asked = asked * 3 if is_root else [_UNCHANGED, *asked, _UNCHANGED]
        real, effective, saved = [
            old if new == _UNCHANGED else new for old, new in zip(before, [*asked, _UNCHANGED], strict=False)
        ]
        if count == 2 and (asked[_REAL] != _UNCHANGED or asked[EFFECTIVE] not in (_UNCHANGED, before[_REAL])):
            saved = effective
        after = real, effective, saved
        assign(request.pid, (after, ids[GROUP], ids[_GROUPS]) if kind == USER else (ids[USER], after, ids[_GROUPS]))
        return 0

    return answer


def _set_groups(request: Request) -> int:
    if not 0 <= (count := request.integer(0)) <= _MOST_GROUPS:
        return -errno.EINVAL
    if len(listed := request.read(request.arguments[1], 4 * count)) < 4 * count:
        return -errno.EFAULT
    user, group, _ = of(request.pid)
    assign(request.pid, (user, group, struct.unpack(f"{count}I", listed)))
    return 0


def _peer(request: Request) -> int | None:
    """Who is at the other end of a unix socket. That is how PostgreSQL knows its local clients."""
    with open(syscalls.call("pidfd_open", int(request.status(b"Tgid")), 0), "rb", buffering=0) as process:
        fd = syscalls.call("pidfd_getfd", process.fileno(), request.integer(0), 0)
    try:
        connection = socket.socket(fileno=fd)
        try:
            pid = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        finally:
            connection.detach()
    finally:
        os.close(fd)
    if not pid or int.from_bytes(request.read(request.arguments[4], 4), "little") != 12:
        return None
    user, group, _ = of(pid)
    request.write(request.arguments[3], struct.pack("iII", pid, user[EFFECTIVE], group[EFFECTIVE]))
    return 0


RULES = (
    Rule("getuid", _get(USER, _REAL)),
    Rule("getgid", _get(GROUP, _REAL)),
    Rule("geteuid", _get(USER, EFFECTIVE)),
    Rule("getegid", _get(GROUP, EFFECTIVE)),
    Rule("getresuid", _get_all(USER)),
    Rule("getresgid", _get_all(GROUP)),
    Rule("getgroups", _get_groups),
    Rule("setuid", _set(USER, 1), succeeds=True),
    Rule("setgid", _set(GROUP, 1), succeeds=True),
    Rule("setreuid", _set(USER, 2), succeeds=True),
    Rule("setregid", _set(GROUP, 2), succeeds=True),
    Rule("setresuid", _set(USER, 3), succeeds=True),
    Rule("setresgid", _set(GROUP, 3), succeeds=True),
    Rule("setgroups", _set_groups, succeeds=True),
    Rule("getsockopt", _peer, equal={1: socket.SOL_SOCKET, 2: socket.SO_PEERCRED}),
    # sudo and PAM put every limit back, which would change the process's ids.
    Rule("setrlimit", None, succeeds=True, equal={0: _LIMIT}),
    Rule("prlimit64", None, succeeds=True, equal={1: _LIMIT}, any_bit={2: ANY_BIT}),
)
