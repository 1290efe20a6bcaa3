"""A container's snapshot: one layer that holds all that the Computer has on top of its image."""

from pathlib import Path

from hutch.backends import runtime, threads
from hutch.backends.backend import Spec, StopAtFloor
from hutch.backends.container import copies, root
from hutch.backends.images import trees
from hutch.backends.isolation import probes, tool_sandbox
from hutch.backends.store import Store
from hutch.contract.errors import ConflictError

STAMPS = "stamps-1"
"""In a snapshot, beside `files`: how the next snapshot tells which files are unchanged. Valid in this home only."""


async def take(store: Store, spec: Spec, into: Path, previous: Path | None, stop_at_floor: StopAtFloor) -> None:
    """Copy the files. The caller keeps the Computer's processes still meanwhile, and syncs the disk after."""

    def inside(snapshot: Path | None, name: str) -> str:
        return f"/snapshots/{snapshot.relative_to(store.snapshots)}/{name}" if snapshot else ""

    await threads.run(root.copy_before_snapshot, store, spec, stop_at_floor)
    copy = copies.find(spec.folder)
    files = (copy or spec.folder) / "files"
    reads = {"/upper": files} if files.exists() else {}
    image = trees.mount(store, await threads.run(root.image_files, store, spec, stop_at_floor), "/image")
    base = root.snapshot_beneath(spec)
    program = runtime.guest_command("snapshots.flatten")
    if copy:
        reads["/copy"] = copy
        if stand_ins := await threads.run(probes.overlay_fault, store):
            (into / copies.STAND_INS).touch(0o644)
        program = [*runtime.guest_command("snapshots.subtract"), "/copy/stamps", "yes" if stand_ins else ""]
    elif copies.has_stand_ins(spec.folder):  # They are copied as they are.
        (into / copies.STAND_INS).touch(0o644)
    paths = inside(base, "files"), inside(previous, "files"), inside(previous, STAMPS)
    command = [*program, *paths, inside(into, "files"), inside(into, STAMPS)]
    try:
        # One mount for all snapshots, because a hard link cannot cross two.
        await tool_sandbox.run(store, command, reads=reads, writes={"/snapshots": store.snapshots}, extra=image)
    except tool_sandbox.Failed as error:
        raise ConflictError(f"No snapshot of {spec.name} was taken: {error}") from None
