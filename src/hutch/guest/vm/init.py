"""The guest as the init of a VM.

It boots from an initramfs that holds its runtime, and never looks at the disk until it is bound. So one saved boot
serves every Computer of an image: binding mounts whichever disk is there then, and makes it the root.
"""

from __future__ import annotations

import _thread
import fcntl
import os
import resource
import termios
import time

from hutch.guest.agent import Agent
from hutch.guest.handlers import HANDLERS, find_handler
from hutch.guest.libc import libc
from hutch.guest.main import harden
from hutch.guest.settings import fresh_folders
from hutch.guest.stdlib import signal, socket
from hutch.guest.vm.ports import ChannelPort, open_port, serve_control

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_UNBOUND_SECONDS = 120
_RDONLY, _NOSUID, _NODEV, _REMOUNT, _NOATIME, _BIND, _MOVE = 1, 2, 4, 32, 1024, 4096, 8192
_FIFREEZE, _FITHAW = 0xC004_5877, 0xC004_5878
_RNDADDENTROPY, _RNDRESEEDCRNG = 0x4008_5203, 0x5207
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_PR_CAPBSET_DROP, _CAP_SYS_PTRACE = 24, 19
_CLONE_NEWCGROUP = 0x0200_0000
_RB_AUTOBOOT = 0x0123_4567

_MOUNTS = (
    ("devtmpfs", "/dev", ""),
    ("devpts", "/dev/pts", "gid=5,mode=620,ptmxmode=666"),
    ("tmpfs", "/dev/shm", ""),
    ("proc", "/proc", ""),
    ("sysfs", "/sys", ""),
    ("tmpfs", "/tmp", ""),
    ("tmpfs", "/run", "mode=755"),
)
# `discard` gives deleted files' space back to the host. The next two keep the kernel from busying itself at each start.
_DISK_OPTIONS = "discard,noinit_itable,no_prefetch_block_bitmaps,errors=remount-ro"
_SYSCTLS = {
    "kernel/hostname": "hutch",
    # What a command wrote without asking for a sync reaches the disk within seconds, and not half a minute.
    "vm/dirty_expire_centisecs": "100",
    "vm/dirty_writeback_centisecs": "100",
    "vm/overcommit_memory": "1",  # Runtimes reserve far more than a small VM has. The cgroup judges what they use.
    # As under Docker, which images expect: any user may listen on a low port, and ping.
    "net/ipv4/ip_unprivileged_port_start": "0",
    "net/ipv4/ping_group_range": "0 2147483647",
}


def _libc_or_raise(name: str, *arguments: int | bytes | None) -> None:
    if libc(name, *arguments):
        raise OSError(f"{name}({', '.join([repr(argument)[:60] for argument in arguments])}) failed")


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    arguments = source.encode(), target.encode(), kind.encode(), flags, options.encode()
    if libc("mount", *arguments):
        if not os.path.isdir(target):
            if os.path.lexists(target):  # A command put a file there. The Computer must still boot.
                os.unlink(target)
            os.mkdir(target)
        _libc_or_raise("mount", *arguments)


