"""`computer.network`."""

from collections.abc import Mapping, Sequence

from hutch.client.face import Blocking, Face, blocking
from hutch.contract import network
from hutch.contract.network import NetworkConnection, NetworkLog, NetworkState, SetHeaderRules, UpdateNetwork
from hutch.contract.shape import Empty, convert


class AsyncNetwork(Face):
    """An entry is `example.com`, `*.example.com`, `*`, an address or a range, with a `:port` if it is for one only."""

    _operations = network.OPERATIONS

    async def get(self) -> NetworkState:
        """The allow list, and what the proxy has lately refused. This does not wake the Computer."""
        return await self._call("network.get", Empty(), NetworkState)

    async def allow(self, *entries: str) -> NetworkState:
        """Add to the list."""
        return await self._call("network.update", UpdateNetwork(add=entries), NetworkState)

    async def remove(self, *entries: str) -> NetworkState:
        """Take entries off the list, and close the connections that needed them."""
        return await self._call("network.update", UpdateNetwork(remove=entries), NetworkState)

    async def set(self, entries: Sequence[str]) -> NetworkState:
        """Replace the list. An empty one cuts the Computer off."""
        allow = (entries,) if isinstance(entries, str) else tuple(entries)
        return await self._call("network.update", UpdateNetwork(allow), NetworkState)

    async def set_rules(self, rules: Mapping[str, Mapping[str, str]]) -> NetworkState:
        """Replace the headers that the proxy sets on TLS to each host. A value may hold `${secrets.NAME}`."""
        return await self._call("network.set_rules", convert({"rules": rules}, SetHeaderRules), NetworkState)

    async def log(self) -> list[NetworkConnection]:
        """The last 256 connections, oldest first. This does not wake the Computer."""
        return (await self._call("network.log", Empty(), NetworkLog)).connections


class Network(Blocking[AsyncNetwork]):
    get = blocking(AsyncNetwork.get)
    allow = blocking(AsyncNetwork.allow)
    remove = blocking(AsyncNetwork.remove)
    set = blocking(AsyncNetwork.set)
    set_rules = blocking(AsyncNetwork.set_rules)
    log = blocking(AsyncNetwork.log)
