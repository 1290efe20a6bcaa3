"""System calls by name, for those that Python does not offer and for filters."""

import os

from hutch.guest.libc import libc

_PR_SET_DUMPABLE = 4
_MACHINES = ("x86_64", "aarch64")
_NUMBERS = {
    "chown": (92, None), "fchown": (93, 55), "lchown": (94, None), "fchownat": (260, 54),
    "stat": (4, None), "fstat": (5, 80), "lstat": (6, None), "newfstatat": (262, 79), "statx": (332, 291),
    "open": (2, None), "openat": (257, 56), "mkdir": (83, None), "mkdirat": (258, 34),
    "rename": (82, None), "renameat": (264, 38), "renameat2": (316, 276), "link": (86, None), "linkat": (265, 37),
    "getuid": (102, 174), "geteuid": (107, 175), "getresuid": (118, 148),
    "getgid": (104, 176), "getegid": (108, 177), "getresgid": (120, 150), "getgroups": (115, 158),
    "setuid": (105, 146), "setreuid": (113, 145), "setresuid": (117, 147),
    "setgid": (106, 144), "setregid": (114, 143), "setresgid": (119, 149), "setgroups": (116, 159),
    "setfsuid": (122, 151), "setfsgid": (123, 152), "capget": (125, 90), "capset": (126, 91),
    "getsockopt": (55, 209), "setrlimit": (160, 164), "prlimit64": (302, 261),
    "sysinfo": (99, 179), "sched_getaffinity": (204, 123),
    "seccomp": (317, 277), "pidfd_open": (434, 434), "pidfd_getfd": (438, 438),
}  # fmt: skip
MACHINE = os.uname().machine


def number(name: str) -> int | None:
    """None if this kind of machine has no such call."""
    return _NUMBERS[name][_MACHINES.index(MACHINE)] if MACHINE in _MACHINES else None


def call(name: str, *arguments: int | bytes) -> int:
    """Integers are passed as 32 bits. The kernel may fill a `bytes`, so pass a fresh one for that."""
    if (known := number(name)) is None or (result := libc("syscall", known, *arguments)) < 0:
        raise OSError(f"{name} failed")
    return result


def set_file_ids(uid: int, gid: int) -> None:
    """Those with which this thread alone opens files."""
    libc("setfsgid", gid)
    libc("setfsuid", uid)
    stay_undumpable()


def stay_undumpable() -> None:
    """A change of ids puts back the machine's default, which may open the guest's memory to its commands."""
    libc("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)
