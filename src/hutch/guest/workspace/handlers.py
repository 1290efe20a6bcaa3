"""The operations of a sync: tell what has changed in the workspace, send content, and apply changes."""

from __future__ import annotations

import _thread
import os

from hutch.channel import versions
from hutch.channel.codecs import sha256
from hutch.channel.payloads import PIECE_BYTES
from hutch.guest.calls import Refused
from hutch.guest.users import acting
from hutch.guest.workspace import changes
from hutch.guest.workspace.tree import Tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from hutch.channel import headers
    from hutch.guest.calls import Call, H, Handler, Result

_HEARTBEAT_SECONDS = 2
_open: list[Call] = []
"""The calls that get heartbeats. It is not empty while one is due."""
_roots: dict[str, int] = {}
"""The workspace, open, by its path."""
_tree = Tree()
_syncing = _thread.allocate_lock()
"""An operation whose connection was cut may still be at work when the one that resumes it arrives."""


def _root(path: str) -> int:
    """The folder that this boot first synced. Another in its place would look as if every file had been deleted."""
    try:
        if path not in _roots:
            _roots[path] = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        if (status := os.fstat(_roots[path])).st_nlink and os.path.samestat(status, os.stat(path)):
            return _roots[path]
    except (FileNotFoundError, NotADirectoryError):
        pass
    advice = "Put the Computer to sleep, and if that is an attached folder, attach it again."
    raise Refused("backend_unavailable", f"The folder that was /workspace is gone, so nothing was synced. {advice}")


def _exclusive(work: Callable[[Call[H], int], Result]) -> Callable[[Call[H], int], Result]:
    def run(call: Call[H], root: int) -> Result:
        with _syncing:
            return work(call, root)

    return run


def _in_workspace(work: Callable[[Call[H], int], Result]) -> Handler[H]:
    """A threaded handler that is given the open workspace, and sends heartbeats while it works."""
    run: Handler[H] = acting.threaded_as_user(lambda call: work(call, _root(call.guest.workspace)))

    def start(call: Call[H]) -> None:
        run(call)
        if not _open:
            call.guest.loop.later(_HEARTBEAT_SECONDS, _send_heartbeats)
        _open[:] = [call, *(other for other in _open if not other.closed)]

    return start


def _send_heartbeats() -> None:
    """By these the host tells a long scan from a guest that has stopped."""
    _open[:] = [call for call in _open if not call.closed]
    for call in _open:
        call.heartbeat()
    if _open:
        _open[0].guest.loop.later(_HEARTBEAT_SECONDS, _send_heartbeats)


@_in_workspace
@_exclusive
def scan(call: Call[headers.ScanWorkspace], root: int) -> Result:
    whole = not _tree.token or call.header["token"] != _tree.token
    _tree.recall(call.body)
    changed = _tree.scan(root, call.header["token"])
    _root(call.guest.workspace)  # It may have gone during the scan.
    listing = b"".join(changed)
    if len(listing) > versions.MAX_LISTING_BYTES:
        raise Refused("backend_unavailable", "The paths in /workspace are too long to sync. Move some out of it.")
    changes.make_durable(root, changed)
    call.write(listing)
    staged = list(changes.staged(root).items())[:64]
    sizes = {name.removeprefix(versions.STAGED).decode(errors="replace"): size for name, size in staged}
    known = _tree.large_files()
    digest = sha256(known)
    header = {"token": _tree.token, "whole": whole, "staged": sizes, "known": digest}
    return header, b"" if digest == call.header["known"] else known


@_in_workspace
def send(call: Call[headers.Empty], root: int) -> Result:
    """Not exclusive: it changes nothing, and a slow reader must not hold up other backends' syncs."""
    unsent = bytearray()
    for path, offset, size in versions.unpack(call.body, 3):
        for data in changes.content(root, path, int(offset), int(size)):
            unsent += data
            if len(unsent) >= PIECE_BYTES:
                call.write(bytes(unsent[:PIECE_BYTES]))
                del unsent[:PIECE_BYTES]
    call.write(bytes(unsent))
    return {}


@_in_workspace
@_exclusive
def apply(call: Call[headers.Empty], root: int) -> Result:
    return {"skipped": list(changes.Batch(call, root, _tree).apply().items())}


@_in_workspace
@_exclusive
def sweep(call: Call[headers.Empty], root: int) -> Result:
    """Remove the parts of files that no sync will resume."""
    for name in changes.staged(root):
        os.unlink(name, dir_fd=root)
    return {}
