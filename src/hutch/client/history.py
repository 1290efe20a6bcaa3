"""`computer.history`."""

from collections.abc import Sequence
from typing import Literal

from hutch.client.face import Blocking, Face, blocking
from hutch.contract import history
from hutch.contract.history import HistoryKind, HistoryList, ListHistory


class AsyncHistory(Face):
    _operations = history.OPERATIONS

    async def list(
        self, *, limit: int = 50, before: str | None = None, kinds: Sequence[HistoryKind] | None = None,
        status: Literal["running", "failed"] | None = None, search: str = "",
    ) -> HistoryList:  # fmt: skip
        """A page of commands, changes to files, process starts and restores, newest first. This does not wake it."""
        asked = ListHistory(limit, before, None if kinds is None else tuple(kinds), status, search)
        return await self._call("history.list", asked, HistoryList)


class History(Blocking[AsyncHistory]):
    list = blocking(AsyncHistory.list)
