"""An image's files: one whole tree, or a base's tree and the layers that builds have laid on it."""

import asyncio
import os
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

from hutch.backends.backend import StopAtFloor
from hutch.backends.images import image_folder, oci
from hutch.backends.isolation import probes, stage, tool_sandbox
from hutch.backends.store import Store, sync_folder

MOST_LAYERS = 40
"""A mount's options must fit in 4 KiB."""
_unpacking: weakref.WeakValueDictionary[Path, threading.Semaphore] = weakref.WeakValueDictionary()


def folders(store: Store, image: Path, stop_at_floor: StopAtFloor) -> list[Path]:
    """From the bottom up. Layers that cannot be mounted here are unpacked into one tree first, so use a thread."""
    if not (whole := image / "rootfs").exists():
        if digests := image_folder.describe(image).layers:
            base, *above = map(store.image_folder, digests)
            found = [base / "rootfs", *(folder / "layer" for folder in above)]
            if len(found) <= MOST_LAYERS and all(map(Path.exists, found)) and not probes.overlay_fault(store):
                return found
        with _unpacking.setdefault(image, threading.Semaphore()):
            if not whole.exists():
                asyncio.run(stop_at_floor(_unpack(store, image)))
    return [whole]


async def _unpack(store: Store, image: Path) -> None:
    oci.require_tools()
    with store.scratch_folder() as scratch:
        await oci.unpack_tree(store, image, scratch / "rootfs", image_folder.describe(image))
        await tool_sandbox.run(store, ["sync", "-f", "/rootfs"], reads={"/rootfs": scratch})
        (scratch / "rootfs").rename(image / "rootfs")
    sync_folder(image)


def mount(store: Store, layers: Sequence[Path], place: str) -> stage.Tree:
    """Show them as one tree, read-only."""
    return ["--ro-bind", store.seen(layers[0]), place] if len(layers) == 1 else [stage.Overlay(place, layers)]


def within(layers: Sequence[Path], name: str) -> list[Path]:
    """The layers of one folder at the top of the tree, but for those that add nothing to it."""
    found: list[Path] = []
    for folder in (layer / name for layer in layers):
        if folder.is_symlink() or not (folder.is_dir() and os.access(folder, os.R_OK)):
            found = [] if os.path.lexists(folder) else found
            continue
        if len(layers) > 1 and "user.overlay.opaque" in os.listxattr(folder):
            found = []
        if os.listdir(folder):
            found.append(folder)
    return found
