"""Making, describing and deleting projects. A deletion is recorded first, so that the next host can finish it."""

import asyncio
import contextlib
import sqlite3
from collections.abc import AsyncIterator
from typing import Literal

import msgspec

from hutch.backends import shortages
from hutch.contract.computers import Plan
from hutch.contract.errors import ConflictError, DiskFullError, InvalidRequestError, NotFoundError, OutcomeUnknownError
from hutch.contract.mounts import VolumeName
from hutch.contract.projects import CreateProject, DeleteProject, ProjectInfo, ProjectList, ProjectMember, ProjectName
from hutch.contract.services import MAX_SERVICES, Service
from hutch.contract.shape import Empty, Name
from hutch.host.computers.computer import Computer
from hutch.host.computers.registry import Computers
from hutch.host.core.handlers import handles
from hutch.host.core.leases import own
from hutch.host.core.locks import Locks
from hutch.host.core.request import OWNER, Request
from hutch.host.core.tasks import Tasks
from hutch.host.ledger import Ledger
from hutch.host.projects.members import members_of
from hutch.host.projects.publishing import PublishedPorts
from hutch.host.storage.volumes import Volumes


def _volumes_of(row: sqlite3.Row) -> list[str]:
    return msgspec.json.decode(row["volumes"], type=list[Name])


def _addresses_of(service: Service) -> set[tuple[str, str]]:
    return {(network.name, network.address.partition("/")[0]) for network in service.networks}


def _no_such_project(name: str) -> NotFoundError:
    return NotFoundError(f"There is no project {name}. See `hutch compose ls`.")


