"""One sync between an attached guest and the first one, in rounds of listing, planning and copying.

The ledger records what the two agree on only after it is on both disks. Whatever a cut, a crash or a lost reply leaves
undone or unrecorded, the next round finds by looking.
"""

import asyncio
import contextlib
import sqlite3
from collections.abc import Iterable

from hutch.contract.errors import BackendUnavailableError, ConflictError, HutchError
from hutch.host.computer import Computer
from hutch.host.guest import Guest, GuestLost
from hutch.host.link import Done, Link, LinkLost
from hutch.host.registry import on_sleep
from hutch.host.workspace import plan, transfer
from hutch.host.workspace.listing import Listing

_ROUNDS = 4
"""A path that changes under this many copies in a row is given up on, until the next sync."""
_CUTS = 100
_PUSH_WAIT_SECONDS = 20
_LAST_PULL_SECONDS = 5
_MOST_TOLD = 10


class _Workspace:
    """One Computer's syncs, which take turns."""

    def __init__(self, computer: Computer) -> None:
        self.turn = asyncio.Lock()
        self.pairs: dict[str, _Pair] = {}
        self._first: Listing | None = None

    def pair(self, guest: Guest) -> "_Pair":
        pair = self.pairs.get(guest.backend_id)
        if pair is None or pair.attached.guest is not guest:
            pair = self.pairs[guest.backend_id] = _Pair(guest, pair.remarks if pair else {})
        return pair

    async def look_at_first(self, guest: Guest, link: Link) -> Listing:
        if self._first is None or self._first.guest is not guest:
            before, self._first = self._first, Listing(guest)
            self._suspect(before.versions if before else ())
        self._suspect(await self._first.refresh(link))
        return self._first

    def _suspect(self, paths: Iterable[bytes]) -> None:
        for pair in self.pairs.values():
            pair.suspects.update(paths)

    def forget(self, guest: Guest) -> None:
        """Listings are of one boot, and a sleeping Computer should cost no memory."""
        self.pairs.pop(guest.backend_id, None)
        if not self.pairs:
            self._first = None


class _Pair:
    """One boot of an attached guest, and how it stands with the first."""

    def __init__(self, guest: Guest, remarks: dict[str, None]) -> None:
        self.attached = Listing(guest)
        self.remarks = remarks
        """What the next pull will tell, once each."""
        self.suspects: set[bytes] = set()
        """Every path that may differ among the two sides and `agreed`."""
        self.agreed: dict[bytes, bytes] = {}
        self.stuck: set[bytes] = set()
        """What has been reported as impossible to copy."""
        self._loaded = False
        self._ledger, self._key = guest.computer.core.ledger, (guest.computer.id, guest.backend_id)

    async def look(self, link: Link) -> None:
        changed = await self.attached.refresh(link)
        self.suspects |= changed

    async def load(self, first: Listing) -> None:
        """Read what was agreed before this boot, once both sides have been looked at."""

        def read(db: sqlite3.Connection) -> dict[bytes, bytes]:
            if not self.attached.versions:  # A new boot with no files has a new disk. It has deleted nothing.
                db.execute("DELETE FROM agreed WHERE computer = ? AND backend = ?", self._key)
            return dict(db.execute("SELECT path, version FROM agreed WHERE computer = ? AND backend = ?", self._key))

        if not self._loaded:
            self.agreed, self._loaded = await self._ledger.transact(read), True
            self.suspects.update(self.agreed, first.versions)

    def owes_nothing(self) -> bool:
        held = self.attached.versions
        return self._loaded and all(held.get(path) == self.agreed.get(path) for path in self.suspects)

    async def agree(self, versions: dict[bytes, bytes]) -> None:
        news = {path: version for path, version in versions.items() if self.agreed.get(path, b"") != version}

        def write(db: sqlite3.Connection) -> None:
            kept = [(*self._key, path, version) for path, version in news.items() if version]
            db.executemany("INSERT OR REPLACE INTO agreed VALUES (?, ?, ?, ?)", kept)
            gone = [(*self._key, path) for path, version in news.items() if not version]
            db.executemany("DELETE FROM agreed WHERE computer = ? AND backend = ? AND path = ?", gone)

        async def record() -> None:
            await self._ledger.transact(write)
            self.agreed.update(news)
            for path in (path for path, version in news.items() if not version):
                del self.agreed[path]

        if news:  # The ledger goes on with a write that its caller gives up, so memory must too.
            await asyncio.shield(self.attached.guest.computer.core.spawn(record()))


async def push(guest: Guest) -> None:
    """Before a command or process starts on an attached guest. If this raises, it is not started."""
    try:
        pair, left = await _resuming(guest, homeward=False, wait=_PUSH_WAIT_SECONDS)
    except (LinkLost, GuestLost, TimeoutError) as error:
        raise BackendUnavailableError(
            f"/workspace could not be copied to {guest.backend_id} ({str(error) or 'it is not answering'}), so "
            "nothing was run. Check that it is connected, and try again."
        ) from None
    for path, reason in left.items():
        pair.remarks[f"{_shown(path)} was not copied to {guest.backend_id}: {reason}"] = None


