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
from hutch.backends.images import image_folder
from hutch.backends.isolation import bubblewrap, host_image, stage
from hutch.backends.store import Store, sync_folder

_WHOLE = "whole"
"""In a Computer's folder: an empty file which says that `files` began as a copy of its snapshot."""
SCRATCH = "scratch"
"""In a Computer's folder: /tmp, and all else that lasts for one boot. The backend discards it."""
_MOUNT_POINTS = ("proc", "sys", "dev", "tmp", "run", runtime.MOUNT[1:])
# Handing its downloads to a faked user would gain apt nothing.
_APT_AS_ROOT = 'APT::Sandbox::User "root";\n'


class Root(NamedTuple):
    arguments: stage.Tree
    env: dict[str, str]
    image_digest: str
    cwd: str | None = None
    fresh_folders: dict[str, str] = {}
    """Where the guest finds what the image has in /tmp and /run."""

    @property
    def settings(self) -> dict[str, Any]:
        return {"env": self.env, "cwd": self.cwd, "freshFolders": self.fresh_folders}


def prepare(store: Store, spec: Spec, scratch_bytes: int, stop_at_floor: StopAtFloor) -> Root:
    """Make what is missing of the Computer's folders, and describe its tree to bubblewrap."""
    guest = store.runtime()
    for folder in (spec.folder.parent, spec.folder, scratch := spec.folder / SCRATCH):
        store.make_folder(folder)
    store.make_folder(scratch / "tmp", 0o1777)
    fresh_folders, originals = _originals(store, spec.image)
    temporary: stage.Tree = [
        "--ro-bind", store.seen(guest), runtime.MOUNT,
        "--proc", "/proc",
        "--dev", "/dev",
        *hardware.mounts(store, spec.plan.limits, scratch),
        *originals,
        "--bind", store.seen(scratch / "tmp"), "/tmp",
        stage.Tmpfs("/dev/shm", scratch_bytes),
        stage.Tmpfs("/run", scratch_bytes, 0o755),
        "--perms", "1777", "--dir", "/run/lock",
        "--remount-ro", "/dev",
    ]  # fmt: skip
    layers = _layers(store, spec, stop_at_floor)
    if spec.image:
        return _on_image(store, spec.image, [*layers, *temporary])._replace(fresh_folders=fresh_folders)
    arguments = [*layers, *host_image.lent_mounts(), *temporary]
    return Root(arguments, host_image.WORKING_ENV, f"sha256:{guest.name}")


def _originals(store: Store, image: Path | None) -> tuple[dict[str, str], list[str]]:
    """Mount what an image has in /tmp and /run, for the guest to copy. Nothing changes an image, so this is no race."""
    places, arguments = {}, []
    for name in ("tmp", "run") if image else ():
        if _is_folder(folder := Path(f"{image}/rootfs/{name}")) and os.access(folder, os.R_OK) and os.listdir(folder):
            places[f"/{name}"] = f"/dev/.image/{name}"
            arguments += ["--ro-bind", store.seen(folder), places[f"/{name}"]]
    return places, arguments


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _on_image(store: Store, folder: Path, tree: stage.Tree) -> Root:
    image = image_folder.describe(folder)
    arguments = [*tree]
    if image.working_dir and image.working_dir.startswith(("/tmp/", "/run/")):
        arguments += ["--dir", image.working_dir]
    env = host_image.ENV | image.env
    if not bubblewrap.has_real_users(store):
        arguments += ["--ro-bind", store.seen(_apt_settings(store)), "/run/hutch-apt.conf"]
        env["APT_CONFIG"] = "/run/hutch-apt.conf"
    return Root(arguments, env, image.digest, cwd=image.working_dir)


def image_files(store: Store, spec: Spec) -> Path:
    return spec.image / "rootfs" if spec.image else host_image.ensure_root(store)


def snapshot_beneath(spec: Spec) -> Path | None:
    """The snapshot that shows through `files`. The first release's copy of one has no `work`, and needs none."""
    is_whole = (spec.folder / "files").exists() and not (spec.folder / "work").exists()
    return None if is_whole or (spec.folder / _WHOLE).exists() or copies.find(spec.folder) else spec.snapshot


def _layers(store: Store, spec: Spec, stop_at_floor: StopAtFloor) -> stage.Tree:
    files, work, image = spec.folder / "files", spec.folder / "work", image_files(store, spec)
    if not (copy := copies.find(spec.folder)):
        if not (snapshot := snapshot_beneath(spec)) and spec.snapshot:
            (spec.folder / _WHOLE).touch()
            sync_folder(spec.folder)
        store.make_folder(work)
        store.make_folder(files)
        if (mode := files.stat().st_mode) & stat.S_IRWXU != stat.S_IRWXU:  # After `chmod 0 /` no guest could start.
            files.chmod(mode | stat.S_IRWXU)
        # A folder in the top layer hides whatever the layers below have in its place, such as a link that would
        # send a mount elsewhere. The guest cannot replace these, because it only ever sees them mounted over.
        for name in (*_MOUNT_POINTS, *([] if spec.image else host_image.lent_folders())):
            if not _is_folder(files / name):  # The first release mounted nothing on /sys, and a backup may be forged.
                (files / name).unlink(missing_ok=True)
                store.make_folder(files / name)
        if not copies.is_needed(store, spec):
            return [stage.Overlay("/", [image, *([snapshot / "files"] if snapshot else [])], files, work)]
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
        _layers(store, spec, stop_at_floor)


def make_durable(folder: Path) -> None:
    """A file that was synced is lost all the same if the folders above it were not."""
    for path in (copies.find(folder) or folder / "files", folder, folder.parent, folder.parent.parent):
        sync_folder(path)
