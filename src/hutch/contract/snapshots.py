"""Snapshots: a Computer's files at one moment. A fork is a Computer whose plan names one."""

from typing import Annotated, Literal

from msgspec import Meta

from hutch.contract.images import Digest
from hutch.contract.operation import Operation
from hutch.contract.shape import Input, Name, Path, Reply

SNAPSHOT_ID_PREFIX = "snapshot_"

_Reference = Annotated[str, Meta(min_length=1, max_length=512, description="A snapshot's id, name or digest.")]
_Name = Annotated[Name, Meta(description="Stands for the id. No two snapshots of a home have one name.")]


class Snapshot(Reply, frozen=True):
    id: str
    name: str | None
    computer: Annotated[str | None, Meta(description="What it was taken of. Null if it was imported.")]
    backend: str
    image: Annotated[str | None, Meta(description="The digest of its image. Null for `host`.")]
    digest: Annotated[str | None, Meta(description="Of the file that it came from or was first exported as.")]
    created_at: int


class CreateSnapshot(Input, frozen=True):
    name: _Name | None = None


class SnapshotReference(Input, frozen=True):
    snapshot: _Reference


class ExportSnapshot(SnapshotReference, frozen=True):
    base: Annotated[_Reference, Meta(description="Leave out the image, and all that this snapshot has.")] | None = None
    with_image: bool = True
    _added = ("base", "with_image")


class ListSnapshots(Input, frozen=True):
    computer: Annotated[Name, Meta(description="Only those taken of a Computer with this name.")] | None = None
    after: Annotated[str, Meta(max_length=64, description="The `nextAfter` of the page before.")] | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 1000


class SnapshotList(Reply, frozen=True):
    snapshots: list[Snapshot]
    next_after: str | None


class ImportSnapshot(Input, frozen=True):
    name: _Name | None = None
    digest: Annotated[Digest, Meta(description="Refuse the file unless this is its SHA-256.")] | None = None


class CompareSnapshot(Input, frozen=True):
    snapshot: _Reference
    path: Annotated[Path, Meta(description="The folder to compare. Folders named .git are left out.")] = "/workspace"
    to: Annotated[_Reference, Meta(description="Compare with this snapshot, not the present files.")] | None = None
    gitignore: Annotated[bool, Meta(description="Leave out what git ignores on each side that has it.")] = False
    _added = ("to", "gitignore")


class FileChange(Reply, frozen=True):
    path: str
    change: Literal["added", "modified", "deleted"]
    type: Literal["file", "directory", "symlink"]


OPERATIONS = (
    Operation(
        "snapshots.create", CreateSnapshot, Snapshot, "Save a Computer's files. Its processes pause, and then go on.",
        effect="once", adds_to_disk=True, leased=True,
    ),
    Operation(
        "snapshots.restore", SnapshotReference, Snapshot,
        "End a Computer's processes and replace its files with a snapshot's. Its history stays.",
        effect="once", destructive=True, in_history="restore", as_step="restore",
    ),
    Operation(
        "snapshots.changes", CompareSnapshot, FileChange, "Stream what differs from a snapshot, in path order.",
        mode="events",
    ),
    Operation(
        "snapshots.patch", CompareSnapshot, bytes, "Download what differs from a snapshot, as a git diff.",
        mode="download",
    ),
    Operation("snapshots.list", ListSnapshots, SnapshotList, "List snapshots, oldest first.", subject="host"),
    Operation("snapshots.get", SnapshotReference, Snapshot, "Describe a snapshot.", subject="host"),
    Operation(
        "snapshots.delete", SnapshotReference, Snapshot, "Delete a snapshot. What was made from it is not affected.",
        effect="once", subject="host", destructive=True,
    ),
    Operation(
        "snapshots.export", ExportSnapshot, bytes, "Download a snapshot, with its image, as one file.",
        mode="download", subject="host",
    ),
    Operation(
        "snapshots.import", ImportSnapshot, Snapshot, "Upload an exported snapshot. One file is stored once.",
        effect="repeatable", mode="upload", subject="host", access="unlimited", adds_to_disk=True,
    ),
)  # fmt: skip
