"""Telling a home from a copy of it. A copy names the original's processes, and must leave them alone.

The ledger says which folder it was last opened in. Where that does not settle it, the guests' sockets do: moving a home
keeps them, while a copied socket leads nowhere.
"""

import contextlib
import errno
import socket
from pathlib import Path

import msgspec

from hutch._home import socket_address
from hutch.backends import processes
from hutch.backends.backend import Identity
from hutch.backends.store import Store
from hutch.contract.errors import HutchError
from hutch.host.ledger import Ledger, Statement

PLACE = "place"
"""The key in `meta`: the machine's boot, and the store's device and inode."""


def _is_bound(path: Path) -> bool:
    """A live socket refuses a datagram for its type, so its guest notices nothing."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe, socket_address(path) as address:
        return probe.connect_ex(address) == errno.EPROTOTYPE


async def disown_foreign_guests(ledger: Ledger, store: Store) -> None:
    """Run this before anything that adopts or ends a guest. What they were running is `unknown` here."""
    boot, status = processes.boot_id(), store.path.stat()
    here, before = f"{boot} {status.st_dev} {status.st_ino}", ledger.meta(PLACE)
    if before == here:
        return
    own_boots = {path.name.partition(".")[0] for path in store.run.iterdir() if _is_bound(path)}

    def is_foreign(identity: Identity) -> bool:
        return "process" in identity and identity["boot"] not in own_boots and processes.is_alive(identity["process"])

    for file in store.path.glob("spares/*.json"):
        with contextlib.suppress(msgspec.DecodeError):
            if is_foreign(msgspec.json.decode(file.read_bytes())):
                file.unlink()
    for file in () if own_boots else store.disks.glob("*/vm-*/qemu"):
        file.unlink()
    guests = {text: msgspec.json.decode(text) for (text,) in ledger.read("SELECT identity FROM guests")}
    if str(before).startswith(boot) or any(map(is_foreign, guests.values())):
        # Attached machines and clients go on dialling the original's port, which the copy must never take.
        forget: list[Statement] = [("DELETE FROM meta WHERE key = 'port'", ())]
        foreign = [text for text, identity in guests.items() if identity["boot"] not in own_boots]
        await ledger.write(*forget, *[("DELETE FROM guests WHERE identity = ?", (text,)) for text in foreign])
    with contextlib.suppress(HutchError):  # A host must start on a full disk.
        await ledger.set_meta(PLACE, here)
