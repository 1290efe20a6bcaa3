"""Building, listing and removing VM images."""

import contextlib
from collections.abc import AsyncGenerator

from hutch.backends.store import Store
from hutch.backends.vm import images
from hutch.contract.errors import BackendUnavailableError, NotFoundError
from hutch.contract.shape import Empty
from hutch.contract.vms import BuildVm, VmBuildEvent, VmImage, VmList, VmName
from hutch.host.core.handlers import handles
from hutch.host.core.locks import Locks
from hutch.host.core.request import Request
from hutch.host.storage.free_space import FreeSpace


def _describe(store: Store, name: str) -> VmImage:
    if name not in images.names(store):
        raise NotFoundError(f"There is no VM image named {name!r}. `hutch vm ls` lists those that there are.")
    folder = images.folder_of(store, name)
    size = sum(path.stat().st_size for path in folder.iterdir())
    try:
        _, manifest, digest = images.read(folder)
    except BackendUnavailableError:  # It must still be listed and removable. Booting it says what is wrong.
        return VmImage(name, images.digest_of(folder / images.MANIFEST), "unreadable", [], "", 0, size, 0)
    disk_gib = manifest.disk_bytes // 2**30
    return VmImage(
        name, digest, manifest.suite, manifest.packages, manifest.kernel, disk_gib, size, manifest.created_at
    )


class VmImages:
    def __init__(self, store: Store, free_space: FreeSpace) -> None:
        self._store, self._free_space = store, free_space
        self._names = Locks()

    @handles("vms.build")
    async def build(self, request: Request, asked: BuildVm) -> AsyncGenerator[VmBuildEvent, None]:
        from hutch.backends.vm.build import build as build_image

        store = self._store
        async with self._names[asked.name], contextlib.aclosing(build_image(store, asked)) as steps:
            while step := await self._free_space.stop_at_floor(anext(steps, None)):
                yield VmBuildEvent(step)
            yield VmBuildEvent("done", _describe(store, asked.name))

    @handles("vms.list")
    async def list_images(self, request: Request, _: Empty) -> VmList:
        from hutch.backends.vm.backend import state

        store = self._store
        return VmList([_describe(store, name) for name in images.names(store)], state(store).detail)

    @handles("vms.delete")
    async def delete(self, request: Request, asked: VmName) -> VmImage:
        image = _describe(self._store, asked.name)
        self._store.discard(images.folder_of(self._store, asked.name))
        return image
