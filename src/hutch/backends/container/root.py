"""A sandbox's file tree: its image, the folders that last, and those that do not."""

from pathlib import Path
from typing import NamedTuple

from hutch.backends import runtime
from hutch.backends.backend import Spec
from hutch.backends.container import host_image
from hutch.backends.store import Store, sync_folder

_LASTING = ("workspace", "root")


class Root(NamedTuple):
    arguments: list[str]
    env: dict[str, str]
    image_digest: str


def prepare(store: Store, spec: Spec, scratch_bytes: int) -> Root:
    """Make what is missing of the Computer's folders, and describe its tree to bubblewrap."""
    guest = store.runtime()
    arguments = host_image.mounts(store.seen(host_image.ensure_etc(store)))
    for folder in (spec.folder.parent, spec.folder, *(spec.folder / name for name in _LASTING)):
        store.make_folder(folder)
    for name in _LASTING:
        arguments += ["--bind", store.seen(spec.folder / name), f"/{name}"]
    arguments += [
        "--ro-bind", store.seen(guest), runtime.MOUNT,
        "--proc", "/proc",
        "--dev", "/dev",
        "--perms", "1777", "--size", str(scratch_bytes), "--tmpfs", "/tmp",
        "--perms", "1777", "--size", str(scratch_bytes), "--tmpfs", "/dev/shm",
        "--size", str(scratch_bytes), "--tmpfs", "/run",
        "--symlink", "/tmp", "/var/tmp",
        "--symlink", "/run", "/var/run",
        # Anywhere else, a write would seem to work and then be lost at the next sleep.
        "--remount-ro", "/dev",
        "--remount-ro", "/",
    ]  # fmt: skip
    return Root(arguments, host_image.ENV, f"sha256:{guest.name}")


def make_durable(folder: Path) -> None:
    """A file that was synced is lost all the same if the folders above it were not."""
    for path in (folder, folder.parent, folder.parent.parent):
        sync_folder(path)
