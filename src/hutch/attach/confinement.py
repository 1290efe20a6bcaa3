"""What a confined guest sees of the machine. Its namespaces and system calls are those of the container's boundary.

It may change the attached folder, a HOME of its own and scratch space. It may read the machine's tools and what the
user has lent. It may open GPUs. It has no network of its own: the machine's loopback and its abstract sockets would be
ways out.
"""

import glob
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from hutch.backends import runtime
from hutch.backends.isolation import host_image, stage
from hutch.backends.store import SANDBOX_ID, Store, is_root
from hutch.contract.errors import InvalidRequestError

_TOOLS = ("/opt", "/nix/store", "/gnu/store")
_GPUS = ("/dev/nvidia*", "/dev/dri/renderD*", "/dev/kfd", "/dev/accel", "/dev/dxg")
_GPU_SYSFS = ("/sys/bus", "/sys/class", "/sys/dev", "/sys/devices", "/sys/module")
"""Where drivers' libraries look their devices up."""
_SCRATCH = (("/tmp", 8), ("/dev/shm", 8), ("/run", 1))
"""With sizes in GiB. Training jobs pass their batches through /dev/shm."""
_MOUNT_EACH = 'while [ "$1" != -- ]; do mount --rbind "$1" "$2" || exit; shift 2; done; shift; exec "$@"'


class StoreWithMounts(Store):
    """A store that also lets sandboxes' user reach folders outside it. Only root needs that: see `Store`."""

    def __init__(self, home: Path) -> None:
        super().__init__(home)
        self._mount_points: dict[Path, Path] = {}

    def expose(self, folder: Path) -> str:
        """The path at which a command that `launcher` started finds `folder`."""
        if not is_root():
            return str(folder)
        point = self._mount_points.setdefault(folder, self.path / f"door-{len(self._mount_points)}")
        self.make_folder(point)
        return self.seen(point)

    def launcher(self) -> list[str]:
        if not is_root():
            return []
        mounts = [
            *(str(path) for pair in self._mount_points.items() for path in pair),
            str(self.path),
            self.seen(self.path),
        ]
        return [
            "unshare", "--mount", "--propagation", "slave", "sh", "-c", _MOUNT_EACH, "sh", *mounts, "--",
            "setpriv", f"--reuid={SANDBOX_ID}", f"--regid={SANDBOX_ID}", "--clear-groups",
        ]  # fmt: skip


def check_lent(lent: Sequence[Path], folder: Path) -> None:
    """What commands can change must hold neither a lent folder nor its place: they could put a symlink there."""
    for path in lent:
        covers = any(Path(needed).is_relative_to(path) for needed in ("/tmp", "/var/tmp", "/run", "/etc"))
        if covers or any(path.is_relative_to(own) for own in (str(folder), "/workspace", "/proc", "/dev")):
            raise InvalidRequestError(f"{path} cannot be lent: it overlaps a folder of the guest's own. Lend another.")


def devices(patterns: Sequence[str] = _GPUS) -> list[str]:
    """bubblewrap's arguments for the machine's GPUs."""
    found = sorted(path for pattern in patterns for path in glob.glob(pattern))
    opened = [word for path in found for word in ("--dev-bind", path, path)]
    return opened + [word for path in _GPU_SYSFS if found for word in ("--ro-bind-try", path, path)]


def tree(store: StoreWithMounts, backend_id: str, folder: Path, lent: Sequence[Path]) -> stage.Tree:
    """Make what is missing, and describe the guest's tree to bubblewrap."""
    store.make_folder(home := store.disks / backend_id)
    if is_root():  # A guest never runs as the real root, so sandboxes' user must own the folder.
        subprocess.run(["chown", "-hR", f"{SANDBOX_ID}:{SANDBOX_ID}", folder], check=True)
    arguments: list[str | stage.Tmpfs] = [
        *host_image.mounts(store.seen(host_image.ensure_etc(store))),
        "--ro-bind", store.seen(store.runtime()), runtime.MOUNT,
        "--proc", "/proc",
        "--dev", "/dev", *devices(),
        *(stage.Tmpfs(path, size << 30) for path, size in _SCRATCH),
        "--symlink", "/tmp", "/var/tmp",
        "--symlink", "/run", "/var/run",
    ]  # fmt: skip
    # A mount point must not lie in a folder that commands can change, so HOME gives way to what is lent beneath it.
    arguments += ["--bind", store.seen(home), home_path(lent), "--bind", store.expose(folder), "/workspace"]
    hutch_home = store.path.parent.parent
    for path in _readable(lent):
        arguments += ["--ro-bind", store.expose(path), _place(path)]
    if any(hutch_home.is_relative_to(path) for path in (Path("/usr"), *_readable(lent))):  # It holds keys and tokens.
        arguments += ["--tmpfs", _place(hutch_home), "--remount-ro", _place(hutch_home)]
    return [*arguments, "--remount-ro", "/dev", "--remount-ro", "/"]


def _place(path: Path) -> str:
    """bubblewrap does not make a mount point through a symlink."""
    return str(Path("/tmp", path.relative_to("/var/tmp")) if path.is_relative_to("/var/tmp") else path)


def _readable(lent: Sequence[Path]) -> list[Path]:
    return sorted({*(Path(path) for path in _TOOLS if os.path.isdir(path)), *lent})


def home_path(lent: Sequence[Path]) -> str:
    return "/.home" if any(path.is_relative_to("/root") for path in lent) else "/root"


def environment(lent: Sequence[Path]) -> dict[str, str]:
    """The image's, with those parts of the user's search paths that can be seen from inside."""
    seen = [Path("/usr"), *_readable(lent)]

    def visible(name: str) -> list[str]:
        return [entry for entry in os.environ.get(name, "").split(":") if any(map(Path(entry).is_relative_to, seen))]

    home = home_path(lent)
    path = dict.fromkeys([f"{home}/.local/bin", *visible("PATH"), *host_image.ENV["PATH"].split(":")[1:]])
    libraries = {"LD_LIBRARY_PATH": ":".join(visible("LD_LIBRARY_PATH"))} if visible("LD_LIBRARY_PATH") else {}
    return host_image.ENV | {"HOME": home, "PATH": ":".join(path)} | libraries
