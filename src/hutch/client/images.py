"""`client.images`."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence

from hutch.client import archives
from hutch.client.archives import LocalPath, OnProgress
from hutch.client.face import Blocking, Face, blocking
from hutch.contract import builds, images
from hutch.contract.builds import BuildEvent, BuildImage, CommitImage, ImagesPruned, PruneImages, UploadContext
from hutch.contract.computers import Limits
from hutch.contract.errors import HostUnavailableError, InvalidRequestError, NotFoundError
from hutch.contract.images import Image, ImageList, ImageReference, ImportImage, PullEvent, PullImage
from hutch.contract.shape import Empty

_Read = Callable[[Sequence[str]], Iterator[bytes]]


class AsyncImages(Face):
    """An `image` is a name or a digest. A fault of this machine's files is an OSError."""

    _operations = (*images.OPERATIONS, *builds.OPERATIONS)

    async def pull(
        self, reference: str, *, name: str | None = None, insecure: bool = False,
        on_progress: Callable[[PullEvent], object] | None = None,
    ) -> Image:  # fmt: skip
        """Have the host fetch an image from a registry. `insecure` allows plain HTTP and unverified TLS."""
        asked, image = PullImage(reference, name, insecure), None
        events = self._transport.stream(self._operation("images.pull"), "", asked, resume=lambda: asked)
        async with contextlib.aclosing(events):
            async for event in events:
                image = event.image
                if on_progress:
                    on_progress(event)
        if not isinstance(image, Image):
            raise HostUnavailableError("The pull ended early. Try again.")
        return image

    async def import_(
        self, path: LocalPath, *, name: str | None = None, digest: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> Image:  # fmt: skip
        """Send an OCI layout or archive, a `docker save` archive or a root tarball. It must have `digest`, if given."""
        body = await archives.body_of(self._transport, path, on_progress)
        return await self._call("images.import", ImportImage(name, digest), Image, body=body)

    async def build(
        self, path: LocalPath | None = None, *, name: str | None = None, dockerfile: LocalPath | None = None,
        text: str | None = None, build_args: Mapping[str, str] | None = None, target: str | None = None,
        no_cache: bool = False, allow: Sequence[str] | None = None, secrets: Mapping[str, str | bytes] | None = None,
        labels: Mapping[str, str] | None = None, real_users: bool = False, memory_mib: int | None = None,
        on_progress: Callable[[BuildEvent], object] | None = None,
    ) -> Image:  # fmt: skip
        """Build from the folder `path`, and its Dockerfile, or the file `dockerfile` from there, or `text`.

        RUN may reach every public host, unless `allow` lists fewer.
        """
        from hutch.client.build_context import Context

        if (text is None) == (dockerfile is None) and (text is not None or path is None):
            raise InvalidRequestError("A build needs a `path`, and at most one of `dockerfile` and `text`.")
        if isinstance(allow, str):
            raise InvalidRequestError(f"`allow` is a list of hosts, such as [{allow!r}].")
        places = [None if place is None else os.fspath(place) for place in (path, dockerfile)]
        context = await self._transport.waiting.offload(Context, places[0], text, places[1])
        hidden = {key: value.encode() if isinstance(value, str) else value for key, value in (secrets or {}).items()}
        asked = BuildImage(
            context.text, name, context.files, dict(build_args or {}), target, no_cache,
            ("*",) if allow is None else tuple(allow), hidden, dict(labels or {}), real_users, Limits(memory_mib),
        )  # fmt: skip
        return await self._build(asked, context.pieces, on_progress)

    async def _build(self, asked: BuildImage, read: _Read, on_progress: Callable[[BuildEvent], object] | None) -> Image:
        image = None
        events = self._transport.stream(self._operation("images.build"), "", asked, resume=lambda: asked)
        async with contextlib.aclosing(events):
            async for event in events:
                image = event.image
                if event.kind == "wanted":
                    await self._upload(event, read)
                elif on_progress and event.kind != "waiting":
                    on_progress(event)
        if not isinstance(image, Image):
            raise HostUnavailableError("The build ended early. Try again.")
        return image

    async def _upload(self, wanted: BuildEvent, read: _Read) -> None:
        async def body() -> AsyncIterator[bytes]:
            pieces = read(wanted.paths)
            while piece := await self._transport.waiting.offload(next, pieces, b""):
                yield piece

        with contextlib.suppress(NotFoundError):  # The build's own events say what became of it.
            await self._call("images.build.upload", UploadContext(wanted.upload), Empty, body=body)

    async def commit(
        self, computer: str | None = None, *, snapshot: str | None = None, name: str | None = None,
        changes: Sequence[str] = (),
    ) -> Image:  # fmt: skip
        """Make an image of a Computer's files, or of a snapshot's. `changes` are lines such as `ENV A=b`."""
        if (computer is None) == (snapshot is None):
            raise InvalidRequestError("A commit needs either a `computer` or a `snapshot`.")
        lines = [changes] if isinstance(changes, str) else list(changes)
        return await self._call("images.commit", CommitImage(computer, snapshot, name, lines), Image)

    async def prune(self, *, all: bool = False) -> ImagesPruned:
        """Remove the cache of builds, and unused images that have no name. With `all`, named ones too."""
        return await self._call("images.prune", PruneImages(all), ImagesPruned)

    async def export(self, image: str, path: LocalPath, *, on_progress: OnProgress | None = None) -> str:
        """Write an image as an OCI archive. Returns the image's digest, which it will have wherever it is imported."""
        digest = (await self.get(image)).digest
        pieces = self._transport.stream(self._operation("images.export"), "", ImageReference(digest))
        await archives.save(self._transport, pieces, path, on_progress)
        return digest

    async def get(self, image: str) -> Image:
        return await self._call("images.get", ImageReference(image), Image)

    async def delete(self, image: str) -> Image:
        """Remove one of its names, or by its digest all of them. Computers and snapshots that have it keep it."""
        return await self._call("images.delete", ImageReference(image), Image)

    async def list(self) -> list[Image]:
        return (await self._call("images.list", Empty(), ImageList)).images


class Images(Blocking[AsyncImages]):
    pull = blocking(AsyncImages.pull)
    import_ = blocking(AsyncImages.import_)
    build = blocking(AsyncImages.build)
    commit = blocking(AsyncImages.commit)
    prune = blocking(AsyncImages.prune)
    export = blocking(AsyncImages.export)
    get = blocking(AsyncImages.get)
    delete = blocking(AsyncImages.delete)
    list = blocking(AsyncImages.list)
