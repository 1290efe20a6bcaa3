"""What one guest says that its workspace holds. A guest that says something impossible is dropped."""

import asyncio
import re
from typing import Annotated

from msgspec import Meta

from hutch.channel import actions, headers, versions
from hutch.contract.errors import BackendUnavailableError
from hutch.contract.shape import Offset, Reply
from hutch.host.computers.exchange import Exchange
from hutch.host.computers.guest import Guest
from hutch.host.computers.link import Link
from hutch.host.ledger import Ledger

_SCAN_SECONDS = 1800
"""A boot's first scan reads every file. Meanwhile the guest gives signs of life."""
_VERSION = re.compile(rb"f[0-7]{3} (?:0|[1-9]\d{0,14}) [0-9a-f]{64}|d[0-7]{3}|l[^\0]{1,4095}|[?!]|")
_OUTSIDE = re.compile(rb"(?:\A|/)\.{0,2}(?:/|\Z)|\A" + re.escape(versions.STAGED))
_RECALL = "SELECT known FROM large_files WHERE computer = ? AND backend = ?"
_LONGEST_PATH = versions.MAX_PATH_BYTES + 256


class _Scanned(Reply, frozen=True):
    token: Annotated[str, Meta(max_length=64)]
    whole: bool
    staged: Annotated[dict[str, Offset], Meta(max_length=64)]
    known: Annotated[str, Meta(max_length=64)] = ""
    """Names what the guest knows of its large files. If that is new, it is the result's body."""


class Listing:
    def __init__(self, ledger: Ledger, guest: Guest) -> None:
        self._ledger, self.guest = ledger, guest
        self.versions: dict[bytes, bytes] = {}
        self.staged: dict[str, int] = {}
        """How much of each large file, by digest, arrived before a cut."""
        self._token = self._known = ""
        self._bytes = 0

    async def refresh(self, link: Link) -> set[bytes]:
        """Ask what has changed, and return those paths. Unless the whole answer is sound, nothing of it is kept."""
        ledger, key = self._ledger, (self.guest.computer_id, self.guest.backend_id)
        row = None if self._token else ledger.one(_RECALL, *key)
        header = headers.ScanWorkspace(token=self._token, known=self._known)
        recalled, patience = row[0] if row else b"", self.guest.backend.patience
        with link.open(actions.WORKSPACE_SCAN, header, recalled, patience=patience) as scan:
            try:
                async with asyncio.timeout(_SCAN_SECONDS):
                    changes = await _read(link, scan)
                    scanned, known = await scan.result(_Scanned)
            except TimeoutError:  # The guest reads on, so the next try has less to do.
                raise BackendUnavailableError(
                    f"{self.guest.backend_id} is still reading /workspace. Try again, or move large files to HOME."
                ) from None
        if 0 < len(known) <= versions.MAX_KNOWN_BYTES:
            await ledger.write(("INSERT OR REPLACE INTO large_files VALUES (?, ?, ?)", (*key, known)))
        if scanned.whole:
            changes = dict.fromkeys(self.versions, versions.ABSENT) | changes
        if changes:
            if not (changed := await asyncio.to_thread(self._changed, changes)):
                raise link.drop("a listing that is too long, or has a path under something that is no folder")
            self.versions, self._bytes = changed
        self._token, self._known, self.staged = scanned.token, scanned.known, scanned.staged
        return set(changes)

    def _changed(self, changes: dict[bytes, bytes]) -> tuple[dict[bytes, bytes], int] | None:
        after, size = self.versions.copy(), self._bytes
        for path, version in changes.items():
            if old := after.pop(path, None):
                size -= len(path) + len(old)
            if version:
                after[path] = version
                size += len(path) + len(version)
        parents = {path.rpartition(b"/")[0] for path, version in changes.items() if version} - {b""}
        is_a_tree = all(versions.is_folder(after.get(parent, b"")) for parent in parents)
        fits = len(after) <= versions.MAX_PATHS and size <= 2 * versions.MAX_LISTING_BYTES
        return (after, size) if is_a_tree and fits else None


async def _read(link: Link, scan: Exchange) -> dict[bytes, bytes]:
    changes: dict[bytes, bytes] = {}
    rest, size, count = b"", 0, 0
    async for piece in scan:
        fields = (rest + piece).split(b"\0")
        whole = (len(fields) - 1) // 2 * 2
        rest = b"\0".join(fields[whole:])
        size, count = size + len(piece), count + whole // 2
        if size > versions.MAX_LISTING_BYTES or count > 2 * versions.MAX_PATHS or len(rest) > 3 * _LONGEST_PATH:
            raise link.drop("a listing that does not end")
        for path, version in zip(fields[0:whole:2], fields[1:whole:2], strict=True):
            if len(path) > _LONGEST_PATH or _OUTSIDE.search(path):
                raise link.drop("a path outside the workspace")
            if not _VERSION.fullmatch(version):
                raise link.drop("a malformed listing")
            changes[path] = version
        await asyncio.sleep(0)  # Other Computers get their turn between pieces.
    if rest:
        raise link.drop("a malformed listing")
    return changes
