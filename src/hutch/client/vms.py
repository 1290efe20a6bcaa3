"""`client.vms`."""

import contextlib
from collections.abc import Callable, Sequence

from hutch.client.face import Blocking, Face, blocking
from hutch.contract import vms
from hutch.contract.errors import OutcomeUnknownError
from hutch.contract.shape import Empty
from hutch.contract.vms import BuildVm, VmImage, VmList, VmName


class AsyncVms(Face):
    _operations = vms.OPERATIONS

    async def build(
        self, name: str, *, packages: Sequence[str] = (), suite: str = "bookworm", mirror: str | None = None,
        disk_gib: int = 32, on_progress: Callable[[str], object] | None = None,
    ) -> VmImage:  # fmt: skip
        """Build the image that the backend `vm-<name>` boots. `on_progress` is called with each step."""
        asked = BuildVm(name, (packages,) if isinstance(packages, str) else tuple(packages), suite, mirror, disk_gib)
        image: VmImage | None = None
        async with contextlib.aclosing(self._transport.stream(self._operation("vms.build"), "", asked)) as events:
            async for event in events:
                image = event.image
                if on_progress:
                    on_progress(event.step)
        if image is None:
            raise OutcomeUnknownError("The build's progress ended early. List the images to see if it is there.")
        return image

    async def list(self) -> VmList:
        """The images, and whether VMs run under KVM or software emulation."""
        return await self._call("vms.list", Empty(), VmList)

    async def delete(self, name: str) -> VmImage:
        """Computers that have booted the image are not affected."""
        return await self._call("vms.delete", VmName(name), VmImage)


class Vms(Blocking[AsyncVms]):
    build = blocking(AsyncVms.build)
    list = blocking(AsyncVms.list)
    delete = blocking(AsyncVms.delete)
