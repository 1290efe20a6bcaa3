"""A Computer's files as one whole tree, for a home in which no overlay can be mounted.

The tree is `copy/files` in the Computer's folder. Once there it stays, even if overlays come to work.
"""

import asyncio
import os
from pathlib import Path

from hutch.backends import runtime
from hutch.backends.backend import Spec, StopAtFloor
from hutch.backends.images import trees
from hutch.backends.isolation import probes, tool_sandbox
from hutch.backends.store import Store
from hutch.contract.errors import BackendUnavailableError

STAND_INS = "stand-ins"
"""An empty file beside `files`, which says that they have those of `guest/snapshots/stand_ins.py`.

It is in a snapshot, or in the folder of a Computer's second backend that came from a backup.
"""
_MAKE = """
cd /disk; rm -rf copying
"$@" && sync -f . && mv copying copy && sync . || exit 1
rm -rf files work || true
"""


def has_stand_ins(folder: Path | None) -> bool:
    return folder is not None and os.path.lexists(folder / STAND_INS)


def find(folder: Path) -> Path | None:
    """The folder with `files` and `stamps`, if the Computer is a copy."""
    return copy if (copy := folder / "copy").exists() else None


def is_needed(store: Store, spec: Spec) -> bool:
    return has_stand_ins(spec.snapshot) or has_stand_ins(spec.folder) or probes.overlay_fault(store) is not None


def make(store: Store, folder: Path, snapshot: Path | None, image: list[Path], stop_at_floor: StopAtFloor) -> Path:
    """Copy the image, the snapshot and what the Computer wrote over them. The copy appears whole or not at all."""
    layers = {"/upper": folder / "files"} | ({"/base": snapshot / "files"} if snapshot else {})
    with_stand_ins = "/base" if has_stand_ins(snapshot) else "/upper" if has_stand_ins(folder) else ""
    expand = [*runtime.guest_command("snapshots.expand"), "copying", with_stand_ins]

    async def copy() -> None:
        command, extra = ["sh", "-c", _MAKE, "sh", *expand], trees.mount(store, image, "/image")
        await tool_sandbox.run(store, command, reads=layers, writes={"/disk": folder}, extra=extra)

    try:
        asyncio.run(stop_at_floor(copy()))
    except tool_sandbox.Failed as error:
        raise BackendUnavailableError(f"The Computer's files could not be copied: {error}") from None
    finally:
        store.discard(folder / "copying")
    return folder / "copy"
