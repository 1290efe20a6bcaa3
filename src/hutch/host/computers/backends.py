"""The backends that this host has used, and which of them a Computer has."""

from hutch.backends import kinds
from hutch.backends.backend import Backend, StopAtFloor
from hutch.backends.store import Store
from hutch.contract.computers import Plan
from hutch.host.ledger import Ledger


class Backends:
    """`backends[id]` is made on first use."""

    def __init__(self, store: Store, ledger: Ledger, stop_at_floor: StopAtFloor) -> None:
        self._store, self._ledger, self._stop_at_floor = store, ledger, stop_at_floor
        self._made: dict[str, Backend] = {}

    def __getitem__(self, backend_id: str) -> Backend:
        if backend_id not in self._made:
            known = "SELECT 1 FROM local_backends WHERE id = ?"
            self._made[backend_id] = kinds.make(
                self._store, backend_id, lambda: bool(self._ledger.one(known, backend_id)), self._stop_at_floor
            )
        return self._made[backend_id]

    def of_computer(self, computer_id: int, plan: Plan) -> list[str]:
        """Those of its plan, and then those that have attached themselves."""
        rows = self._ledger.read("SELECT backend FROM attachments WHERE computer = ?", computer_id)
        return list(dict.fromkeys([*plan.backends, *(row[0] for row in rows)]))

    async def make_default(self) -> None:
        """Under cgroup v2 it can divide the host's cgroup only while the host is alone there, so before any guest."""
        self[Plan().backends[0]]

    async def close(self) -> None:
        for backend in self._made.values():
            await backend.close()
