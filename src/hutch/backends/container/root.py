"""A sandbox's file tree: its image, its persistent folders and its temporary ones.

What a Computer has written is in `files`, in its folder. An imported image is one overlay: `files` over the snapshot's,
if there is one, over the image. The `host` image has only /workspace and /root there. Those are bound, or in a fork
laid over the snapshot's. A folder has `work` if, and only if, its `files` are the top of an overlay. Where
none can be mounted, `copies.py` stands in.
"""

import os
import stat
from pathlib import Path
from typing import Any, NamedTuple

from hutch.backends import runtime
from hutch.backends.backend import Spec
from hutch.backends.container import copies
from hutch.backends.images import image_folder
from hutch.backends.isolation import bubblewrap, host_image, stage
from hutch.backends.store import Store, sync_folder

LASTING = ("workspace", "root")
_MOUNT_POINTS = ("proc", "dev", "tmp", "run", runtime.MOUNT[1:])
# Handing its downloads to a faked user would gain apt nothing.
_APT_AS_ROOT = 'APT::Sandbox::User "root";\n'


class Root(NamedTuple):
    arguments: stage.Tree
    env: dict[str, str]
    image_digest: str
    cwd: str | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return {"env": self.env, "cwd": self.cwd}


def prepare(store: Store, spec: Spec, scratch_bytes: int) -> Root:
    """Make what is missing of the Computer's folders, and describe its tree to bubblewrap."""
    guest = store.runtime()
    for folder in (spec.folder.parent, spec.folder):
        store.make_folder(folder)
    temporary: stage.Tree = [
        "--ro-bind", store.seen(guest), runtime.MOUNT,
        "--proc", "/proc",
        "--dev", "/dev",
        stage.Tmpfs("/tmp", scratch_bytes),
        stage.Tmpfs("/dev/shm", scratch_bytes),
        stage.Tmpfs("/run", scratch_bytes, 0o755),
        "--remount-ro", "/dev",
    ]  # fmt: skip
    if spec.image:
        return _on_image(store, spec, spec.image, temporary)
    arguments = [
        *host_image.mounts(store.seen(host_image.ensure_etc(store))), *_persistent_folders(store, spec), *temporary,
        "--symlink", "/tmp", "/var/tmp",
        "--symlink", "/run", "/var/run",
        "--remount-ro", "/",  # Anywhere else, a write would seem to work and then be lost at the next sleep.
    ]  # fmt: skip
    return Root(arguments, host_image.ENV, f"sha256:{guest.name}")


def _on_image(store: Store, spec: Spec, folder: Path, temporary: stage.Tree) -> Root:
    image = image_folder.describe(folder)
    arguments = [*_image_root(store, spec, folder), *temporary, "--perms", "1777", "--dir", "/run/lock"]
    if image.working_dir and image.working_dir.startswith(("/tmp/", "/run/")):
        arguments += ["--dir", image.working_dir]
    env = host_image.ENV | image.env
    if not bubblewrap.has_real_users(store):
        arguments += ["--ro-bind", store.seen(_apt_settings(store)), "/run/hutch-apt.conf"]
        env["APT_CONFIG"] = "/run/hutch-apt.conf"
    return Root(arguments, env, image.digest, cwd=image.working_dir)


def _image_root(store: Store, spec: Spec, image: Path) -> stage.Tree:
    files, work = spec.folder / "files", spec.folder / "work"
    if not (copy := copies.find(spec.folder)):
        store.make_folder(work)
        if not files.exists():
            # A folder in the top layer hides whatever the layers below have in its place, such as a link that would
            # send a mount elsewhere. The guest cannot replace these, because it only ever sees them mounted over.
            for name in (".", *_MOUNT_POINTS):
                store.make_folder(spec.folder / "new" / name)
            (spec.folder / "new").rename(files)
        if not copies.is_needed(store, spec):
            lowers = [image / "rootfs", *([spec.snapshot / "files"] if spec.snapshot else [])]
            return [stage.Overlay("/", lowers, files, work)]
        copy = copies.make(store, spec)
    return ["--bind", store.seen(copy / "files"), "/"]


def _apt_settings(store: Store) -> Path:
    path = store.path / "apt.conf"
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "w") as file:  # Not emptied: a live guest may have it.
        file.write(_APT_AS_ROOT)
    return path


def _persistent_folders(store: Store, spec: Spec) -> stage.Tree:
    files, work = spec.folder / "files", spec.folder / "work"
    copy = copies.find(spec.folder)
    if spec.snapshot and not copy and (work.exists() or not files.exists()):
        if copies.is_needed(store, spec):
            copy = copies.make(store, spec)
        else:
            store.make_folder(work)
    files = copy / "files" if copy else files
    store.make_folder(files)
    arguments: list[str | stage.Tmpfs | stage.Overlay] = []
    for name in LASTING:
        if spec.snapshot and not copy and work.exists():
            lower = spec.snapshot / "files" / name
            store.make_folder(files / name, stat.S_IMODE(lower.lstat().st_mode))  # An overlay shows its top's mode.
            store.make_folder(work / name)
            arguments.append(stage.Overlay(f"/{name}", [lower], files / name, work / name))
        else:
            store.make_folder(files / name)
            arguments += ["--bind", store.seen(files / name), f"/{name}"]
    return arguments


def copy_before_snapshot(store: Store, spec: Spec) -> None:
    """A Computer that has never started has no files of its own, and only a copy can be made of stand-ins."""
    if spec.image and copies.has_stand_ins(spec.snapshot):
        for folder in (spec.folder.parent, spec.folder):
            store.make_folder(folder)
        _image_root(store, spec, spec.image)


def make_durable(folder: Path) -> None:
    """A file that was synced is lost all the same if the folders above it were not."""
    for path in (copies.find(folder) or folder / "files", folder, folder.parent, folder.parent.parent):
        sync_folder(path)
