"""A sandbox's file tree: its image, its persistent folders and its temporary ones.

What a Computer has written is in `files`, in its folder. Its root is one overlay: `files` over the snapshot's, if there
is one, over the image. Where none can be mounted, `copies.py` stands in. The `host` image's /usr is bound over that.
"""

import os
import stat
from pathlib import Path
from typing import Any, NamedTuple

from hutch.backends import runtime
from hutch.backends.backend import Spec, StopAtFloor
from hutch.backends.container import copies, hardware
from hutch.backends.images import image_folder, trees
from hutch.backends.isolation import bubblewrap, host_image, stage
from hutch.backends.store import Store, sync_folder

_WHOLE = "whole"
"""In a Computer's folder: an empty file which says that `files` began as a copy of its snapshot."""
SCRATCH = "scratch"
"""In a Computer's folder: /tmp, and all else that lasts for one boot. The backend discards it."""
_BUILDING = "building"
"""In a Computer's folder: an empty file which says that it is to wake once, for one step of a build."""
_MOUNT_POINTS = ("proc", "sys", "dev", runtime.MOUNT[1:])
_FRESH = ("tmp", "run")
"""These are mounted over too, except in a build, whose image keeps what is put there."""
_ORIGINALS = "/dev/.image"
# Handing its downloads to a faked user would gain apt nothing.
_APT_SETTINGS = "/dev/.hutch-apt.conf"
_APT_AS_ROOT = 'APT::Sandbox::User "root";\n'


class Root(NamedTuple):
    arguments: stage.Tree
    env: dict[str, str]
    image_digest: str
    cwd: str | None = None
    fresh_folders: dict[str, str] | None = {}
    """Where the guest finds what the image has in /tmp and /run. None in a build."""

    @property
    def settings(self) -> dict[str, Any]:
        return {"env": self.env, "cwd": self.cwd, "freshFolders": self.fresh_folders}


def prepare(store: Store, spec: Spec, scratch_bytes: int, stop_at_floor: StopAtFloor) -> Root:
    """Make what is missing of the Computer's folders, and describe its tree to bubblewrap."""
    guest = store.runtime()
    for folder in (spec.folder.parent, spec.folder, scratch := spec.folder / SCRATCH):
        store.make_folder(folder)
    store.make_folder(scratch / "tmp", 0o1777)
    image, is_building = image_files(store, spec, stop_at_floor), is_for_building(spec.folder)
    fresh_folders, originals = _originals(store, image if spec.image and not is_building else [])
    fresh: stage.Tree = [
        "--bind", store.seen(scratch / "tmp"), "/tmp",
        shared_memory := stage.Tmpfs("/dev/shm", scratch_bytes),
        stage.Tmpfs("/run", scratch_bytes, 0o755),
        "--perms", "1777", "--dir", "/run/lock",
    ]  # fmt: skip
    fakes_apt = bool(spec.image) and not bubblewrap.has_real_users(store)
    arguments: stage.Tree = [
        *_layers(store, spec, image, stop_at_floor),
        *([] if spec.image else host_image.lent_mounts()),
        "--ro-bind", store.seen(guest), runtime.MOUNT,
        "--proc", "/proc",
        "--dev", "/dev",
        *hardware.mounts(store, spec.plan.limits, scratch),
        *(["--perms", "700", "--dir", _ORIGINALS, *originals] if originals else []),
        *(["--ro-bind", store.seen(_apt_settings(store)), _APT_SETTINGS] if fakes_apt else []),
        *([shared_memory] if is_building else fresh),
        "--remount-ro", "/dev",
    ]  # fmt: skip
    if not spec.image:
        return Root(arguments, host_image.WORKING_ENV, f"sha256:{guest.name}")
    described = image_folder.describe(spec.image)
    cwd, env = (
        described.working_dir,
        host_image.ENV | described.env | ({"APT_CONFIG": _APT_SETTINGS} if fakes_apt else {}),
    )
    if cwd and cwd.startswith(("/tmp/", "/run/")) and not is_building:
        arguments = [*arguments, "--dir", cwd]
    return Root(arguments, env, described.digest, cwd, None if is_building else fresh_folders)


def mark_for_building(store: Store, folder: Path) -> None:
    for path in (folder.parent, folder):
        store.make_folder(path)
    (folder / _BUILDING).touch()


