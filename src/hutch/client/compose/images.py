"""The images of a project's services: found, pulled or built.

A build never takes its `image` name in the home, where it could stand in for an image that others trust. That name
means it only to the project's other services and Dockerfiles.
"""

import contextlib
from collections.abc import Callable

from hutch.client.client import AsyncClient
from hutch.client.compose import planning
from hutch.client.compose.loading import listed
from hutch.client.compose.model import Definition, ServiceDefinition
from hutch.client.compose.options import UpOptions, about, allowed_to
from hutch.client.compose.project import AsyncProject
from hutch.contract.builds import BuildEvent, BuildImage
from hutch.contract.errors import InvalidRequestError, NotFoundError
from hutch.contract.images import Image, short_name


class Images:
    def __init__(
        self, client: AsyncClient, project: AsyncProject, definition: Definition, options: UpOptions,
        note: Callable[[str], None],
    ) -> None:  # fmt: skip
        self._client, self._project, self._definition, self._options = client, project, definition, options
        self._note, self._say = note, options.get("on_progress") or (lambda _: None)
        self._built: dict[str, Image | None] = {}
        """By service. None while its bases are built."""
        self._builders: dict[str, str] = {}
        """The service that builds each name."""
        for name, service in definition.builders.items():
            assert service.build
            for reference in (service.image or f"{definition.name}-{name}", *service.build.tags):
                if name in definition.services or short_name(reference) not in self._builders:
                    self._builders[short_name(reference)] = name

    async def of_services(self) -> dict[str, Image | None]:
        """None stands for `host`."""
        found: dict[str, Image | None] = {}
        pulled: dict[str, Image | None] = {"host": None}
        for name, service in self._definition.services.items():
            reference = short_name(service.image or "")
            with about(name):
                if builder := name if service.build else self._builders.get(reference):
                    found[name] = await self._built_by(builder)
                    continue
                if reference not in pulled:
                    pulled[reference] = await self._pull(service)
                found[name] = pulled[reference]
        return found

    async def _built_by(self, service: str) -> Image:
        if service not in self._built:
            self._built[service] = None
            try:
                self._built[service] = await self._build(self._definition.builders[service])
            except OSError as error:
                raise InvalidRequestError(f"{error.filename} cannot be read: {error.strerror}.") from None
        if not (image := self._built[service]):
            raise InvalidRequestError(f"The build of {service} needs its own image.")
        return image

    async def _build(self, service: ServiceDefinition) -> Image:
        from hutch.client.build_context import Context  # Its parser is slow to import.

        def show(event: BuildEvent) -> None:
            if event.kind == "warning":
                self._note(f"{service.name}: {event.text}")
            elif event.kind in ("step", "output"):
                for line in event.text.splitlines():
                    self._say(f"{service.name}: {line}{' (cached)' * event.cached}")

        build, options, project, bases = service.build, self._options, self._project, {}
        assert build
        context = await project._transport.waiting.offload(
            Context, str(build.context), build.text, build.dockerfile and str(build.dockerfile), self._definition.reach
        )
        for reference in context.images(build.args):
            given = build.bases.get(reference) or build.bases.get(short_name(reference), "")
            if given.startswith("docker-image://"):
                bases[reference] = given.removeprefix("docker-image://")
                continue
            builder = given.removeprefix("service:") or self._builders.get(short_name(reference))
            if builder in self._definition.builders and builder != service.name:
                with about(builder):
                    bases[reference] = (await self._built_by(builder)).digest
        allow = allowed_to(service.name, options) if (own := options.get("build_allow")) is None else listed(own)
        asked = BuildImage(
            context.text, None if project._held else f"compose/{planning.computer_name(project.name, service.name)}",
            context.files, build.args, build.target, build.no_cache or options.get("no_cache", False),
            () if build.is_offline else tuple(allow), build.secrets, build.labels, options.get("real_users", False),
            bases=bases,
        )  # fmt: skip
        return await self._client.images._build(asked, context.pieces, show)

    async def _pull(self, service: ServiceDefinition) -> Image:
        assert service.image
        if service.pull != "always":
            with contextlib.suppress(*() if service.pull == "never" else (NotFoundError,)):
                return await self._client.images.get(service.image)
        self._say(f"{service.name}: pulling {service.image}")
        return await self._client.images.pull(service.image)
