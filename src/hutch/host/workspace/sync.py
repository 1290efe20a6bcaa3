"""One sync between an attached guest and the first one, in rounds of listing, planning and copying.

The ledger records what the two agree on only after it is on both disks. Whatever a cut, a crash or a lost reply leaves
undone or unrecorded, the next round finds by looking.
"""

import asyncio
import contextlib
from collections.abc import Awaitable

from hutch.channel import actions, headers
from hutch.channel.versions import ABSENT
from hutch.contract.errors import BackendUnavailableError, ConflictError, HutchError, OutcomeUnknownError
from hutch.host.computers.computer import Computer, PerComputer
from hutch.host.computers.guest import Guest
from hutch.host.computers.link import Done, Link
from hutch.host.core.errors import GuestLost
from hutch.host.ledger import Ledger
from hutch.host.workspace import plan, transfer
from hutch.host.workspace.listing import Listing
from hutch.host.workspace.pairs import Pair, Pairs

Left = dict[bytes, str]
"""Paths whose changes were not copied, and why."""

_ROUNDS = 4
"""A path that changes under this many copies in a row is given up on, until the next sync."""
_CUTS = 100
_PUSH_WAIT_SECONDS = 20
_LAST_PULL_SECONDS = 5
_MOST_TOLD = 10


async def _gather_all(*looks: Awaitable[None]) -> None:
    """Each is awaited to its end, so that none goes on after the turn."""
    for error in await asyncio.gather(*looks, return_exceptions=True):
        if error:
            raise error


async def _rounds(pairs: Pairs, pair: Pair, first: Listing, here: Link, there: Link, pulling: bool) -> Left:
    attached = pair.attached
    if pulling:
        await pair.look(there)
        if pair.owes_nothing():
            return {}
    conflicted = False
    for number in range(_ROUNDS):
        await _gather_all(pairs.look_at(first, here), *([pair.look(there)] if number or not pulling else []))
        await pair.load(first)
        made = await _plan(pair, first)
        conflicted = conflicted or bool(made.conflicts)  # Then both sides get both versions at once.
        left_here = await _take(pair, made.outward, here, there, attached) if conflicted or not pulling else {}
        left_there: Left = {}
        if made.homeward and (conflicted or pulling):
            async with pairs.turns[first.guest.backend_id]:
                left_there = await _take(pair, made.homeward, there, here, first)
        moved_aside = [path for path, aside in made.conflicts.items() if aside]
        if not (left_here or left_there or moved_aside):
            break
    stuck = set(made.stuck_there if pulling else made.stuck_here) - pair.stuck
    pair.stuck = pair.stuck.intersection(made.stuck_here + made.stuck_there) | stuck
    if first.staged and (pulling or not made.homeward):
        async with pairs.turns[first.guest.backend_id]:
            await here.call(actions.WORKSPACE_SWEEP, headers.Empty(), Done)
    if attached.staged and not (pulling and made.outward):
        await there.call(actions.WORKSPACE_SWEEP, headers.Empty(), Done)
    left = dict.fromkeys(moved_aside, "it keeps changing on both sides") | (left_there if pulling else left_here)
    return left | dict.fromkeys(sorted(stuck), "it cannot be read on one side, or is a special file")


async def _plan(pair: Pair, first: Listing) -> plan.Plan:
    if not pair.suspects:
        return plan.Plan()
    backend_id = pair.attached.guest.backend_id
    sides = first.versions, pair.attached.versions
    made = await asyncio.to_thread(plan.make, list(pair.suspects), *sides, pair.agreed, backend_id)
    await pair.agree(made.agreed)
    if not first.guest.gone:  # Another backend's sync may have listed it meanwhile, or its next boot.
        pair.suspects -= {path for path, version in made.agreed.items() if first.versions.get(path, ABSENT) == version}
    for path, aside in made.conflicts.items():
        kept = f"the version from {backend_id} is {_shown(aside)}" if aside else "one deleted it, and it is kept"
        pair.remarks[path] = f"conflict: {_shown(path)} changed on {first.guest.backend_id} and {backend_id}; {kept}"
    return made


async def _take(pair: Pair, steps: list[plan.Step], source: Link, target: Link, listing: Listing) -> Left:
    left: Left = {}
    for batch in transfer.batches(steps):
        skipped = await transfer.take(batch, source, target, listing.staged)
        await pair.agree({step.path: step.new for step in batch if step not in skipped})
        left |= {step.path: _printable(reason) for step, reason in skipped.items()}
    return left


