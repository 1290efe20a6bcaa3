"""Images and snapshots between a fleet's `source` and its scheduler.

A snapshot that a rollout made travels as what differs from the one that the rollout started from, in both directions.
"""

import contextlib
import tempfile
from typing import Any, NamedTuple

import hutch
from hutch import contract
from hutch.fleet._file_store import Ask, Kind, Sent, download, upload
from hutch.fleet._packing import Returned
from hutch.fleet._rollouts import Plan


class Start(NamedTuple):
    """What a plan's Computers start from."""

    snapshot: str | None
    """Its id on the source."""
    needs: list[Sent]
    """What a worker must import, in order."""


class Shipping:
    def __init__(self, source: hutch.Client, ask: Ask) -> None:
        self._source, self._ask = source, ask
        self._sent: dict[str, list[Sent]] = {}
        """For each image's digest or snapshot's id that was uploaded, the files that a worker needs for it."""
        self._starts: dict[str, Start] = {}
        """Of the rollout that made each snapshot."""

    def send(self, plan: Plan) -> tuple[Plan, Start]:
        """Upload the plan's image and snapshot, and return a plan that names them by digest."""
        plan, needs, snapshot_id = plan.copy(), [], None
        if (image := plan.get("image", "host")) != "host":
            if (digest := self._source.images.get(image).digest) not in self._sent:
                self._sent[digest] = [self._upload("images", digest)]
            needs += self._sent[digest]
            plan["image"] = needs[-1][1]
        if snapshot := plan.get("snapshot"):
            if (snapshot_id := self._source.snapshots.get(snapshot).id) not in self._sent:
                self._sent[snapshot_id] = self._upload_snapshot(snapshot_id)
            needs += self._sent[snapshot_id]
            plan["snapshot"] = needs[-1][1]
        return plan, Start(snapshot_id, list(dict.fromkeys(needs)))

    def _upload_snapshot(self, snapshot_id: str) -> list[Sent]:
        if start := self._starts.get(snapshot_id):
            with contextlib.suppress(contract.NotFoundError):  # Its base has been deleted.
                return [*start.needs, self._upload("snapshots", snapshot_id, base=start.snapshot, with_image=False)]
        return [self._upload("snapshots", snapshot_id)]

    def _upload(self, kind: Kind, reference: str, **options: Any) -> Sent:
        with tempfile.TemporaryDirectory(prefix="hutch-fleet-") as folder:
            digest = getattr(self._source, kind).export(reference, f"{folder}/export", **options)
            upload(self._ask, digest, f"{folder}/export")
        return kind, digest

    def receive(self, returned: Returned, start: Start) -> contract.Snapshot:
        """Store a rollout's snapshot on the source. It keeps its id and its name."""
        with tempfile.TemporaryDirectory(prefix="hutch-fleet-") as folder:
            download(self._ask, key := f"{returned.id} {returned.digest}", f"{folder}/export")
            self._ask("remove", digest=key)
            stored = self._source.snapshots.import_(f"{folder}/export", name=returned.name, digest=returned.digest)
        self._starts[stored.id] = start
        return stored
