"""`computer.ports`."""

from hutch.client.face import Blocking, Face, blocking
from hutch.contract import ports
from hutch.contract.operation import Socket
from hutch.contract.ports import (
    PortExposed,
    PortList,
    PortReference,
    PortRemoved,
    Preview,
    PreviewList,
    PreviewPort,
    PreviewReference,
)
from hutch.contract.shape import Empty


class AsyncPorts(Face):
    _operations = ports.OPERATIONS

    async def expose(self, port: int) -> PortExposed:
        """Admit a port for preview until it is removed. The `port` of a running process is admitted without this."""
        return await self._call("ports.expose", PortReference(port), PortExposed)

    async def remove(self, port: int) -> PortRemoved:
        """Stop exposing a port, revoke its previews and close their connections."""
        return await self._call("ports.remove", PortReference(port), PortRemoved)

    async def list(self) -> PortList:
        return await self._call("ports.list", Empty(), PortList)

    async def preview(self, port: int, *, ttl_ms: int | None = None) -> Preview:
        """A new URL for an admitted port. Whoever has it can use the server, for a day or for `ttl_ms`."""
        return await self._call("ports.preview", PreviewPort(port, ttl_ms), Preview)

    async def previews(self) -> PreviewList:
        """Those that have not ended, without their URLs."""
        return await self._call("ports.previews", Empty(), PreviewList)

    async def revoke(self, id: str) -> None:
        """End one of `previews`, and close its connections."""
        await self._call("ports.revoke", PreviewReference(id), Empty)

    async def _connect(self, port: int) -> Socket:
        return await self._transport.socket(self._operation("ports.connect"), self._name, PortReference(port))


class Ports(Blocking[AsyncPorts]):
    expose = blocking(AsyncPorts.expose)
    remove = blocking(AsyncPorts.remove)
    list = blocking(AsyncPorts.list)
    preview = blocking(AsyncPorts.preview)
    previews = blocking(AsyncPorts.previews)
    revoke = blocking(AsyncPorts.revoke)
