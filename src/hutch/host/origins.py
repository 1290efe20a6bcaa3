"""What a Computer's files start from: finding an image or a snapshot, and keeping it while it is needed."""

import asyncio
import collections
import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from hutch.backends.backend import Spec
from hutch.contract.computers import Plan
from hutch.contract.errors import InvalidRequestError, NotFoundError
from hutch.host.request import Request

if TYPE_CHECKING:
    from hutch.host.core import Core


def image_folder(core: "Core", digest: str) -> Path:
    return core.store.images / digest.removeprefix("sha256:")


def snapshot_disk(core: "Core", snapshot_id: str) -> Path:
    """The part of a snapshot's folder that its backend fills and reads."""
    return core.store.snapshots / snapshot_id / "disk"


def short_name(name: str) -> str:
    """One spelling for `python`, `python:latest` and `docker.io/library/python:latest`."""
    if name.startswith("docker.io/") and "." not in name.split("/")[1]:
        name = name.removeprefix("docker.io/").removeprefix("library/")
    return name.removesuffix(":latest")


def find_image(core: "Core", reference: str) -> str:
    """The digest of the listed image that has this name, this digest, or a digest with these twelve or more digits."""
    digits = reference.removeprefix("sha256:")
    rows = core.ledger.read("SELECT digest FROM image_names WHERE name = ?", short_name(reference))
    if not rows and len(digits) >= 12:
        rows = core.ledger.read(
            "SELECT DISTINCT digest FROM image_names WHERE instr(digest, ?) = 1", f"sha256:{digits}"
        )
    if len(rows) != 1:
        raise NotFoundError(
            f"There is no image {reference!r}. Get it with `hutch image pull` or `hutch image import`, or see "
            "`hutch image ls`."
        )
    return str(rows[0][0])


def may_use(request: Request, snapshot: sqlite3.Row) -> bool:
    """A limited token has the snapshots of its own Computers, and none of an earlier Computer with the same name."""
    limited = request.principal.computers is not None
    return not limited or (snapshot["owner"] is not None and request.principal.sees(snapshot["computer"]))


def find_snapshot(request: Request, reference: str) -> sqlite3.Row:
    sql = "SELECT * FROM snapshots WHERE listed AND (id = ? OR name = ? OR digest = ?)"
    row = request.core.ledger.one(sql, reference, reference, reference)
    if row is None or not may_use(request, row):  # The same answer, so that it tells nothing.
        raise NotFoundError(f"There is no snapshot {reference!r}. See `hutch snapshot ls`.")
    return row


def check_backend(snapshot: sqlite3.Row, backend_id: str) -> None:
    """Any VM can start from a VM's snapshot, which holds its whole disk."""
    if snapshot["backend"].partition("-")[0] != backend_id.partition("-")[0]:
        raise InvalidRequestError(
            f"{snapshot['id']} was taken on {snapshot['backend']}, and {backend_id} cannot use its files. "
            f"Use a Computer whose `backends` start with {snapshot['backend']}."
        )


def held(core: "Core") -> "collections.Counter[str]":
    """Digests and snapshot ids that are in use, although the ledger may not say so."""
    return core.part(_new_counter)


def _new_counter(_: "Core") -> "collections.Counter[str]":
    return collections.Counter()


@contextlib.contextmanager
def holding(core: "Core", *keys: str | None) -> Iterator[None]:
    counts, mine = held(core), collections.Counter(filter(None, keys))
    counts += mine
    try:
        yield
    finally:
        counts -= mine


def resolve(request: Request, plan: Plan) -> tuple[str | None, str | None]:
    """The image digest and the snapshot id that a new Computer is pinned to. Both are held until this task ends."""
    core = request.core
    snapshot = find_snapshot(request, plan.snapshot) if plan.snapshot else None
    image, base = (snapshot["image"], snapshot["id"]) if snapshot else (None, None)
    if plan.image not in ("host", image):
        named = find_image(core, plan.image)
        if snapshot and named != image:
            raise InvalidRequestError(f"{base} has an image of its own, which is not {plan.image}. Leave `image` out.")
        image = named
    if snapshot:
        check_backend(snapshot, plan.backends[0])
    if (image or base) and (task := asyncio.current_task()):
        hold = contextlib.ExitStack()
        hold.enter_context(holding(core, image, base))
        task.add_done_callback(lambda _: hold.close())
    return image, base


def spec(
    core: "Core", name: str, plan: Plan, backend_id: str, folder: Path, image: str | None, base: str | None
) -> Spec:
    snapshot = snapshot_disk(core, base) if base and backend_id == plan.backends[0] else None
    return Spec(name, plan, folder, image_folder(core, image) if image else None, snapshot)
