"""A process's log: in its guest while more may come, and in the ledger afterwards."""

import codecs
import contextlib
from collections.abc import AsyncGenerator
from typing import NamedTuple

from hutch.channel import actions, headers
from hutch.contract.errors import NotFoundError
from hutch.contract.processes import ProcessLogs
from hutch.contract.shape import Offset, Reply
from hutch.host.computers.guest import Guest
from hutch.host.core.errors import GuestLost
from hutch.host.jobs import runner
from hutch.host.ledger import Ledger

KEPT_BYTES = 1024 * 1024
_FETCH_BYTES = KEPT_BYTES // 2


class _Place(Reply, frozen=True):
    offset: Offset
    start: Offset
    total: Offset


class Window(NamedTuple):
    offset: int
    data: bytes
    start: int
    """The first offset that is kept."""
    total: int


async def _from_guest(guest: Guest, key: str, offset: int | None, limit: int, wait: bool) -> Window:
    """With `wait`, a guest that is out of reach is waited for."""
    call = guest.call_until_answered if wait else (await guest.link()).call
    place, data = await call(actions.JOBS_READ, headers.ReadLog(key=key, offset=offset, limit=limit), _Place)
    return Window(place.offset, data[:limit], place.start, place.total)


async def fetch(guest: Guest, key: str) -> tuple[int, bytes]:
    """The log's size and all that is kept of its end."""
    late = await _from_guest(guest, key, None, _FETCH_BYTES, wait=True)
    end = late.offset + len(late.data)
    if late.offset <= late.start:
        return end, late.data
    early = await _from_guest(guest, key, max(0, late.offset - _FETCH_BYTES), _FETCH_BYTES, wait=True)
    return end, early.data[: max(0, late.offset - early.offset)] + late.data


def _from_ledger(ledger: Ledger, key: str, offset: int | None, limit: int) -> Window:
    total, log = ledger.one("SELECT log_total, log FROM processes WHERE id = ?", key) or (0, None)
    start = total - len(log or b"")
    at = min(max(total - limit if offset is None else offset, start), total)
    return Window(at, (log or b"")[at - start : at - start + limit], start, total)


async def read(ledger: Ledger, guest: Guest | None, key: str, offset: int | None, limit: int) -> ProcessLogs:
    """`guest` is None once the ledger has all that there will be."""
    window = None
    if guest:
        try:
            window = await _from_guest(guest, key, offset, limit, wait=False)
        except (GuestLost, NotFoundError) as error:
            if isinstance(error, GuestLost) and not guest.gone:  # The ledger does not have what the guest still has.
                raise
    return _as_text(window or _from_ledger(ledger, key, offset, limit), offset, limit, growing=window is not None)


def _as_text(window: Window, asked: int | None, limit: int, growing: bool) -> ProcessLogs:
    """Whole characters only, within `limit` also when invalid bytes grow into replacement characters."""
    offset, data = window.offset, window.data
    if len(data.decode(errors="replace").encode()) > limit + 8:
        size = max(limit // 3, 4)
        offset, data = (offset + len(data) - size, data[-size:]) if asked is None else (offset, data[:size])
    if offset and offset != asked:
        skipped = next((n for n, byte in enumerate(data[:4]) if byte & 0xC0 != 0x80), 0)
        offset, data = offset + skipped, data[skipped:]
    text, used = codecs.utf_8_decode(data, "replace", not growing and offset + len(data) >= window.total)
    return ProcessLogs(text, offset, offset + used, window.total, window.start)


async def follow(ledger: Ledger, guest: Guest | None, key: str, offset: int) -> AsyncGenerator[ProcessLogs, None]:
    """From `offset` until no more will come. A follower that falls behind by more than is kept skips ahead."""
    limit = 65_536
    with contextlib.suppress(GuestLost, NotFoundError):
        if guest:
            rest, dropped = b"", 0
            async with contextlib.aclosing(runner.follow(guest, key, [offset], paces=False)) as pieces:
                async for _, at, data in pieces:
                    if at != offset + len(rest):
                        rest, dropped = b"", at
                    window = Window(at - len(rest), rest + data, dropped, at + len(data))
                    logs = _as_text(window, offset, 3 * len(window.data), growing=True)
                    offset, rest = logs.next_offset, window.data[logs.next_offset - window.offset :]
                    if logs.text:
                        yield logs
            if rest:
                yield _as_text(Window(offset, rest, dropped, offset + len(rest)), offset, limit, growing=False)
            return
    while (logs := await read(ledger, None, key, offset, limit)).next_offset > offset:
        offset = logs.next_offset
        yield logs
