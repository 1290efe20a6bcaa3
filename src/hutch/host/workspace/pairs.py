"""What the host remembers between syncs: each guest's listing, and what each pair of backends last agreed on."""

import asyncio
import sqlite3
from collections import defaultdict
from collections.abc import Iterable

from hutch.host.computers.guest import Guest
from hutch.host.computers.link import Link
from hutch.host.ledger import Ledger
from hutch.host.workspace.listing import Listing

_ROWS = "FROM agreed WHERE computer = ? AND backend = ?"
_BOOT = b""
"""No path is empty. Its row names the boot of the attached guest that the other rows are known to hold for."""


class Pair:
    """One boot of an attached guest, and how it stands with the first."""

    def __init__(self, ledger: Ledger, guest: Guest, remarks: dict[bytes, str]) -> None:
        self.attached = Listing(ledger, guest)
        self.remarks = remarks
        """What the next pull will tell, by the path that it is about."""
        self.suspects: set[bytes] = set()
        """Every path that may differ among the two sides and `agreed`."""
        self.agreed: dict[bytes, bytes] = {}
        self.stuck: set[bytes] = set()
        """What has been reported as impossible to copy."""
        self.handed_back = False
        """The pull at the guest's end left nothing behind."""
        self._loaded = False
        self._ledger, self._key = ledger, (guest.computer_id, guest.backend_id)

    async def look(self, link: Link) -> None:
        self.suspects.update(await self.attached.refresh(link))

    async def load(self, first: Listing) -> None:
        """Read what was agreed, once both sides have been looked at."""
        boot = self.attached.guest.generation.encode()

        def read(db: sqlite3.Connection) -> dict[bytes, bytes]:
            agreed = dict(db.execute(f"SELECT path, version {_ROWS}", self._key))
            if agreed.pop(_BOOT, None) != boot:
                # What a boot never had, none of its commands deleted. The disk may be new, or its owner tidied it.
                for path in agreed.keys() - self.attached.versions.keys():
                    db.execute(f"DELETE {_ROWS} AND path = ?", (*self._key, path))
                    del agreed[path]
                db.execute("INSERT OR REPLACE INTO agreed VALUES (?, ?, ?, ?)", (*self._key, _BOOT, boot))
            return agreed

        if not self._loaded:
            self.agreed, self._loaded = await self._ledger.transact(read), True
            self.suspects.update(self.agreed, first.versions)

    def owes_nothing(self) -> bool:
        held = self.attached.versions
        return self._loaded and all(held.get(path) == self.agreed.get(path) for path in self.suspects)

    async def agree(self, versions: dict[bytes, bytes]) -> None:
        kept = {path: version for path, version in versions.items() if version and self.agreed.get(path) != version}
        gone = [path for path, version in versions.items() if not version and path in self.agreed]

        def write(db: sqlite3.Connection) -> None:
            rows = [(*self._key, *row) for row in kept.items()]
            db.executemany("INSERT OR REPLACE INTO agreed VALUES (?, ?, ?, ?)", rows)
            db.executemany(f"DELETE {_ROWS} AND path = ?", [(*self._key, path) for path in gone])

        if kept or gone:
            self._loaded = False  # If the wait is given up, the write may yet happen: only the ledger will know.
            await self._ledger.transact(write)
            self._loaded = True
            self.agreed.update(kept)
            for path in gone:
                del self.agreed[path]


class Pairs:
    """Those of one Computer."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        """By backend. An attached one's is held for a whole sync, and the first's only to list it or to change it."""
        self.by_backend: dict[str, Pair] = {}
        self._first: Listing | None = None
        self._remarks: defaultdict[str, dict[bytes, str]] = defaultdict(dict)

    def of(self, guest: Guest) -> Pair:
        pair = self.by_backend.get(guest.backend_id)
        if pair is None or pair.attached.guest is not guest:
            pair = self.by_backend[guest.backend_id] = Pair(self._ledger, guest, self._remarks[guest.backend_id])
        return pair

    def first(self, guest: Guest) -> Listing:
        if self._first is None or self._first.guest is not guest:
            self._suspect(self._first.versions if self._first else ())
            self._first = Listing(self._ledger, guest)
        return self._first

    async def look_at(self, first: Listing, link: Link) -> None:
        async with self.turns[first.guest.backend_id]:
            self._suspect(await first.refresh(link))

    def _suspect(self, paths: Iterable[bytes]) -> None:
        for pair in self.by_backend.values():
            pair.suspects.update(paths)

    def forget(self) -> None:
        """Listings are of one boot, and a sleeping Computer should cost no memory."""
        self.by_backend, self._first = {}, None
