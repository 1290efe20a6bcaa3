"""A snapshot without what its reader has already: its image, and perhaps all that it shares with a base snapshot.

It is packed as any other is. Its label has the version `PARTIAL`, and names the base by the id in the base's own label,
which is the same in every home. `snapshot/absent` lists the base's paths that it lacks, with NULs between them.
Every folder here is a snapshot's, in the store.
"""

import stat
from pathlib import Path

import msgspec

from hutch.backends import runtime, snapshot_file
from hutch.backends.container import copies, layers
from hutch.backends.isolation import tool_sandbox
from hutch.backends.store import Store
from hutch.contract.errors import InvalidRequestError

_ABSENT = "absent"


async def _run(store: Store, verb: str, base: Path | None, part: Path, last: str) -> None:
    inside = f"/snapshots/{part.name}"
    places = f"/snapshots/{base.name}/disk" if base else "/tmp", f"{inside}/disk", f"{inside}/{_ABSENT}"  # It is empty.
    command = [*runtime.guest_command("snapshots.partial"), verb, *places, last]
    await tool_sandbox.run(store, command, writes={"/snapshots": store.snapshots})  # A hard link cannot cross mounts.


async def split(store: Store, whole: Path, base: Path | None, part: Path) -> None:
    """Make `part`."""
    for folder in (part, part / "disk"):
        store.make_folder(folder)
    await _run(store, "split", base, part, f"/snapshots/{whole.name}/disk")
    if copies.has_stand_ins(whole / "disk") and not copies.has_stand_ins(part / "disk"):
        (part / "disk" / copies.STAND_INS).touch(0o644)
    changes = {"version": snapshot_file.PARTIAL, "base": snapshot_file.read_label(base).id if base else None}
    snapshot_file.write_label(part, msgspec.structs.replace(snapshot_file.read_label(whole), **changes))


async def join(store: Store, part: Path, base: Path | None, label: snapshot_file.Label) -> None:
    """Make `part` whole."""
    if base and copies.has_stand_ins(base / "disk") != copies.has_stand_ins(part / "disk"):
        raise InvalidRequestError("The base was stored while this home was on another kind of disk. Export it whole.")
    try:
        snapshot_file.require(stat.S_ISREG, part / _ABSENT)
    except (ValueError, FileNotFoundError):
        raise InvalidRequestError("The file is damaged, so nothing was stored. (It lacks `absent`.)") from None
    if base:
        await _run(store, "join", base, part, layers.STAMPS)
    for name in (_ABSENT, "snapshot.json"):  # Not overwritten, since the file may have given it another name too.
        (part / name).unlink()
    snapshot_file.write_label(part, msgspec.structs.replace(label, version=snapshot_file.WHOLE, base=None))
