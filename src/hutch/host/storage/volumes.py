"""Volumes, and who may mount what. A volume is a folder of the store, and has no other record."""

import asyncio
import contextlib
import os
from collections.abc import Iterator

import msgspec

from hutch.backends.store import Store, sync_folder
from hutch.contract.computers import Plan
from hutch.contract.errors import ConflictError, ForbiddenError, NotFoundError, OutcomeUnknownError
from hutch.contract.mounts import Volume, VolumeList, VolumeName
from hutch.contract.shape import Empty
from hutch.host.computers.registry import Computers
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request


class Volumes:
    def __init__(self, store: Store, computers: Computers) -> None:
        self._store, self._computers = store, computers
        self._being_created: dict[str, Plan] = {}

    def _plans(self) -> dict[str, Plan]:
        return self._being_created | {name: computer.plan for name, computer in self._computers.by_name.items()}

    def _describe(self, name: str) -> Volume:
        if not self._store.volume_files(name).is_dir():
            raise NotFoundError(f"There is no volume {name}. Make it with `hutch volume create {name}`.")
        return Volume(name, self._mounted_by(name))

    def _mounted_by(self, name: str) -> list[str]:
        return sorted(key for key, plan in self._plans().items() if any(mount.volume == name for mount in plan.mounts))

    @contextlib.contextmanager
    def pinning(self, request: Request, plan: Plan) -> Iterator[Plan]:
        """The plan as it is stored, with each source's symlinks resolved. Its volumes are kept for the block."""
        if not plan.mounts:
            yield plan
            return
        if request.principal.is_owner:
            plan = self._with_real_sources(plan)
        if request.name not in self._computers.by_name:
            if not request.principal.is_owner and any(mount.source for mount in plan.mounts):
                raise ForbiddenError(
                    "Only the home's owner, on its socket, may lend a folder of the host's machine. Use a volume, or "
                    "for a fork pass `mounts=[]`."
                )
            if request.principal.computers is None:  # A limited token is refused later, and learns of no volume.
                for name in filter(None, (mount.volume for mount in plan.mounts)):
                    self._describe(name)
        self._being_created[request.name] = plan
        try:
            yield plan
        finally:
            del self._being_created[request.name]

    def _with_real_sources(self, plan: Plan) -> Plan:
        # A source that a plan has already was resolved once. A link that is there now may be a Computer's work, and
        # must not lead a fork elsewhere.
        resolved = {mount.source for known in self._plans().values() for mount in known.mounts}
        mounts = [
            msgspec.structs.replace(mount, source=os.path.realpath(mount.source))
            if mount.source and mount.source not in resolved
            else mount
            for mount in plan.mounts
        ]
        return msgspec.structs.replace(plan, mounts=tuple(mounts))

    @handles("volumes.create")
    async def create(self, request: Request, asked: VolumeName) -> Volume:
        files = self._store.volume_files(asked.name)
        is_new = not files.exists()
        try:
            for folder in (files.parent, files):
                self._store.make_folder(folder)
            made = self._describe(asked.name)
            for folder in files.parents[:3]:
                await asyncio.to_thread(sync_folder, folder)
        except OSError:
            if is_new and not self._mounted_by(asked.name):
                with contextlib.suppress(OSError):
                    files.rmdir()  # That takes no space, as a move to the trash may.
                self._store.discard_or_leave(files.parent)
            raise
        return made

    @handles("volumes.list")
    async def list_volumes(self, request: Request, _: Empty) -> VolumeList:
        return VolumeList([self._describe(path.parent.name) for path in sorted(self._store.volumes.glob("*/files"))])

    @handles("volumes.delete")
    async def delete(self, request: Request, asked: VolumeName) -> Volume:
        if (volume := self._describe(asked.name)).computers:
            raise ConflictError(
                f"The volume {volume.name} is mounted by {', '.join(volume.computers[:10])}, so it was kept. "
                "Delete those Computers first."
            )
        self._store.discard(self._store.volumes / volume.name)
        try:
            await asyncio.to_thread(sync_folder, self._store.volumes)
        except OSError as error:
            raise OutcomeUnknownError(
                f"The volume {volume.name} has gone, but may be back after a power cut: {error.strerror}."
            ) from None
        return volume
