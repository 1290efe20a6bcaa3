"""An imported image as the first layer of a VM's disk. It is made once, and kept in the image's folder."""

import asyncio
import shutil
import weakref
from pathlib import Path

from hutch.backends import runtime, threads
from hutch.backends.backend import StopAtFloor
from hutch.backends.images import image_folder, oci
from hutch.backends.isolation import tool_sandbox
from hutch.backends.store import Store, sync_folder
from hutch.backends.vm import layers
from hutch.contract.errors import BackendUnavailableError

_TOOLS = {"mke2fs": "e2fsprogs", "debugfs": "e2fsprogs", "e2fsck": "e2fsprogs", "qemu-img": "qemu-utils"}
_converting: weakref.WeakValueDictionary[Path, asyncio.Lock] = weakref.WeakValueDictionary()


def require_tools() -> None:
    path = f"{tool_sandbox.PATH}:/usr/sbin:/sbin"
    if missing := sorted({package for tool, package in _TOOLS.items() if not shutil.which(tool, path=path)}):
        raise BackendUnavailableError(f"An image on a VM needs more: sudo apt-get install {' '.join(missing)}")


async def first_layer(store: Store, image: Path, size: int, stop_at_floor: StopAtFloor) -> Path:
    """The layer for a disk of `size` bytes. It appears whole or not at all."""
    path = image / f"vm-{size}.qcow2"
    async with _converting.setdefault(path, asyncio.Lock()):
        if not path.exists():
            with store.scratch_folder() as scratch:
                await stop_at_floor(_convert(store, image, size, scratch))
                layers.path_of(scratch, 0).rename(path)
            await threads.run(sync_folder, image)
    return path


async def _convert(store: Store, image: Path, size: int, into: Path) -> None:
    """From the OCI layers, since the unpacked files have lost their owners on a host with a single id."""
    described = image_folder.describe(image)
    command = [
        *tool_sandbox.BOUNDED, *runtime.guest_command("vm.image_disk"),
        "/into", layers.path_of(into, 0).name, str(size), described.working_dir or "/workspace",
        *(f"/{path.relative_to(image)}" for path in oci.layer_files(image)),
    ]  # fmt: skip
    try:
        await tool_sandbox.run(store, command, reads={"/oci": image / "oci"}, writes={"/into": into})
    except tool_sandbox.Failed as error:
        advice = " Give `hutch vm build` a larger --disk." if "Could not allocate" in str(error) else ""
        raise BackendUnavailableError(
            f"The image {described.digest[:19]} could not be made into a VM's disk of {size // 2**30} GiB.{advice}\n"
            f"({oci.last_message(str(error))})"
        ) from None
    layers.check(into, size)
    await threads.run(layers.sync, into, 0)