async def pull(guest: Guest) -> list[str]:
    """After it has exited. Returns lines to tell the caller, such as conflicts. Raises if changes are left behind."""
    pair, left = await _resuming(guest, homeward=True, wait=None)
    remarks = _at_most(list(pair.remarks))
    pair.remarks.clear()
    if left:
        raise ConflictError("; ".join(_at_most([f"{_shown(path)} ({why})" for path, why in left.items()]) + remarks))
    return remarks


@on_sleep
async def _pull_last(guest: Guest) -> None:
    """For what terminals and background children have written. The rest is fetched by the next command there."""
    workspace = guest.computer.part(_Workspace)
    if guest.backend_id in workspace.pairs:
        with contextlib.suppress(HutchError, LinkLost, GuestLost, TimeoutError):
            async with asyncio.timeout(_LAST_PULL_SECONDS):
                await _resuming(guest, homeward=True, wait=None)
    elif not guest.attached:
        for pair in list(workspace.pairs.values()):
            workspace.forget(pair.attached.guest)


async def _resuming(guest: Guest, homeward: bool, wait: float | None) -> tuple[_Pair, dict[bytes, str]]:
    computer, cuts = guest.computer, 0
    workspace = computer.part(_Workspace)
    while True:
        # Not by `computer.guest` if it is there: that waits for a sleep, and a sleep waits for the last pulls.
        first = computer.guests.get(computer.plan.backends[0]) or await computer.guest()
        try:
            async with asyncio.timeout(wait):
                there, here = await guest.reach(), await first.reach()
        except GuestLost:
            if guest.gone:
                raise
            continue
        try:
            async with workspace.turn:
                if there.closed or guest.gone:  # Perhaps long ago, and a later boot has the pair.
                    raise LinkLost("the connection to the guest closed")
                pair = workspace.pair(guest)
                return pair, await _rounds(workspace, pair, first, here, there, homeward)
        except LinkLost:
            cuts += 1
            if there.violation or here.violation or not (there.closed or here.closed) or cuts == _CUTS:
                raise


async def _rounds(
    workspace: _Workspace, pair: _Pair, first_guest: Guest, here: Link, there: Link, homeward: bool
) -> dict[bytes, str]:
    """Returns the paths that are left behind, and why."""
    attached, backend_id = pair.attached, pair.attached.guest.backend_id
    if homeward:
        await pair.look(there)
        if pair.owes_nothing():
            return {}
    left: dict[bytes, str] = {}
    conflicted = False
    for number in range(_ROUNDS):
        looks = [workspace.look_at_first(first_guest, here), *([pair.look(there)] if number or not homeward else [])]
        first, *_ = found = await asyncio.gather(*looks, return_exceptions=True)
        if error := next((error for error in found if isinstance(error, BaseException)), None):
            raise error
        assert isinstance(first, Listing)
        await pair.load(first)
        if not pair.suspects:
            left = {}
            break
        made = await asyncio.to_thread(
            plan.make, pair.suspects, first.versions, attached.versions, pair.agreed, backend_id
        )
        await pair.agree(made.agreed)
        pair.suspects -= made.agreed.keys()
        _remark(pair, made, first_guest.backend_id)
        conflicted = conflicted or bool(made.conflicts)  # Both sides should then have both versions.
        outward = await _take(pair, made.outward, here, there, attached) if conflicted or not homeward else {}
        inward = await _take(pair, made.homeward, there, here, first) if conflicted or homeward else {}
        stuck = [path for path in (made.stuck_there if homeward else made.stuck_here) if path not in pair.stuck]
        left = (inward if homeward else outward) | dict.fromkeys(stuck, "it cannot be read or replaced")
        if not (outward or inward or any(made.conflicts.values())):
            break
        left |= {path: "it changed on both sides" for path, aside in made.conflicts.items() if aside}
    pair.stuck.update(left)
    link, target = (here, first) if homeward else (there, attached)
    if isinstance(target, Listing) and target.staged:
        await link.call("patch-stage", "workspace.sweep", {}, Done)
    return left


async def _take(pair: _Pair, steps: list[plan.Step], source: Link, target: Link, listing: Listing) -> dict[bytes, str]:
    left: dict[bytes, str] = {}
    for batch in transfer.batches(steps):
        skipped = await transfer.take(batch, source, target, listing.staged)
        await pair.agree({step.path: step.new for step in batch if step not in skipped})
        left |= {step.path: reason for step, reason in skipped.items()}
    return left


def _remark(pair: _Pair, made: plan.Plan, first_id: str) -> None:
    backend_id = pair.attached.guest.backend_id
    for path, aside in made.conflicts.items():
        both = f"{_shown(path)} changed on both {first_id} and {backend_id}"
        kept = f"the version from {backend_id} is {_shown(aside)}" if aside else "one deleted it, and it is kept"
        pair.remarks[f"conflict: {both}; {kept}"] = None


def _shown(path: bytes) -> str:
    """A guest chose it, and it goes into a line of the host's."""
    text = path.decode(errors="replace")
    return "/workspace/" + "".join(c if c.isprintable() else "?" for c in text[:300]) + "..." * (len(text) > 300)


def _at_most(lines: list[str]) -> list[str]:
    return lines if len(lines) <= _MOST_TOLD else [*lines[:_MOST_TOLD], f"and {len(lines) - _MOST_TOLD} more"]
