"""The part of a home that guests' files live in, and the user that owns them.

A sandbox's root is an ordinary user outside it. For an unprivileged host that is the host's own user. A host that runs
as root must not lend its uid: even with no capability, the owner of /dev/null and /proc can change their modes for the
whole machine. It starts sandboxes as SANDBOX_ID instead. That user cannot pass through the home, which is private, so
it enters by a mount namespace in which the store is also at a path that it can reach.
"""

import asyncio
import errno
import os
import stat
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from hutch.backends import ids, inodes, runtime
from hutch.backends.backend import Identity
from hutch.backends.ids import SANDBOX_ID as SANDBOX_ID
from hutch.backends.ids import is_root as is_root
from hutch.contract.errors import BackendUnavailableError

T = TypeVar("T")

_STORE_MOUNT = Path("/mnt")
_REMOVED_AT_ONCE = 10_000
_LONGEST_PAUSE_SECONDS = 300
# A guest may have left folders with no permissions, or nested deeper than Python can follow.
_REMOVE = 'rm -rf -- "$@" 2>/dev/null || { chmod -R u+rwX -- "$@"; rm -rf -- "$@"; }'


def sync_folder(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _remove(folder: Path, names: list[str]) -> bool:
    """Whether they have all gone."""
    subprocess.run(["nice", "sh", "-c", _REMOVE, "sh", *names], cwd=folder, stderr=subprocess.DEVNULL)
    if left := [path for name in names if os.path.lexists(path := f"{folder}/{name}")]:
        ids.remove_subordinates_files(left)
    return not any(map(os.path.lexists, left))


class Store:
    def __init__(self, home: Path) -> None:
        self.path = home / "store"
        self.disks = self.path / "disks"
        self.run = self.path / "run"
        """Live guests' sockets, and the files that take what they print."""
        self.images = self.path / "images"
        self.snapshots = self.path / "snapshots"
        self.volumes = self.path / "volumes"
        self.steps = self.path / "steps"
        self.scratch = self.path / "scratch"
        """Work in progress, which the next host throws away."""
        self._trash = self.path / "trash"
        self._lock = threading.Lock()
        self._namespace: int | None = None
        self._runtime: Path | None = None
        self._trashed = asyncio.Event()
        self._results: dict[object, Any] = {}
        self._result_locks: dict[object, threading.Lock] = {}
        self.leftovers: set[Path] = set()
        """What could not be removed at the time. Add only a path that will never be used again."""
        self.closing = ExitStack()
        """What is to end with the store."""
        for folder in (self.path, self.disks, self.run, self.images, self.snapshots, self.scratch, self._trash):
            self.make_folder(folder)
        self.make_folder(self.volumes)
        self.make_folder(self.steps)
        self.inodes = inodes.Reserve(self.path / "inodes")
        self.inodes.draw()  # For the ledger's log and the host's socket.
        self._inherited = {name: list(self.path.glob(f"{name}/*")) for name in ("run", "scratch", "runtimes", "etc")}

    def image_folder(self, digest: str) -> Path:
        return self.images / digest.removeprefix("sha256:")

    def snapshot_disk(self, snapshot_id: str) -> Path:
        """The part of a snapshot's folder that its backend fills and reads."""
        return self.snapshots / snapshot_id / "disk"

    def volume_files(self, name: str) -> Path:
        """Computers may change its owner and mode, so it is inside a folder that the host can always move."""
        return self.volumes / name / "files"

    def make_folder(self, path: Path, mode: int = 0o755) -> None:
        """Make a folder, if it is missing, that belongs to sandboxes' user."""
        try:
            path.mkdir()
        except FileExistsError:
            found = path.lstat()
            if not (is_root() and found.st_uid == 0 and stat.S_ISDIR(found.st_mode)):
                return  # Otherwise an error or a crash came between the steps, and sandboxes could never write to it.
        path.chmod(mode)
        if is_root():
            os.chown(path, SANDBOX_ID, SANDBOX_ID)

    @contextmanager
    def scratch_folder(self) -> Iterator[Path]:
        """An empty folder in `scratch`, for the length of the block."""
        folder = self.scratch / os.urandom(12).hex()
        try:
            self.make_folder(folder)
            yield folder
        finally:
            self.discard_or_leave(folder)

    def sweep(self, identities: list[Identity]) -> None:
        """Discard what earlier hosts left and nothing uses. `identities` has those of all guests that may be alive."""
        stale = self._inherited["scratch"]
        boots = {identity["boot"] for identity in identities}
        stale += [path for path in self._inherited["run"] if path.name.partition(".")[0] not in boots]
        if not identities:  # Otherwise a guest may have an older one mounted. The newest is likely to be wanted again.
            for name in ("runtimes", "etc"):
                stale += sorted(filter(Path.exists, self._inherited[name]), key=os.path.getmtime)[:-1]
        with self._lock:
            for path in stale:
                if path != self._runtime:
                    self.discard(path)

    def runtime(self) -> Path:
        """The guest's runtime. The first call in a home builds it, so make that from a thread."""
        with self._lock:
            self._runtime = self._runtime or runtime.ensure(self.path / "runtimes")
            return self._runtime

    def once(self, make: Callable[["Store"], T]) -> T:
        """What `make` gave for this store, the first time that it did not raise."""
        with self._result_locks.setdefault(make, threading.Lock()):
            if make not in self._results:
                self._results[make] = make(self)
            result: T = self._results[make]
            return result

    def launcher(self) -> list[str]:
        """Arguments to put before a command so that it runs as sandboxes' user. It finds the store by `seen`."""
        if not is_root():
            return []
        with self._lock:
            self._namespace = self._namespace or self._make_namespace()
        return ["nsenter", f"--mount=/proc/{os.getpid()}/fd/{self._namespace}", f"-S{SANDBOX_ID}", f"-G{SANDBOX_ID}"]

    def seen(self, path: Path) -> str:
        """A path in the store, as a command that `launcher` started finds it."""
        return str(_STORE_MOUNT / path.relative_to(self.path) if is_root() else path)

    def _make_namespace(self) -> int:
        script = f'mount --bind "$0" {_STORE_MOUNT} && echo && read _'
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
        except OSError as error:
            # A folder in an overlay's lower layer cannot be renamed, as in a home that came with a Docker image.
            if error.errno != errno.EXDEV or not _remove(path.parent, [path.name]):
                raise
        self._trashed.set()

    def discard_or_leave(self, path: Path) -> None:
        """For clearing up, whose failure must not replace the outcome of the work. The path becomes a leftover."""
        try:
            self.discard(path)
        except OSError:
            self.leftovers.add(path)

    async def discard_leftovers(self) -> None:
        for path in list(self.leftovers):
            self.leftovers.remove(path)
            self.discard_or_leave(path)

    async def empty_trash(self) -> None:
        """Runs for as long as the host does. What cannot be removed now is tried again, less and less often."""
        pause = 0.5
        while True:
            self._trashed.clear()
            emptied = await self._remove_trash()
            with suppress(TimeoutError):
                async with asyncio.timeout(None if emptied else pause):
                    await self._trashed.wait()
            pause = 0.5 if emptied else min(pause * 1.5, _LONGEST_PAUSE_SECONDS)
            await asyncio.sleep(0.2)

    async def _remove_trash(self) -> bool:
        """Whether all that was there has gone."""
        if not (names := os.listdir(self._trash)):
            return True
        batch = names[:_REMOVED_AT_ONCE]
        return await asyncio.to_thread(_remove, self._trash, batch) and batch == names

    def close(self) -> None:
        self.closing.close()
        if self._namespace:
            os.close(self._namespace)
            self._namespace = None