def _printable(text: str) -> str:
    """A guest chose it, and it goes into a line of the host's."""
    return "".join(letter if letter.isprintable() else "?" for letter in text[:300]) + "..." * (len(text) > 300)


def _shown(path: bytes) -> str:
    return _printable(f"/workspace/{path.decode(errors='replace')}")


def _at_most(lines: list[str]) -> list[str]:
    return lines if len(lines) <= _MOST_TOLD else [*lines[:_MOST_TOLD], f"and {len(lines) - _MOST_TOLD} more"]


class Workspaces:
    def __init__(self, ledger: Ledger) -> None:
        self._pairs = PerComputer(lambda _: Pairs(ledger))

    async def push(self, computer: Computer, guest: Guest, cancelled: asyncio.Event) -> None:
        """Before a command or process starts on an attached guest. If this raises, it is not started.

        It returns as soon as `cancelled` is set, and the next sync goes on from there.
        """
        pushing, waiting = asyncio.create_task(self._push(computer, guest)), asyncio.create_task(cancelled.wait())
        try:
            await asyncio.wait([pushing, waiting], return_when=asyncio.FIRST_COMPLETED)
            if pushing.done():
                pushing.result()
        finally:
            pushing.cancel()
            waiting.cancel()

    async def _push(self, computer: Computer, guest: Guest) -> None:
        try:
            pair, left = await self._sync_through_cuts(computer, guest, pulling=False)
        except (GuestLost, TimeoutError, OutcomeUnknownError) as error:
            raise BackendUnavailableError(
                f"/workspace could not be copied to {guest.backend_id} ({str(error) or 'it is not answering'}), so "
                "nothing was run. Check that it is connected, and try again."
            ) from None
        for path, reason in left.items():
            pair.remarks[path] = f"{_shown(path)} was not copied to {guest.backend_id}: {reason}"

    async def pull(self, computer: Computer, guest: Guest) -> list[str]:
        """After a job has exited. Returns lines for the caller, such as conflicts. Raises if changes are left."""
        pair, left = await self._sync_through_cuts(computer, guest, pulling=True)
        remarks = _at_most(list(pair.remarks.values()))
        pair.remarks.clear()
        if left:
            raise ConflictError(
                "; ".join(_at_most([f"{_shown(path)} ({why})" for path, why in left.items()]) + remarks)
            )
        return remarks

    async def pull_last(self, computer: Computer, guest: Guest) -> None:
        """For what background children have written. What this leaves is fetched after the next command there."""
        pairs = self._pairs[computer]
        if not guest.attached:
            pairs.forget()
        elif guest.backend_id in pairs.by_backend:
            with contextlib.suppress(HutchError, GuestLost, TimeoutError):
                async with asyncio.timeout(_LAST_PULL_SECONDS):
                    pair, left = await self._sync_through_cuts(computer, guest, pulling=True)
                    pair.handed_back = not left

    def is_behind(self, computer: Computer, backend_id: str) -> bool:
        """Just after an attached guest was stopped: whether some of its changes may not be in the Computer."""
        pair = self._pairs[computer].by_backend.get(backend_id)
        return pair is not None and not pair.handed_back

    async def _sync_through_cuts(self, computer: Computer, guest: Guest, pulling: bool) -> tuple[Pair, Left]:
        pairs, cuts = self._pairs[computer], 0
        while True:
            there = await asyncio.wait_for(guest.reach(), None if pulling else _PUSH_WAIT_SECONDS)
            # Not by `computer.guest` if it is there: that waits for a sleep, and a sleep waits for the last pulls.
            first = computer.guests.get(computer.plan.backends[0]) or await computer.guest()
            try:
                here = await first.reach()
            except GuestLost:
                continue
            try:
                async with pairs.turns[guest.backend_id]:
                    if there.closed or here.closed:  # If for good, `pairs.of` would drop a later boot's listing.
                        raise GuestLost("the connection to the guest closed")
                    pair = pairs.of(guest)
                    return pair, await _rounds(pairs, pair, pairs.first(first), here, there, pulling)
            except GuestLost:
                cuts += 1
                if there.violation or here.violation or not (there.closed or here.closed) or cuts == _CUTS:
                    raise
