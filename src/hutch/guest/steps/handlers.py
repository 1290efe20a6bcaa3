"""The actions for steps. `channel/steps.py` has their records."""

from __future__ import annotations

import _thread
import errno
import os
import time

from hutch.channel.payloads import PIECE_BYTES
from hutch.channel.steps import Reader
from hutch.guest.calls import Refused, threaded
from hutch.guest.steps import reading, rewinding
from hutch.guest.steps.folders import Folders
from hutch.guest.steps.looking import Watcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from hutch.channel import headers
    from hutch.guest.calls import Call, Reply, Result

_turn = _thread.allocate_lock()
"""A new host may ask while the thread of an earlier one's request still runs."""
_watchers: list[Watcher] = []
"""The one, once it has been made."""


def _roots(call: Call[headers.StepRoots]) -> list[bytes]:
    return [os.fsencode(root) for root in call.header["roots"]]


def _watcher(call: Call[headers.StepRoots]) -> Watcher:
    if not _watchers:
        _watchers.append(Watcher(_roots(call)))
    return _watchers[0]


def _received(call: Call) -> Iterator[list[bytes]]:
    reader = Reader()
    while piece := call.read():
        yield from reader.feed(piece)


def _send(call: Call, records: Iterator[bytes]) -> bytes:
    """Returns the last of them, for the result's body: a few records then take no frame of their own."""
    unsent, sent_at = bytearray(), time.monotonic()
    for record in records:
        unsent += record
        if len(unsent) >= PIECE_BYTES or time.monotonic() - sent_at > 1:
            call.write(bytes(unsent))
            unsent, sent_at = bytearray(), time.monotonic()
    return bytes(unsent)


@threaded
def look(call: Call[headers.LookForSteps]) -> Result:
    with _turn:
        watcher = _watcher(call)
        rest = _send(call, watcher.look(call.header["token"]))
        return {"token": watcher.token}, rest


@threaded
def read(call: Call[headers.StepRoots]) -> Result:
    """The paths are the body, or else a stream."""
    wanted = Reader().feed(call.body) if call.body else list(_received(call))
    with _turn, Folders(_roots(call)) as folders:
        stamp = _watcher(call).stamp
        return {}, _send(
            call, (record for _, path, known in wanted for record in reading.describe(folders, path, known, stamp))
        )


@threaded
def stage(call: Call[headers.StepRoots]) -> Reply:
    with _turn:
        try:
            try:
                rewinding.stage(_roots(call), _received(call))
            except BaseException:
                rewinding.discard(_roots(call))
                raise
        except OSError as error:
            code = "disk_full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "conflict"
            raise Refused(code, f"The files could not be written ({error.strerror}), so nothing was changed.") from None
    return {}


@threaded
def apply(call: Call[headers.StepRoots]) -> Reply:
    with _turn:
        return {"failure": rewinding.apply(_roots(call))}


@threaded
def discard(call: Call[headers.StepRoots]) -> Reply:
    with _turn:
        rewinding.discard(_roots(call))
    return {}
