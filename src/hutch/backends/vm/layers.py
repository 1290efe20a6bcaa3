"""A VM's disk: the files `0.qcow2`, `1.qcow2` and so on in one folder, each over the one before it.

Only a Computer's last layer is ever written. The others are shared by hard links with its image, snapshots and forks,
so every folder is whole by itself. The order comes from the names alone, and QEMU is told each layer's format and what
lies beneath it: no path or format is ever taken from a file's content.
"""

import os
import re
import stat
import struct
from pathlib import Path
from typing import Any

from hutch.backends.store import sync_folder
from hutch.contract.errors import BackendUnavailableError

MAX_DEPTH = 12
"""A snapshot of a deeper disk first merges all layers but the image's."""

_HEADER = struct.Struct(">4sIQIIQIIQQIIQQQQII")
_CLUSTER = 65_536
_HARMLESS_FEATURES = 0b1  # Dirty. Among the others is an external data file, which the header names by its path.


def path_of(folder: Path, number: int) -> Path:
    return folder / f"{number}.qcow2"


def numbers(folder: Path) -> list[int]:
    return sorted(int(name[:-6]) for name in os.listdir(folder) if re.fullmatch(r"(0|[1-9][0-9]{0,8})\.qcow2", name))


def check(folder: Path, size: int) -> None:
    """Refuse a disk that Hutch would not have made. A snapshot may have been imported from anywhere."""
    found = numbers(folder)
    if not found or found[0] != 0 or len(found) > 4 * MAX_DEPTH or found[-1] >= 10**8:
        raise BackendUnavailableError("This VM disk lacks its first layer, or has too many. Use another snapshot.")
    for path in (path_of(folder, number) for number in found):
        header = b""
        if stat.S_ISREG(path.lstat().st_mode):
            with path.open("rb") as file:
                header = file.read(_HEADER.size)
        fields = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
        magic, version, its_size, encryption, features = (fields[index] for index in (0, 1, 5, 6, 13))
        if (magic, version, its_size, encryption) != (b"QFI\xfb", 3, size, 0) or features & ~_HARMLESS_FEATURES:
            raise BackendUnavailableError(
                f"Layer {path.name} of this VM disk is not a plain qcow2 file of the image's size, so it was not "
                "opened. Use another snapshot."
            )


def add(folder: Path, size: int) -> int:
    """Put an empty layer on top, durably. It changes nothing that is read, even if the one below is still written."""
    number = max(numbers(folder), default=-1) + 1
    l1_entries = -(-size // (_CLUSTER * _CLUSTER // 8))
    l1_clusters = -(-l1_entries * 8 // _CLUSTER)
    # The clusters are: the header, the table of reference counts, its one block, and the table of the data's tables.
    header = _HEADER.pack(
        b"QFI\xfb", 3, 0, 0, 16, size, 0, l1_entries, 3 * _CLUSTER, _CLUSTER, 1, 0, 0, 0, 0, 0, 4, 104
    )
    with open(folder / "blank", "wb", buffering=0) as file:
        for cluster, data in enumerate((header, (2 * _CLUSTER).to_bytes(8), b"\0\1" * (3 + l1_clusters))):
            os.pwrite(file.fileno(), data, cluster * _CLUSTER)
        file.truncate((3 + l1_clusters) * _CLUSTER)
        os.fchmod(file.fileno(), 0o644)
        os.fsync(file.fileno())
    os.rename(folder / "blank", path_of(folder, number))
    sync_folder(folder)
    return number


def node(number: int, below: int | None, writable: bool) -> dict[str, Any]:
    """A layer as QEMU's `blockdev` takes it. Its file is the set of descriptors that has its number."""
    # A lock on a layer outlasts its freezing, and would keep forks from reading it.
    file = {"driver": "file", "filename": f"/dev/fdset/{number}", "locking": "on" if writable else "off"}
    return {
        "driver": "qcow2",
        "node-name": f"layer{number}",
        "backing": None if below is None else f"layer{below}",
        "read-only": not writable,
        "discard": "unmap",
        "file": file,
    }


def modes(writable: bool) -> tuple[str, ...]:
    """How a layer is opened for QEMU, which takes the second way when it freezes the layer."""
    return ("r+b", "rb") if writable else ("rb",)


def sync(folder: Path, number: int) -> None:
    with path_of(folder, number).open("rb") as file:
        os.fsync(file.fileno())
