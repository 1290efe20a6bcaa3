"""`computer.backends`."""

from hutch.client.face import Blocking, Face, blocking
from hutch.contract import backends
from hutch.contract.backends import AttachBackend, BackendDetached, BackendList, DetachBackend
from hutch.contract.operation import Socket
from hutch.contract.shape import Empty


class AsyncBackends(Face):
    _operations = backends.OPERATIONS

    async def list(self) -> BackendList:
        """The Computer's backends and their state, the default first. This wakes nothing."""
        return await self._call("backends.list", Empty(), BackendList)

    async def detach(self, id: str) -> BackendDetached:
        """End what runs on a local backend and forget it. Its `hutch attach` exits, and its folder stays."""
        return await self._call("backends.detach", DetachBackend(id), BackendDetached)

    async def _dial(self, created_at: int) -> Socket:
        return await self._transport.socket(self._operation("backends.attach"), self._name, AttachBackend(created_at))


class Backends(Blocking[AsyncBackends]):
    list = blocking(AsyncBackends.list)
    detach = blocking(AsyncBackends.detach)
