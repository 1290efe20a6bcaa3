"""`client.compose`. A file is read here, in the client. The host gets only plans, and keeps their project whole."""

import contextlib
import os
from typing import Unpack

from hutch.client.client import AsyncClient, Opening
from hutch.client.compose import loading, planning, starting
from hutch.client.compose.creating import Creation
from hutch.client.compose.loading import LoadOptions, Source
from hutch.client.compose.model import Definition
from hutch.client.compose.options import UpOptions
from hutch.client.compose.project import AsyncProject, Project
from hutch.client.face import Blocking, Face, blocking, blocking_as
from hutch.client.leases import HeldLease
from hutch.contract import projects
from hutch.contract.errors import HutchError
from hutch.contract.projects import DeleteProject, ProjectInfo, ProjectList, ProjectName
from hutch.contract.shape import Empty


def _check_keywords(options: LoadOptions, known: type) -> None:
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")


class AsyncCompose(Face):
    """A `source` is a compose file, a folder that has one, a dict in its place, or a list of those, merged in order."""

    _operations = projects.OPERATIONS

    def up(
        self, source: Source = ".", *, name: str | None = None, temporary: bool | None = None,
        **options: Unpack[UpOptions],
    ) -> Opening[AsyncProject]:  # fmt: skip
        """Start a project, or bring the one of that name up to date.

        One with no name is `temporary` by default: it goes at the end of its `with` block, or else of this process.
        With `temporary=False` and no name, it has the file's `name`, or else its folder's.
        """
        _check_keywords(options, UpOptions)
        return Opening(self._up(source, name, name is None if temporary is None else temporary, options))

    async def _up(self, source: Source, name: str | None, temporary: bool, options: UpOptions) -> AsyncProject:
        name = name or (f"tmp-{os.urandom(8).hex()}" if temporary else None)
        definition = await self._transport.waiting.offload(loading.load, source, options, name)
        name = planning.project_name(definition.name)
        held = HeldLease(self._transport) if temporary else None
        project = AsyncProject(self._transport, name, os.fsencode(definition.origin).decode(errors="replace"), held)
        project._places = {service: place for place, service in enumerate(definition.services)}
        async with held.ended_on_failure() if held else contextlib.nullcontext():
            try:
                await Creation(AsyncClient(self._transport), project, definition, options).run()
                await starting.start(project, definition, options)
            except HutchError:
                if held and project._is_recorded:  # Its lease would take it too, but only after this has returned.
                    with contextlib.suppress(HutchError):
                        await project.down()
                raise
        return project

    async def load(self, source: Source = ".", **options: Unpack[LoadOptions]) -> Definition:
        """Read and check it as `up` would, and start nothing."""
        _check_keywords(options, LoadOptions)
        return await self._transport.waiting.offload(loading.load, source, options)

    async def get(self, name: str) -> AsyncProject:
        """Open a project that exists, or raise `not_found`."""
        info = await self._call("projects.get", ProjectName(planning.project_name(name)), ProjectInfo)
        project = AsyncProject(self._transport, info.name, info.origin)
        for member in info.services:
            project._add(member.computer)
        return project

    async def down(self, name: str, *, volumes: bool = False) -> None:
        """Delete a project's Computers, and perhaps its volumes. That it has gone already is no error."""
        await self._call("projects.delete", DeleteProject(planning.project_name(name), volumes), Empty)

    async def list(self) -> list[ProjectInfo]:
        """By name. One that is down is listed for as long as it has volumes."""
        return (await self._call("projects.list", Empty(), ProjectList)).projects


class Compose(Blocking[AsyncCompose]):
    up = blocking_as(Project, AsyncCompose.up)
    load = blocking(AsyncCompose.load)
    get = blocking_as(Project, AsyncCompose.get)
    down = blocking(AsyncCompose.down)
    list = blocking(AsyncCompose.list)