class Projects:
    def __init__(
        self, ledger: Ledger, tasks: Tasks, computers: Computers, volumes: Volumes, ports: PublishedPorts
    ) -> None:
        self._ledger, self._tasks, self._computers = ledger, tasks, computers
        self._volumes, self._ports = volumes, ports
        self._locks = Locks()
        """Take one before the lock of a Computer's name."""

    def _row(self, name: str) -> sqlite3.Row | None:
        return self._ledger.one("SELECT * FROM projects WHERE name = ?", name)

    def _describe(self, row: sqlite3.Row | None, name: str) -> ProjectInfo:
        if row is None:
            raise _no_such_project(name)
        members = [ProjectMember(each.info(), self._ports.of(each)) for each, _ in members_of(self._computers, name)]
        return ProjectInfo(name, row["origin"], _volumes_of(row), members)

    @contextlib.asynccontextmanager
    async def admitting(self, request: Request, plan: Plan) -> AsyncIterator[None]:
        """Around the creation of a Computer. If it is a service, its project has a place for it throughout."""
        if (
            not (service := plan.service) or request.principal.computers is not None
        ):  # A limited token is refused later.
            yield
            return
        async with self._locks[service.project]:
            if not (row := self._row(service.project)) or row["deleting"]:
                raise _no_such_project(service.project)
            others = [
                other for each, other in members_of(self._computers, service.project) if each.name != request.name
            ]
            if len(others) >= MAX_SERVICES:
                raise InvalidRequestError(f"A project has at most {MAX_SERVICES} services.")
            for other in others:
                if other.name == service.name or _addresses_of(other) & _addresses_of(service):
                    raise ConflictError(f"The service {other.name} of {service.project} has that name or address.")
            yield

    @handles("projects.create", accepts_itself=True)
    async def create(self, request: Request, asked: CreateProject) -> ProjectInfo:
        async with self._locks[asked.name]:
            await self._finish_deletion(asked.name)
            if row := self._row(asked.name):
                self._check_is_same(request, row, asked)
            await request.accept()
            volumes = msgspec.json.encode(sorted({*asked.volumes, *(_volumes_of(row) if row else ())}))
            await self._ledger.write(
                ("INSERT OR IGNORE INTO projects VALUES (?, ?, ?, NULL)", (asked.name, asked.origin, volumes)),
                ("UPDATE projects SET volumes = ?, deleting = NULL WHERE name = ?", (volumes, asked.name)),
                ("DELETE FROM owned WHERE project = ?", (asked.name,)),
                *own(request.lease, "project", asked.name),
            )
            for name in asked.volumes:
                await self._volumes.create(request, VolumeName(name))
            return self._describe(self._row(asked.name), asked.name)

    def _check_is_same(self, request: Request, row: sqlite3.Row, asked: CreateProject) -> None:
        if row["origin"] != asked.origin:
            raise ConflictError(
                f"The project {asked.name} exists, and was made from {row['origin'] or 'elsewhere'}. Choose another "
                f"name, or remove it with `hutch compose down -v -p {asked.name}`."
            )
        is_owned = "SELECT 1 FROM owned WHERE project = ? AND lease = ?"
        if request.lease and not self._ledger.one(is_owned, asked.name, request.lease.id):
            raise ConflictError(f"The project {asked.name} exists, so a temporary one cannot have its name.")

    @handles("projects.get")
    async def get(self, request: Request, asked: ProjectName) -> ProjectInfo:
        return self._describe(self._row(asked.name), asked.name)

    @handles("projects.list")
    async def list_projects(self, request: Request, _: Empty) -> ProjectList:
        rows = self._ledger.read("SELECT * FROM projects ORDER BY name")
        return ProjectList([self._describe(row, row["name"]) for row in rows])

    @handles("projects.delete")
    async def delete(self, request: Request, asked: DeleteProject) -> Empty:
        await self.delete_by_name(asked.name, "all" if asked.volumes else "services")
        return Empty()

    async def delete_by_name(self, name: str, what: Literal["services", "all"] = "all") -> None:
        async with self._locks[name]:
            mark = "UPDATE projects SET deleting = ? WHERE name = ? AND deleting IS NOT 'all'"
            await self._ledger.write((mark, (what, name)))
            try:
                await self._finish_deletion(name)
            except (DiskFullError, OSError) as error:  # `disk_full` would say that nothing was changed.
                if isinstance(error, OSError) and not shortages.is_disk_full(error):
                    raise
                raise OutcomeUnknownError(
                    f"The disk filled up while the project {name} was being deleted. Free some space and delete it "
                    "again, or the host's next start will finish that."
                ) from None

    async def finish_deletions(self) -> None:
        for (name,) in self._ledger.read("SELECT name FROM projects WHERE deleting IS NOT NULL"):
            async with self._locks[name]:
                await self._finish_deletion(name)

    async def free_volumes_of(self, computer: Computer) -> None:
        """It has been deleted, and may have been all that kept a deleted project's volume."""
        if computer.plan.mounts and not computer.plan.service:
            self._tasks.spawn(self.finish_deletions())

    async def _finish_deletion(self, name: str) -> None:
        """For a holder of the lock. The record stays for as long as the project has a volume."""
        if not (row := self._row(name)) or not row["deleting"]:
            return
        with_volumes = row["deleting"] == "all"

        async def remove(computer: Computer, service: Service) -> None:
            if any(mount.source or not with_volumes for mount in computer.plan.mounts):  # What it saves will last.
                await computer.sleep(service.stop_grace_seconds)
            await self._computers.delete(computer)

        await asyncio.gather(*[remove(*member) for member in members_of(self._computers, name)])
        if left := [volume for volume in _volumes_of(row) if not (with_volumes and await self._delete_volume(volume))]:
            values = msgspec.json.encode(left), "all" if with_volumes else None, name
            await self._ledger.write(("UPDATE projects SET volumes = ?, deleting = ? WHERE name = ?", values))
        else:
            await self._ledger.write(("DELETE FROM projects WHERE name = ?", (name,)))

    async def _delete_volume(self, name: str) -> bool:
        """False if a Computer outside the project mounts it, as a service's fork does."""
        try:
            with contextlib.suppress(NotFoundError):
                await self._volumes.delete(Request(OWNER), VolumeName(name))
        except ConflictError:
            return False
        return True
