"""Mounts: folders of the host's machine, and volumes, that a Computer has beside its own files."""

import posixpath
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from hutch.contract.operation import Operation
from hutch.contract.shape import Empty, Input, Name, Path, Reply

MAX_MOUNTS = 32
RESERVED_TARGETS = ("/.hutch", "/dev", "/proc", "/sys")
"""Nothing is mounted on or under these, nor on `/`."""
SHARED_MEMORY = "/dev/shm"


class Mount(Input, frozen=True):
    """It has either a `source` or a `volume`."""

    target: Annotated[Path, Meta(description="Where the Computer finds it.")]
    source: Annotated[Path, Meta(description="A folder or a file of the host's machine.")] | None = None
    volume: Name | None = None
    read_only: bool = False

    def __post_init__(self) -> None:
        if (self.source is None) == (self.volume is None):
            raise ValueError("A mount needs either `source` or `volume`")


def plain_path(path: str) -> str:
    """With no `.`, `..`, or slash too many."""
    return posixpath.normpath("/" + path.lstrip("/"))


def plain_target(mount: Mount) -> str:
    return plain_path(mount.target)


def check_targets(mounts: Sequence[Mount], in_memory: Sequence[str] = ()) -> None:
    """`in_memory` has the targets of a service's `tmpfs`, which may also give /dev/shm another size."""
    targets = [plain_target(mount) for mount in mounts] + [
        plain_path(each) for each in in_memory if each != SHARED_MEMORY
    ]
    for target in targets:
        if target == "/" or f"/{target.split('/')[1]}" in RESERVED_TARGETS:
            raise ValueError(f"`mounts` cannot cover {target[:200]}, which the Computer needs")
        if targets.count(target) > 1:
            raise ValueError(f"`mounts` has the target {target[:200]} twice")


class VolumeName(Input, frozen=True):
    name: Name


class Volume(Reply, frozen=True):
    name: str
    computers: Annotated[list[str], Meta(description="Those whose plans mount it.")]


class VolumeList(Reply, frozen=True):
    volumes: list[Volume]


OPERATIONS = (
    Operation(
        "volumes.create", VolumeName, Volume, "Make a lasting folder that Computers can mount, unless it exists.",
        effect="repeatable", subject="host", access="unlimited", adds_to_disk=True,
    ),
    Operation("volumes.list", Empty, VolumeList, "List volumes by name.", subject="host", access="unlimited"),
    Operation(
        "volumes.delete", VolumeName, Volume, "Delete a volume that no Computer mounts, with its files.",
        effect="once", subject="host", destructive=True, access="unlimited",
    ),
)  # fmt: skip
