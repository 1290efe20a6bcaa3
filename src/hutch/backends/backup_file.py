"""A home as one file: a gzipped POSIX tar archive. gzip's checksum tells a file that is damaged.

| member                   | what it is                                                                        |
|--------------------------|-----------------------------------------------------------------------------------|
| `backup.json`            | the `Label`, whose `version` is that of the whole file                            |
| `ledger.db`, `token`     | as in a home                                                                      |
| `snapshots/`, `images/`  | as in a store. Each Computer's files are a snapshot, on which it starts           |
| `disks/`                 | a Computer's files on its other backends                                          |
| `vm-images/`, `volumes/` | as in a store                                                                     |
"""

import stat
from collections.abc import AsyncGenerator, Callable, Iterable
from pathlib import Path

import msgspec

from hutch.backends import ids, snapshot_file
from hutch.backends.isolation import tool_sandbox
from hutch.backends.snapshot_file import require
from hutch.backends.store import Store
from hutch.contract.errors import InvalidRequestError

FOLDERS = ("disks", "images", "snapshots", "vm-images", "volumes")
_VERSION = 1
_LABEL = "backup.json"


class Label(msgspec.Struct, rename="camel", frozen=True):
    version: int
    has_users: bool = False
    """Its files may have other owners than a sandbox's root."""


def pack(store: Store, staged: Path, stored: Iterable[Path]) -> AsyncGenerator[bytes, None]:
    """All that is in `staged`, and these folders of the store."""
    (staged / _LABEL).write_bytes(msgspec.json.encode(Label(_VERSION, ids.has_subordinates())))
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
    await snapshot_file.extract(store, source, into)
    require(stat.S_ISREG, into / _LABEL)
    with open(into / _LABEL, "rb") as file:
        label = msgspec.json.decode(file.read(65_536), type=Label)
    if label.version > _VERSION:
        raise InvalidRequestError(
            f"The backup has format {label.version}, and this Hutch knows up to {_VERSION}. Upgrade Hutch."
        )
    if strange := {path.name for path in into.iterdir()} - {_LABEL, "ledger.db", "token", *FOLDERS}:
        raise ValueError(f"it holds {min(strange)!r}")
    require(stat.S_ISREG, into / "ledger.db", *(path for path in into.iterdir() if path.name == "token"))
    require(stat.S_ISDIR, *(into / name for name in FOLDERS))
    require(stat.S_ISDIR, *(path for name in FOLDERS for path in (into / name).iterdir()))
    for folder in (into / "snapshots").iterdir():
        snapshot_file.inspect(folder, disk_format)
    for folder in (into / "images").iterdir():
        require(stat.S_ISDIR, folder / "rootfs", folder / "oci")
        require(stat.S_ISREG, folder / "image.json", *folder.glob("vm-*"))
    for folder in (into / "vm-images").iterdir():
        require(stat.S_ISREG, *folder.iterdir())
    require(stat.S_ISDIR, *into.glob("volumes/*/*"))
    for folder in into.glob("disks/*/*"):
        _inspect_disk(folder, disk_format(folder.name))
    return label


def _inspect_disk(folder: Path, disk_format: str | None) -> None:
    require(stat.S_ISDIR, folder)
    names = {path.name for path in folder.iterdir()}
    if disk_format == "folders" and names == {"files"}:
        require(stat.S_ISDIR, folder / "files")
    elif disk_format == "qcow2" and "qemu" not in names:  # That file names a process to end.
        require(stat.S_ISREG, *folder.iterdir())
    else:
        raise ValueError(f"its disk {folder.name!r} is not as Hutch writes one")
