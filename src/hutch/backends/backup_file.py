"""A home as one file: a gzipped POSIX tar archive. gzip's checksum tells a file that is damaged.

| member                   | what it is                                                                        |
|--------------------------|-----------------------------------------------------------------------------------|
| `backup.json`            | the `Label`, whose `version` is that of the whole file                            |
| `ledger.db`              | as in a home, and so are those of `PRIVATE_FILES` that it has                     |
| `snapshots/`, `images/`  | as in a store. Each Computer's files are a snapshot, on which it starts           |
| `disks/`                 | a Computer's files on its other backends                                          |
| `steps/`                 | as in a store                                                                     |
| `vm-images/`, `volumes/` | as in a store                                                                     |
"""

import stat
from collections.abc import AsyncGenerator, Callable, Sequence
from pathlib import Path

import msgspec

from hutch.backends import ids, snapshot_file, threads
from hutch.backends.container import copies
from hutch.backends.isolation import probes, tool_sandbox
from hutch.backends.snapshot_file import require
from hutch.backends.store import Store
from hutch.backends.vm import images, layers
from hutch.contract.errors import BackendUnavailableError, InvalidRequestError

FOLDERS = ("disks", "images", "snapshots", "steps", "vm-images", "volumes")
PRIVATE_FILES = ("token", "host-ca.key", "proxy-ca.key")
_VERSION = 1
_LABEL = "backup.json"


class Label(msgspec.Struct, rename="camel", frozen=True):
    version: int
    has_users: bool = False
    """Its files may have other owners than a sandbox's root."""
    has_stand_ins: bool = False
    """Some of its disks are marked as having stand-ins for an overlay's marks."""


def pack(store: Store, staged: Path, stored: Sequence[Path]) -> AsyncGenerator[bytes, None]:
    """All that is in `staged`, and these folders of the store."""
    disks = [*staged.glob("disks/*/*"), *(folder / "disk" for folder in stored)]
    label = Label(_VERSION, ids.has_subordinates(), any(map(copies.has_stand_ins, disks)))
    (staged / _LABEL).write_bytes(msgspec.json.encode(label))
    names = sorted(path.name for path in staged.iterdir())
    (staged / "stored").write_text("".join(f"{path.relative_to(store.path)}\n" for path in stored))
    for path in filter(Path.is_file, staged.iterdir()):
        path.chmod(0o644)  # For sandboxes' user. The home keeps everyone else out.
    members = "-C", "/staged", *names, "-C", "/store", "-T", "/staged/stored"
    command = [*tool_sandbox.TAR, *snapshot_file.KEPT, *snapshot_file.CREATE, f"-I{snapshot_file.GZIP}", *members]
    return tool_sandbox.stream(store, command, reads={"/staged": staged, "/store": store.path})


async def unpack(store: Store, source: Path, into: Path, disk_format: Callable[[str], str | None]) -> Label:
    """Unpack `source`/upload. Every path that a host or bubblewrap will later follow is checked to be no link.

    Raises ValueError, OSError or `tool_sandbox.Failed` for a file that is no whole backup.
    """
    label = await _read_label(store, source)
    gets_stand_ins = not label.has_stand_ins and await threads.run(probes.overlay_fault, store) is not None
    await snapshot_file.extract(store, source, into, gets_stand_ins)
    if strange := {path.name for path in into.iterdir()} - {_LABEL, "ledger.db", *PRIVATE_FILES, *FOLDERS}:
        raise ValueError(f"it holds {min(strange)!r}")
    require(stat.S_ISREG, into / "ledger.db", *(path for path in into.iterdir() if path.name in PRIVATE_FILES))
    require(stat.S_ISDIR, *(into / name for name in FOLDERS))
    require(stat.S_ISDIR, *(path for name in FOLDERS for path in (into / name).iterdir()))
    formats = {}
    for folder in (into / "snapshots").iterdir():
        formats[folder / "disk"] = disk_format(snapshot_file.inspect(folder, disk_format).backend)
    for folder in (into / "images").iterdir():
        _inspect_image(folder)
        if gets_stand_ins:  # Its layer could never be mounted again. `trees.py` unpacks the image in its place.
            store.discard(folder / "layer")
    for folder in (into / "vm-images").iterdir():
        require(stat.S_ISREG, *folder.iterdir())
    require(stat.S_ISREG, *into.glob("steps/*/*"))
    require(stat.S_ISDIR, *into.glob("volumes/*/*"))
    for folder in into.glob("disks/*/*"):
        formats[folder] = disk_format(folder.name)
        _inspect_disk(folder, formats[folder])
    for disk, its_format in formats.items():
        if gets_stand_ins and its_format == "folders":
            (disk / copies.STAND_INS).touch(0o644, exist_ok=False)
    return label


async def _read_label(store: Store, source: Path) -> Label:
    """It is the first member, so this is quick."""
    command = [*tool_sandbox.BOUNDED, "tar", "--occurrence", "-xzOf", "/source/upload", _LABEL]
    label = msgspec.json.decode(await tool_sandbox.run(store, command, reads={"/source": source}), type=Label)
    if label.version > _VERSION:
        raise InvalidRequestError(
            f"The backup has format {label.version}, and this Hutch knows up to {_VERSION}. Upgrade Hutch."
        )
    return label


def _inspect_image(folder: Path) -> None:
    layout = folder / "oci"
    trees = [path for path in folder.iterdir() if path.name in ("rootfs", "layer")]
    require(stat.S_ISDIR, *trees, layout, layout / "blobs", layout / "blobs/sha256")
    require(stat.S_ISREG, folder / "image.json", layout / "index.json", *folder.glob("vm-*"))
    require(stat.S_ISREG, *(layout / "blobs/sha256").iterdir())
    for converted in folder.glob("vm-*"):  # QEMU would be given it unchecked. It is made again when it is needed.
        converted.unlink()


def _inspect_disk(folder: Path, disk_format: str | None) -> None:
    require(stat.S_ISDIR, folder)
    names = {path.name for path in folder.iterdir()}
    if disk_format == "folders" and names - {copies.STAND_INS} == {"files"}:
        require(stat.S_ISDIR, folder / "files")
    elif disk_format == "qcow2" and "qemu" not in names:  # That file names a process to end.
        require(stat.S_ISREG, *folder.iterdir())
        try:
            layers.check(folder, images.read(folder).manifest.disk_bytes)
        except BackendUnavailableError as error:
            raise ValueError(error.message) from None
    else:
        raise ValueError(f"its disk {folder.name!r} is not as Hutch writes one")