def _put(path: str, text: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(text.encode())


def _set_up() -> None:
    """All that does not depend on the Computer, so that it is done once for each saved boot."""
    for kind, target, options in _MOUNTS:
        _mount(kind, target, kind, _NOSUID, options)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.symlink(f"/proc/self/fd/{number}", f"/dev/{name}")
    os.symlink("/proc/self/fd", "/dev/fd")
    os.mkdir("/run/lock")
    os.chmod("/run/lock", 0o1777)
    for name in sorted(os.listdir("/modules")):
        with open(f"/modules/{name}", "rb") as module:
            code = module.read()
        _libc_or_raise("init_module", code, len(code), b"")
        os.unlink(f"/modules/{name}")
    for name, value in _SYSCTLS.items():
        _put(f"/proc/sys/{name}", value)
    any_socket = socket.socket()
    fcntl.ioctl(any_socket, _SIOCSIFFLAGS, (b"lo".ljust(16, b"\0") + _IFF_UP.to_bytes(2, "little")).ljust(40, b"\0"))
    any_socket.close()
    _mount("/.hutch", "/.hutch", flags=_BIND)
    _mount("", "/.hutch", flags=_BIND | _REMOUNT | _RDONLY)
    os.mkdir("/disk")
    # The one power of root that would reach into the guest.
    _libc_or_raise("prctl", _PR_CAPBSET_DROP, _CAP_SYS_PTRACE, 0, 0, 0)
    resource.setrlimit(resource.RLIMIT_NOFILE, (65_536, 1_048_576))
    resource.setrlimit(resource.RLIMIT_NPROC, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    for action in HANDLERS:  # Importing is slow under emulation.
        find_handler(action)


def _enter_cgroup() -> dict[str, int]:
    """Returns its limits' files, open. From inside its namespace, `nsdelegate` lets nobody open them to any effect."""
    _mount("cgroup2", "/cgroup", "cgroup2", options="nsdelegate")
    _put("/cgroup/cgroup.subtree_control", "+cpu +memory +pids")
    os.mkdir("/cgroup/computer")
    _put("/cgroup/computer/cgroup.procs", "1")
    limits = {name: os.open(f"/cgroup/computer/{name}", os.O_WRONLY) for name in ("cpu.max", "memory.max", "pids.max")}
    _libc_or_raise("unshare", _CLONE_NEWCGROUP)
    _mount("cgroup2", "/sys/fs/cgroup", "cgroup2", _NOSUID | _NODEV)
    return limits


def refresh(seconds: float, seed: bytes) -> None:
    """Every copy of a saved boot wakes with the same random state, and with the time at which it was saved."""
    time.clock_settime(time.CLOCK_REALTIME, seconds)
    with open("/dev/urandom", "wb", buffering=0) as pool:
        fcntl.ioctl(
            pool, _RNDADDENTROPY, (len(seed) * 8).to_bytes(4, "little") + len(seed).to_bytes(4, "little") + seed
        )
        fcntl.ioctl(pool, _RNDRESEEDCRNG)


class Init(Agent):
    def __init__(self, image_digest: str) -> None:
        super().__init__(image_digest)
        self.on_bind = self._enter_disk
        self._limits = _enter_cgroup()
        self._disk: int | None = None
        self._halting = _thread.allocate_lock()
        self._unbound = self.loop.later(_UNBOUND_SECONDS, self.exit)  # Its host may die before it can bind.

    def _enter_disk(self, settings: dict[str, Any]) -> None:
        self._unbound.cancel()
        try:
            for name, value in settings["cgroup"].items():
                os.write(self._limits[name], value.encode())
            _mount("", "/tmp", flags=_REMOUNT, options=f"size={settings['tmpMiB']}m")
            _mount("/dev/vda", "/disk", "ext4", _NOATIME, _DISK_OPTIONS)
            self._disk = os.open("/disk", os.O_RDONLY)
            originals = {place: f"/disk{place}" for place in ("/tmp", "/run") if not os.path.islink(f"/disk{place}")}
            fresh_folders.fill(originals)
            for path in ("/dev", "/proc", "/sys", "/tmp", "/run", "/.hutch"):
                _mount(path, f"/disk{path}", flags=_MOVE)
            os.chdir("/disk")
            _mount(".", "/", flags=_MOVE)
            os.chroot(".")
            os.chdir("/")
        except OSError as error:
            print(f"The Computer's disk could not be mounted: {error}. Restore a snapshot.", flush=True)
            termios.tcdrain(1)
            self.exit()
        for path in ("/workspace", "/root"):
            if not os.path.lexists(path):
                os.mkdir(path)
        if (settings.get("cwd") or "").startswith(("/tmp/", "/run/")):
            os.makedirs(settings["cwd"], exist_ok=True)

    def freeze(self) -> None:
        """Put everything on the disk, and hold back all writers."""
        self._ask_disk(_FIFREEZE)

    def thaw(self) -> None:
        self._ask_disk(_FITHAW)

    def _ask_disk(self, request: int) -> None:
        try:
            if self._disk is not None:
                fcntl.ioctl(self._disk, request)
        except OSError:  # It is in that state already.
            pass

    def exit(self) -> None:
        with self._halting:
            try:
                os.kill(-1, signal.SIGKILL)
            except ProcessLookupError:
                pass
            self.freeze()
            libc("reboot", _RB_AUTOBOOT)  # QEMU exits instead.


def main() -> None:
    harden()
    _set_up()
    with open("/image", "rb") as digest:
        init = Init(digest.read().decode())
    ChannelPort(init, open_port(1), refresh)
    orders = {b"ping": lambda: None, b"freeze": init.freeze, b"thaw": init.thaw, b"halt": init.exit}
    _thread.start_new_thread(serve_control, (open_port(2), orders))
    init.loop.run()
