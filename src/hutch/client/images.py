"""`client.images`."""

import contextlib
from collections.abc import Callable

from hutch.client import archives
from hutch.client.archives import LocalPath, OnProgress
from hutch.client.face import Blocking, Face, blocking
from hutch.contract import images
from hutch.contract.errors import HostUnavailableError
from hutch.contract.images import Image, ImageList, ImageReference, ImportImage, PullEvent, PullImage
from hutch.contract.shape import Empty


class AsyncImages(Face):
    """An `image` is a name or a digest. A fault of this machine's files is an OSError."""

    _operations = images.OPERATIONS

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
    export = blocking(AsyncImages.export)
    get = blocking(AsyncImages.get)
    delete = blocking(AsyncImages.delete)
    list = blocking(AsyncImages.list)