def is_for_building(folder: Path) -> bool:
    return os.path.exists(f"{folder}/{_BUILDING}")


def _originals(store: Store, image: list[Path]) -> tuple[dict[str, str], stage.Tree]:
    """Mount what an image has in /tmp and /run, for the guest to copy. Nothing changes an image, so this is no race."""
    found = {name: layers for name in _FRESH if (layers := trees.within(image, name))}
    places = {f"/{name}": f"{_ORIGINALS}/{name}" for name in found}
    return places, [part for name, layers in found.items() for part in trees.mount(store, layers, places[f"/{name}"])]


def _shows_folder(layers: list[Path], name: str) -> bool:
    """Whether the highest of these layers that has the name has a folder there."""
    for layer in reversed(layers):
        try:
            return stat.S_ISDIR(os.lstat(f"{layer}/{name}").st_mode)
        except FileNotFoundError:
            continue
        except OSError:
            break
    return False


def image_files(store: Store, spec: Spec, stop_at_floor: StopAtFloor) -> list[Path]:
    """From the bottom up."""
    return trees.folders(store, spec.image, stop_at_floor) if spec.image else [host_image.ensure_root(store)]


def snapshot_beneath(spec: Spec) -> Path | None:
    """The snapshot that shows through `files`. The first release's copy of one has no `work`, and needs none."""
    is_whole = (spec.folder / "files").exists() and not (spec.folder / "work").exists()
    return None if is_whole or (spec.folder / _WHOLE).exists() or copies.find(spec.folder) else spec.snapshot


def _layers(store: Store, spec: Spec, image: list[Path], stop_at_floor: StopAtFloor) -> stage.Tree:
    files, work, is_building = spec.folder / "files", spec.folder / "work", is_for_building(spec.folder)
    if not (copy := copies.find(spec.folder)):
        if not (snapshot := snapshot_beneath(spec)) and spec.snapshot:
            (spec.folder / _WHOLE).touch()
            sync_folder(spec.folder)
        store.make_folder(work)
        store.make_folder(files)
        if (mode := files.stat().st_mode) & stat.S_IRWXU != stat.S_IRWXU:  # After `chmod 0 /` no guest could start.
            files.chmod(mode | stat.S_IRWXU)
        lowers = [*image, *([snapshot / "files"] if snapshot else [])]
        # A folder in the top layer hides whatever the layers below have in its place, such as a link that would
        # send a mount elsewhere. The guest cannot replace these, because it only ever sees them mounted over.
        for name in (
            *_MOUNT_POINTS,
            *(() if is_building else _FRESH),
            *([] if spec.image else host_image.lent_folders()),
        ):
            # A folder below will do. An image may have so many layers that making one is quicker than looking.
            if not (spec.image or os.path.lexists(f"{files}/{name}")) and _shows_folder(lowers, name):
                continue
            if not _shows_folder([files], name):  # The first release mounted nothing on /sys; a backup may be forged.
                (files / name).unlink(missing_ok=True)
            store.make_folder(files / name)
        if is_building and not any(os.path.lexists(layer / "tmp") for layer in image):
            store.make_folder(files / "tmp", 0o1777)
        if not copies.is_needed(store, spec):
            return [stage.Overlay("/", lowers, files, work, is_building)]
        copy = copies.make(store, spec.folder, snapshot, image, stop_at_floor)
    return ["--bind", store.seen(copy / "files"), "/"]


def _apt_settings(store: Store) -> Path:
    path = store.path / "apt.conf"
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "w") as file:  # Not emptied: a live guest may have it.
        file.write(_APT_AS_ROOT)
    return path


def copy_before_snapshot(store: Store, spec: Spec, stop_at_floor: StopAtFloor) -> None:
    """A Computer that has never started has no files of its own, and only a copy can be made of stand-ins."""
    if copies.has_stand_ins(spec.snapshot):
        for folder in (spec.folder.parent, spec.folder):
            store.make_folder(folder)
        _layers(store, spec, image_files(store, spec, stop_at_floor), stop_at_floor)


def make_durable(folder: Path) -> None:
    """A file that was synced is lost all the same if the folders above it were not."""
    for path in (copies.find(folder) or folder / "files", folder, folder.parent, folder.parent.parent):
        sync_folder(path)
