"""`files.watch`: passing on what a guest sees change, and saying when it cannot have seen everything."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

from hutch.channel import actions, headers
from hutch.contract.errors import ComputerFileNotFoundError, ComputerProcessLimitError
from hutch.contract.files import MAX_WATCHED_FOLDERS, MAX_WATCHES, FileEvent, WatchFiles, WatchKind, WatchReason
from hutch.host.computers.computer import Computer, PerComputer
from hutch.host.computers.link import Link
from hutch.host.core.errors import GuestLost
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request

_WORDS: dict[str, tuple[WatchKind, WatchReason | None]] = {
    "ready": ("ready", None),
    "created": ("created", None),
    "modified": ("modified", None),
    "removed": ("removed", None),
    "overflow": ("missed", "overflow"),
    "limit": ("missed", "limit"),
    "unreadable": ("missed", "unreadable"),
}
"""What each of the guest's means."""


def _event(link: Link, top: str, record: str) -> FileEvent:
    word, _, rest = record.partition(" ")
    if word not in _WORDS or rest[:3] not in ("d ", "f ", "d /", "f /"):
        raise link.drop("a malformed change")
    kind, reason = _WORDS[word]
    return FileEvent(kind, top.rstrip("/") + rest[2:] if rest[2:] else top, rest[0] == "d", reason)


class Watches:
    def __init__(self) -> None:
        self._open: PerComputer[set[object]] = PerComputer(lambda _: set())

    @handles("files.watch")
    async def watch(self, request: Request, computer: Computer, asked: WatchFiles) -> AsyncIterator[FileEvent]:
        if len(watches := self._open[computer]) >= MAX_WATCHES:
            raise ComputerProcessLimitError(f"{MAX_WATCHES} watches are open on this Computer. Close one first.")
        watches.add(this := object())
        try:
            async with contextlib.aclosing(_events(computer, asked)) as events:
                async for event in events:
                    yield event
        finally:
            watches.remove(this)


async def _events(computer: Computer, asked: WatchFiles) -> AsyncGenerator[FileEvent, None]:
    """It stays with one guest, so that it never wakes a Computer that was put to sleep."""
    guest, begun = await computer.guest(), False
    header = headers.Watch(path=asked.path, user=asked.user, recursive=asked.recursive, folders=MAX_WATCHED_FOLDERS)
    reason: WatchReason = "removed"
    try:
        while True:
            link = await guest.reach()
            with (
                contextlib.suppress(GuestLost),
                link.open(actions.FILES_WATCH_FOLLOW, header, patience=None) as changes,
            ):
                async for piece in changes:
                    for record in piece.decode(errors="replace").removesuffix("\0").split("\0"):
                        event = _event(link, asked.path, record)
                        cut = begun and event.kind == "ready"
                        yield FileEvent("missed", asked.path, reason="disconnected") if cut else event
                        begun = True
                break
    except (GuestLost, ComputerFileNotFoundError) as error:
        if not begun:
            raise
        if isinstance(error, GuestLost):
            reason = "stopped"
    yield FileEvent("ended", asked.path, reason=reason)
