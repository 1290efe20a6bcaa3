"""`computer.history`."""

from hutch.client.face import Blocking, Face, blocking
from hutch.contract import history
from hutch.contract.history import HistoryList, ListHistory


class AsyncHistory(Face):
    _operations = history.OPERATIONS

    async def list(self, *, limit: int = 50, before: str | None = None) -> HistoryList:
        """A page of commands, changes to files, process starts and restores, newest first. This does not wake it."""
        return await self._call("history.list", ListHistory(limit, before), HistoryList)


class History(Blocking[AsyncHistory]):
    list = blocking(AsyncHistory.list)
