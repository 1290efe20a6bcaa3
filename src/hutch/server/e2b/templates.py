"""Templates: what a sandbox starts from. A name is a build's, or else a snapshot's or an image's."""

import contextlib
import re
from collections.abc import Iterable, Sequence

import msgspec

from hutch.contract.builds import BuildImage
from hutch.contract.errors import InvalidRequestError, NotFoundError
from hutch.contract.images import Image, ImageReference
from hutch.contract.snapshots import SnapshotReference
from hutch.server.e2b.operations import Operations

DEFAULT_TAG = "default"
_WORD = "[A-Za-z0-9][A-Za-z0-9_.-]{0,127}"
BUILT_IN = ("base", "code-interpreter-v1")
"""They are the `host` image until the home has something of that name."""


class Template(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    image: str = "host"
    snapshot: str | None = None
    env: dict[str, str] = {}
    user: str = "user"
    workdir: str | None = None
    start_command: str | None = None
    ready_command: str | None = None
    cpus: int | None = None
    memory_mib: int | None = None
    build_id: str = ""
    created_at: int = 0


def split(reference: str) -> tuple[str, str]:
    name, colon, tag = reference.rpartition(":")
    return (name, tag) if colon and "/" not in tag else (reference, DEFAULT_TAG)


def _image_name(name: str, tag: str) -> str:
    """To E2B, `latest` is a tag like any other. To an image, it is the default."""
    return name if tag == DEFAULT_TAG else f"{name}:{'latest-tag' if tag == 'latest' else tag}"


def checked_name(name: str, tags: Iterable[str]) -> str:
    if name == "host" or not all(re.fullmatch(_WORD, word) for word in (name, *tags)):
        raise InvalidRequestError(
            f"{name[:200]!r} or a tag cannot name a template. Use up to 128 letters, digits and . _ - and not `host`."
        )
    return name


class Templates:
    def __init__(self, operations: Operations) -> None:
        self._operations, self._ledger = operations, operations.host.home.ledger

    def tagged(self, name: str | None = None) -> list[tuple[str, str, Template]]:
        """Every record, or those of one name, as (name, tag, template)."""
        sql = "SELECT name, tag, record FROM e2b_templates"
        rows = self._ledger.read(sql) if name is None else self._ledger.read(f"{sql} WHERE name = ?", name)
        return [(name, tag, msgspec.json.decode(record, type=Template)) for name, tag, record in rows]

    def recorded(self, reference: str) -> Template | None:
        name, tag = split(reference)
        return next((found for _, its_tag, found in self.tagged(name) if tag in (its_tag, found.build_id)), None)

    async def _digest(self, template: Template) -> str:
        image: Image = await self._operations.call("images.get", "", ImageReference(template.image))
        return image.digest

    async def find(self, reference: str) -> Template:
        if found := self.recorded(reference):
            return found if found.snapshot else msgspec.structs.replace(found, image=await self._digest(found))
        with contextlib.suppress(NotFoundError):
            snapshot = await self._operations.call("snapshots.get", "", SnapshotReference(reference))
            return Template(reference, snapshot=snapshot.id)
        with contextlib.suppress(NotFoundError):
            image = await self._operations.call("images.get", "", ImageReference(reference))
            return Template(reference, image.digest, workdir=image.working_dir)
        if reference in (*BUILT_IN, "host"):
            return Template(reference)
        raise NotFoundError(
            f"The template {reference[:200]!r} was not found. Build it, or give the name of an image or a snapshot."
        )

    async def put(self, names: Iterable[tuple[str, str]], template: Template) -> None:
        """Under each name and tag."""
        record = msgspec.json.encode(template)
        upsert = "INSERT OR REPLACE INTO e2b_templates VALUES (?, ?, ?)"
        await self._ledger.write(*[(upsert, (name, tag, record)) for name, tag in names])

    async def tag(self, template: Template, tags: Iterable[str]) -> None:
        """Each tag is a name of the build's image too, which keeps that image."""
        digest = await self._digest(template)
        for tag in tags:
            asked = BuildImage(f"FROM {digest}", name := _image_name(template.name, tag))
            async with self._operations.stream("images.build", "", asked) as events:
                async for _ in events:
                    pass
            await self.put([(template.name, tag)], msgspec.structs.replace(template, image=name))

    async def remove(self, tagged: Sequence[tuple[str, str, Template]]) -> None:
        for *_, template in tagged:
            if template.build_id:
                with contextlib.suppress(NotFoundError):
                    await self._operations.call("images.delete", "", ImageReference(template.image))
        delete = "DELETE FROM e2b_templates WHERE name = ? AND tag = ?"
        await self._ledger.write(*[(delete, (name, tag)) for name, tag, _ in tagged])

    async def delete(self, reference: str) -> None:
        """Only what was made through this protocol can be deleted through it. Its sandboxes are not affected."""
        if not (doomed := self.tagged(split(reference)[0])):
            raise NotFoundError(f"No template or snapshot {reference[:200]!r} was made through E2B's protocol.")
        snapshots = {template.snapshot for *_, template in doomed if template.snapshot}
        for snapshot in snapshots:
            with contextlib.suppress(NotFoundError):
                await self._operations.call("snapshots.delete", "", SnapshotReference(snapshot))
        doomed += [record for record in self.tagged() if record[2].snapshot in snapshots]
        await self.remove(doomed)
