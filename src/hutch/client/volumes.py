"""`client.volumes`."""

from hutch.client.face import Blocking, Face, blocking
from hutch.contract import mounts
from hutch.contract.mounts import Volume, VolumeList, VolumeName
from hutch.contract.shape import Empty


class AsyncVolumes(Face):
    _operations = mounts.OPERATIONS

    async def create(self, name: str) -> Volume:
        """Make a lasting folder for plans' `mounts` to name. One that exists is left as it is."""
        return await self._call("volumes.create", VolumeName(name), Volume)

    async def delete(self, name: str) -> Volume:
        """Delete it with its files, or raise `conflict` if a Computer's plan has it."""
        return await self._call("volumes.delete", VolumeName(name), Volume)

    async def list(self) -> list[Volume]:
        return (await self._call("volumes.list", Empty(), VolumeList)).volumes


class Volumes(Blocking[AsyncVolumes]):
    create = blocking(AsyncVolumes.create)
    delete = blocking(AsyncVolumes.delete)
    list = blocking(AsyncVolumes.list)
