"""Freezing a disk: a new, empty layer takes the writes, and those beneath it can be shared.

A crash at any step leaves the same disk, because an empty layer changes nothing, and because layers are removed only
when all that they gave is durable in a later one.
"""

import asyncio

from hutch.backends.backend import Identity
from hutch.backends.store import Store
from hutch.backends.vm import images, layers, qemu
from hutch.backends.vm.monitor import Monitor, monitor
from hutch.contract.errors import BackendUnavailableError

_FLUSH_SECONDS = 120
_MERGE_SECONDS = 1800
"""A merge that takes longer goes on, and the next snapshot waits for it."""


async def of_sleeping(store: Store, image: images.Image) -> list[int]:
    """Returns the frozen layers."""
    if len(frozen := layers.numbers(image.folder)) <= layers.MAX_DEPTH:
        await asyncio.to_thread(_sync_and_add_layer, image, frozen[-1])
        return frozen
    # Merging reads what a guest wrote, so it too is left to a confined QEMU: one whose processor never starts.
    arguments = store, qemu.Machine("tcg", 16, 1), image.folder, image.folder / images.KERNEL, ["-S"]
    identity = await asyncio.to_thread(qemu.launch, *arguments, lent=["--die-with-parent"])
    try:
        return await of_running(store, image, identity, booted=False)
    finally:
        await qemu.kill(store, identity)


def _sync_and_add_layer(image: images.Image, top: int) -> None:
    layers.sync(image.folder, top)  # A QEMU that was killed has not synced it.
    layers.add(image.folder, image.manifest.disk_bytes)


async def of_running(store: Store, image: images.Image, identity: Identity, booted: bool = True) -> list[int]:
    """Returns the frozen layers. The guest's writers wait only while it flushes."""
    folder = image.folder
    async with monitor(store, identity) as vm:
        (disk,) = await vm.ask("query-block")
        top = int(disk["inserted"]["node-name"].removeprefix("layer"))
        if top not in layers.numbers(folder)[1:]:
            raise BackendUnavailableError("QEMU names a layer that the disk lacks. Put the Computer to sleep first.")
        if merging := len(layers.numbers(folder)) > layers.MAX_DEPTH:
            await asyncio.wait_for(_merge(vm, top), _MERGE_SECONDS)
        new = await asyncio.to_thread(layers.add, folder, image.manifest.disk_bytes)
        for mode in layers.modes(writable=True):
            with layers.path_of(folder, new).open(mode) as file:
                await vm.ask_with_fd(file, "add-fd", {"fdset-id": new})
        await vm.ask("blockdev-add", layers.node(new, None, writable=True))
        with qemu.connect(store, identity, "control") as control:  # Closing it thaws the guest too.
            if booted:
                await asyncio.wait_for(qemu.order(control, "freeze"), _FLUSH_SECONDS)
            await vm.ask("blockdev-snapshot", {"node": f"layer{top}", "overlay": f"layer{new}"})
            if booted:
                await asyncio.wait_for(qemu.order(control, "thaw"), _FLUSH_SECONDS)
    await asyncio.to_thread(layers.sync, folder, top)
    for number in layers.numbers(folder):
        if top < number < new or (merging and 0 < number < top):  # The first were left empty by a host that died.
            layers.path_of(folder, number).unlink()
    return layers.numbers(folder)[:-1]


async def _merge(vm: Monitor, top: int) -> None:
    """Copy into the top layer what it lacks of those between it and the image's, while the guest runs."""
    if not await vm.ask("query-jobs"):  # Otherwise an earlier host began it.
        job = {"job-id": "merge", "device": f"layer{top}", "base-node": "layer0", "backing-file": "unused"}
        await vm.ask("block-stream", job | {"auto-dismiss": False})
    while (job := (await vm.ask("query-jobs"))[0])["status"] != "concluded":
        await asyncio.sleep(0.02)
    await vm.ask("job-dismiss", {"id": "merge"})
    if "error" in job:
        raise BackendUnavailableError(f"The VM's layers could not be merged: {job['error']}. Its disk is unharmed.")
    names = [node["node-name"] for node in await vm.ask("query-named-block-nodes", {"flat": True})]
    for number in sorted((int(name[5:]) for name in names if name.startswith("layer")), reverse=True):
        if number not in (0, top):
            await vm.ask("blockdev-del", {"node-name": f"layer{number}"})
