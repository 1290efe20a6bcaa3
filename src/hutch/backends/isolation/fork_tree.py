"""A fork's file tree, built from the arguments that bubblewrap would get. See `fork_server.py`.

Nothing else can write to the tree meanwhile, and no link in it is followed.
"""

import errno
import os
import stat
from collections.abc import Callable

from hutch.backends.isolation import set_up
from hutch.backends.isolation.set_up import MS_NODEV, MS_NOSUID, MS_RDONLY, checked, libc

_mount, _pivot_root, _unmount = libc.mount, libc.pivot_root, libc.umount2
_ROOT = set_up.MOUNTS
"""Where the tree is built. The host makes this folder before it starts any bubblewrap."""
_MS_NOEXEC, _BIND_ALL, _DETACH = 8, 0x5000, 2
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {
    "stdin": "/proc/self/fd/0", "stdout": "/proc/self/fd/1", "stderr": "/proc/self/fd/2", "fd": "/proc/self/fd",
    "core": "/proc/kcore", "ptmx": "pts/ptmx",
}  # fmt: skip
_MACHINE_WIDE = ("sys", "sysrq-trigger", "irq", "bus")
"""In /proc. They can be written only if the sandbox's root is the machine's under another number."""


def check_kernel() -> None:
    """Fail before any fork has mounted something, if this is a Linux before 5.12."""
    set_up.restrict("/", MS_NOSUID, whole_tree=False)


def _make(place: str, is_folder: bool = True, mode: int = 0o755) -> str:
    """Make what is missing of a path of the sandbox. Returns where that is now."""
    path, names = _ROOT, [name for name in place.split("/") if name]
    for count, name in enumerate(names, 1):
        path, is_last = f"{path}/{name}", count == len(names)
        try:
            if is_last and not is_folder:
                os.mknod(path, stat.S_IFREG | 0o444)
            else:
                os.mkdir(path, mode if is_last else 0o755)
        except FileExistsError:
            if name == ".." or stat.S_ISLNK(os.lstat(path).st_mode):
                raise OSError(errno.ELOOP, "") from None
    return path


def _attach(source: str, path: str) -> None:
    """The new mount has the restrictions of the source's."""
    checked(_mount(os.fsencode(source), os.fsencode(path), None, _BIND_ALL, None))


def _bind(source: str, place: str, flags: int = 0) -> None:
    _attach(source, path := _make(place, os.path.isdir(source)))
    set_up.restrict(path, MS_NOSUID | MS_NODEV | flags)


def _bind_read_only_if_there(source: str, place: str) -> None:
    if os.path.exists(source):
        _bind(source, place, MS_RDONLY)


def _proc(place: str) -> None:
    set_up.mount("proc", path := _make(place), "", MS_NOSUID | MS_NODEV | _MS_NOEXEC)
    for name in _MACHINE_WIDE:
        if os.access(f"{path}/{name}", os.W_OK):
            _bind(f"{path}/{name}", f"{place}/{name}", MS_RDONLY)


def _dev(place: str) -> None:
    set_up.mount("tmpfs", path := _make(place), "mode=755")
    for name in _DEVICES:
        os.mknod(f"{path}/{name}", stat.S_IFREG | 0o444)
        _attach(f"/dev/{name}", f"{path}/{name}")
    for name, target in _DEVICE_LINKS.items():
        os.symlink(target, f"{path}/{name}")
    for name in ("shm", "pts"):
        os.mkdir(f"{path}/{name}", 0o755)
    set_up.mount("devpts", f"{path}/pts", "newinstance,ptmxmode=666,mode=620", MS_NOSUID | _MS_NOEXEC)


_STEPS: dict[str, tuple[int, Callable[..., object]]] = {
    "--bind": (2, _bind),
    "--ro-bind": (2, lambda source, place: _bind(source, place, MS_RDONLY)),
    "--ro-bind-try": (2, _bind_read_only_if_there),
    "--proc": (1, _proc),
    "--dev": (1, _dev),
    "--tmpfs": (1, lambda place: set_up.mount("tmpfs", _make(place), "mode=755")),
    "--dir": (1, _make),
    "--perms": (3, lambda mode, name, place: _STEPS[name][1](place, mode=int(mode, 8))),
    "--remount-ro": (1, lambda place: set_up.restrict(_make(place), MS_RDONLY, whole_tree=False)),
    "mount": (3, lambda kind, options, place: set_up.mount(kind, _make(place), options)),
}
"""How many words follow each, and what it does with them. The last is for what the set-up stage would mount."""


def build(store: str, words: list[str]) -> None:
    """Take the steps that `words` spell. Then make the tree the root, and leave all else behind."""
    os.chdir(store)
    umask = os.umask(0)
    while words:
        count, take = _STEPS[words[0]]
        arguments, words = words[1 : 1 + count], words[1 + count :]
        try:
            take(*arguments)
        except OSError as error:
            raise OSError(error.errno, f"mount {arguments[-1]}") from None
    os.umask(umask)
    os.chdir(_ROOT)
    checked(_pivot_root(b".", b"."))  # The old root is now mounted over the new one.
    checked(_unmount(b".", _DETACH))
    os.chdir("/")
