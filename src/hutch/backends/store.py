"""The part of a home that guests' files live in, and the user that owns them.

A sandbox's root is an ordinary user outside it. For an unprivileged host that is the host's own user. A host that runs
as root must not lend its uid: even with no capability, the owner of /dev/null and /proc can change their modes for the
whole machine. It starts sandboxes as SANDBOX_ID instead. That user cannot pass through the home, which is private, so
it enters by a mount namespace in which the store is also at a path that it can reach.
"""

import asyncio
import functools
import os
import subprocess
import threading
from pathlib import Path

from hutch.backends import runtime
from hutch.contract.errors import BackendUnavailableError

SANDBOX_ID = 0x7000_0000
"""The first of 65,536 user and group ids, in a range that neither useradd nor systemd hands out."""
_DOOR = Path("/mnt")


@functools.cache
def is_root() -> bool:
    """Root of the machine, and not merely of a user namespace that an ordinary user made."""
    return os.geteuid() == 0 and Path("/proc/self/uid_map").read_text().split()[:2] == ["0", "0"]


def sync_folder(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


class Store:
    def __init__(self, home: Path) -> None:
        self.path = home / "store"
        self.disks = self.path / "disks"
        self.run = self.path / "run"
        """Sockets and last words of live guests."""
        self._trash = self.path / "trash"
        self._lock = threading.Lock()
        self._namespace: int | None = None
        self._runtime: Path | None = None
        self._trashed = asyncio.Event()
        for folder in (self.path, self.disks, self.run, self._trash):
            self.make_folder(folder)

    def make_folder(self, path: Path, mode: int = 0o755) -> None:
        """Make a folder, if it is missing, that belongs to sandboxes' user."""
        try:
            path.mkdir()
        except FileExistsError:
            return
        path.chmod(mode)
        if is_root():
            os.chown(path, SANDBOX_ID, SANDBOX_ID)

    def runtime(self) -> Path:
        """The guest's runtime. The first call in a home builds it, so make that from a thread."""
        with self._lock:
            self._runtime = self._runtime or runtime.ensure(self.path / "runtimes")
            return self._runtime

    def launcher(self) -> list[str]:
        """Arguments to put before a command so that it runs as sandboxes' user. It finds the store by `seen`."""
        if not is_root():
            return []
        with self._lock:
            self._namespace = self._namespace or self._make_namespace()
        return ["nsenter", f"--mount=/proc/{os.getpid()}/fd/{self._namespace}", f"-S{SANDBOX_ID}", f"-G{SANDBOX_ID}"]

    def seen(self, path: Path) -> str:
        """A path in the store, as a command that `launcher` started finds it."""
        return str(_DOOR / path.relative_to(self.path) if is_root() else path)

    def _make_namespace(self) -> int:
        script = f'mount --bind "$0" {_DOOR} && echo && read _'
        argv = ["unshare", "--mount", "--propagation", "slave", "sh", "-c", script, str(self.path)]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as holder:
            if holder.stdout and holder.stdout.readline():
                return os.open(f"/proc/{holder.pid}/ns/mnt", os.O_RDONLY)
            said = holder.communicate()[1].decode(errors="replace").strip()
        raise BackendUnavailableError(
            f"As root, Hutch needs a mount namespace to start sandboxes as an unprivileged user ({said}). "
            "Run Hutch as an ordinary user, or give its container --privileged."
        )

    def discard(self, path: Path) -> None:
        """Take a folder away at once. `empty_trash` frees its space, in this host or the next."""
        try:
            path.rename(self._trash / os.urandom(8).hex())
        except FileNotFoundError:
            return
        self._trashed.set()

    async def empty_trash(self) -> None:
        """Runs for as long as the host does."""
        # A guest may have left folders with no permissions, or nested deeper than Python can follow.
        script = 'rm -rf -- "$@" 2>/dev/null || { chmod -R u+rwX -- "$@"; rm -rf -- "$@"; }'
        while True:
            self._trashed.clear()
            if names := os.listdir(self._trash):
                argv = ["nice", "sh", "-c", script, "sh", *names[:10_000]]
                await asyncio.to_thread(subprocess.run, argv, cwd=self._trash, stderr=subprocess.DEVNULL)
            await self._trashed.wait()
            await asyncio.sleep(0.2)

    def close(self) -> None:
        if self._namespace:
            os.close(self._namespace)
            self._namespace = None
