"""What Computers start from: finding an image or a snapshot, keeping it while it is needed, and then freeing it."""

import asyncio
import collections
import contextlib
import sqlite3
from collections.abc import Iterator

import msgspec

from hutch.backends.store import Store
from hutch.contract.computers import Plan
from hutch.contract.errors import HutchError, InvalidRequestError, NotFoundError
from hutch.contract.images import short_name
from hutch.host.computers.backends import Backends
from hutch.host.computers.computer import Computer
from hutch.host.core.request import Request
from hutch.host.ledger import Ledger

UNUSED_SNAPSHOTS = "SELECT id FROM snapshots WHERE NOT listed EXCEPT SELECT base FROM computers"
UNUSED_IMAGES = (
    "WITH RECURSIVE used (digest) AS ("
    "SELECT digest FROM image_names UNION SELECT image FROM computers UNION SELECT image FROM snapshots "
    "UNION SELECT digest FROM build_steps UNION SELECT value FROM json_each(?) "
    "UNION SELECT parent FROM images JOIN used USING (digest)"
    ") SELECT digest FROM images EXCEPT SELECT digest FROM used"
)
"""It takes a JSON list of the digests that are in use besides."""


def _may_use(request: Request, snapshot: sqlite3.Row) -> bool:
    """A limited token has the snapshots of its own Computers, and none of an earlier Computer with the same name."""
    limited = request.principal.computers is not None
    return not limited or (snapshot["owner"] is not None and request.principal.sees(snapshot["computer"]))


class Sources:
    def __init__(self, ledger: Ledger, store: Store, backends: Backends) -> None:
        self._ledger, self._store, self._backends = ledger, store, backends
        self._held: collections.Counter[str] = collections.Counter()

    def find_image(self, reference: str) -> str:
        """The digest of the listed image with this name, or whose digest starts with these twelve or more digits."""
        digits = reference.removeprefix("sha256:")
        rows = self._ledger.read("SELECT digest FROM image_names WHERE name = ?", short_name(reference))
        if not rows and len(digits) >= 12:
            rows = self._ledger.read(
                "SELECT DISTINCT digest FROM image_names WHERE instr(digest, ?) = 1", f"sha256:{digits}"
            )
        if len(rows) != 1:
            raise NotFoundError(
                f"There is no image {reference!r}. Get it with `hutch image pull` or `hutch image import`, or see "
                "`hutch image ls`."
            )
        return str(rows[0][0])

    def find_snapshot(self, request: Request, reference: str) -> sqlite3.Row:
        sql = "SELECT * FROM snapshots WHERE listed AND (id = ? OR name = ? OR digest = ?)"
        row = self._ledger.one(sql, reference, reference, reference)
        if row is None or not _may_use(request, row):  # One answer, so that a name cannot be probed.
            raise NotFoundError(f"There is no snapshot {reference!r}. See `hutch snapshot ls`.")
        return row

    def disk_format(self, backend_id: str) -> str | None:
        return self._backends[backend_id].disk_format

    def check_backend(self, snapshot: sqlite3.Row, backend_id: str) -> None:
        """Any VM can start from a VM's snapshot, which holds its whole disk."""
        if self.disk_format(snapshot["backend"]) != self.disk_format(backend_id):
            raise InvalidRequestError(
                f"{snapshot['id']} was taken on {snapshot['backend']}, and {backend_id} cannot use its files. "
                f"Use a Computer whose `backends` start with {snapshot['backend']}."
            )

    @contextlib.contextmanager
    def holding(self, *keys: str | None) -> Iterator[None]:
        """Keep images and snapshots, by digest and id, although the ledger may not say that they are in use."""
        mine = collections.Counter(filter(None, keys))
        self._held += mine
        try:
            yield
        finally:
            self._held -= mine

    def pin(self, request: Request, plan: Plan) -> tuple[str | None, str | None]:
        """The image digest and the snapshot id that a new Computer is pinned to. Both are held until this task ends."""
        snapshot = self.find_snapshot(request, plan.snapshot) if plan.snapshot else None
        image, base = (snapshot["image"], snapshot["id"]) if snapshot else (None, None)
        if plan.image not in ("host", image):
            named = self.find_image(plan.image)
            if snapshot and named != image:
                raise InvalidRequestError(
                    f"{base} has an image of its own, which is not {plan.image}. Leave `image` out."
                )
            image = named
        if snapshot:
            self.check_backend(snapshot, plan.backends[0])
        if (image or base) and (task := asyncio.current_task()):
            hold = contextlib.ExitStack()
            hold.enter_context(self.holding(image, base))
            task.add_done_callback(lambda _: hold.close())
        return image, base

    async def reclaim(self) -> None:
        """Free what nothing uses. Snapshots share files by hard links and need no other, so each can go by itself."""
        with contextlib.suppress(HutchError, OSError):  # On a full or failing disk the rows stay until the next time.
            if ids := [key for (key,) in self._ledger.read(UNUSED_SNAPSHOTS) if key not in self._held]:
                for key in ids:
                    self._store.discard(self._store.snapshots / key)
                await self._ledger.write(*[("DELETE FROM snapshots WHERE id = ?", (key,)) for key in ids])
            held = msgspec.json.encode(list(self._held)).decode()
            if digests := [key for (key,) in self._ledger.read(UNUSED_IMAGES, held)]:
                for key in digests:
                    self._store.discard(self._store.image_folder(key))
                await self._ledger.write(*[("DELETE FROM images WHERE digest = ?", (key,)) for key in digests])

    async def reclaim_after(self, computer: Computer) -> None:
        if computer.image or computer.base:
            await self.reclaim()
