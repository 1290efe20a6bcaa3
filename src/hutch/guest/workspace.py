"""The operations of a sync: tell what has changed in the workspace, send content, and apply changes."""

from __future__ import annotations

import _thread
import os

from hutch.channel import versions
from hutch.channel.codecs import sha256
from hutch.channel.payloads import CREDIT, PIECE_BYTES
from hutch.guest import workspace_changes
from hutch.guest.calls import Refused, threaded
from hutch.guest.workspace_tree import Tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from hutch.guest.calls import Call, Handler, Header

    Result = Header | tuple[Header, bytes]

_BEAT_SECONDS = 2
_open: list[Call] = []
"""Not empty while a beat is due."""
_held: list[int] = []
_tree = Tree()
_turn = _thread.allocate_lock()
"""An operation whose connection was cut may still be at work when the one that resumes it arrives."""


def _root(path: str) -> int:
    """The folder that this boot first synced. Another in its place would look as if every file had been deleted."""
    try:
        if not _held:
            _held.append(os.open(path, os.O_RDONLY | os.O_DIRECTORY))
        if (status := os.fstat(_held[0])).st_nlink and os.path.samestat(status, os.stat(path)):
            return _held[0]
    except (FileNotFoundError, NotADirectoryError):
        pass
    advice = "Put the Computer to sleep, and if that is an attached folder, attach it again."
    raise Refused("backend_unavailable", f"The folder that was /workspace is gone, so nothing was synced. {advice}")


def _in_workspace(work: Callable[[Call, int], Result]) -> Handler:
    def run(call: Call) -> Result:
        root = _root(call.agent.workspace)
        if work is send:  # It changes nothing, and a slow reader must not hold up other backends' syncs.
            return work(call, root)
        with _turn:
            return work(call, root)

    def start(call: Call) -> None:
        threaded(run)(call)
        if not _open:
            call.agent.loop.later(_BEAT_SECONDS, _show_life)
        _open[:] = [call, *(other for other in _open if not other.closed)]

    return start


def _show_life() -> None:
    """A grant of nothing, now and then, by which the host tells a long scan from a guest that has stopped."""
    _open[:] = [call for call in _open if not call.closed]
    for call in _open:
        call._piece(CREDIT + bytes(4))
    if _open:
        _open[0].agent.loop.later(_BEAT_SECONDS, _show_life)


def scan(call: Call, root: int) -> Result:
    whole = not _tree.token or call.header["token"] != _tree.token
    _tree.recall(call.body)
    changes = _tree.look(root, call.header["token"])
    _root(call.agent.workspace)  # It may have gone during the look.
    listing = b"".join(changes)
    if len(listing) > versions.MAX_LISTING_BYTES:
        raise Refused("backend_unavailable", "The paths in /workspace are too long to sync. Move some out of it.")
    workspace_changes.make_durable(root, changes)
    call.write(listing)
    staged = list(workspace_changes.staged(root).items())[:64]
    sizes = {name.removeprefix(versions.STAGED).decode(errors="replace"): size for name, size in staged}
    known = _tree.large_files()
    digest = sha256(known)
    header = {"token": _tree.token, "whole": whole, "staged": sizes, "known": digest}
    return header, b"" if digest == call.header["known"] else known


def send(call: Call, root: int) -> Result:
    unsent = bytearray()
    for path, offset, size in versions.unpack(call.body, 3):
        for data in workspace_changes.content(root, path, int(offset), int(size)):
            unsent += data
            if len(unsent) >= PIECE_BYTES:
                call.write(bytes(unsent[:PIECE_BYTES]))
                del unsent[:PIECE_BYTES]
    call.write(bytes(unsent))
    return {}


def apply(call: Call, root: int) -> Result:
    return {"skipped": list(workspace_changes.Batch(call, root, _tree).apply().items())}


def sweep(call: Call, root: int) -> Result:
    """Remove the parts of files that no sync will resume."""
    for name in workspace_changes.staged(root):
        os.unlink(name, dir_fd=root)
    return {}


HANDLERS: dict[str, Handler] = {work.__name__: _in_workspace(work) for work in (scan, send, apply, sweep)}
