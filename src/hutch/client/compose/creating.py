"""The first half of `up`: making a project's volumes and Computers. No service starts here."""

import contextlib
import shlex
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from hutch.client import unlinked
from hutch.client.client import AsyncClient
from hutch.client.compose import planning, values
from hutch.client.compose.images import Images
from hutch.client.compose.loading import listed
from hutch.client.compose.model import Definition, FileMount, ServiceDefinition, VolumeMount
from hutch.client.compose.options import UpOptions, about, allowed_to
from hutch.client.compose.project import AsyncProject, service_of
from hutch.client.computer import AsyncComputer
from hutch.contract.computers import ComputerInfo, Network, Plan
from hutch.contract.errors import (
    BackendUnavailableError,
    ConflictError,
    ForbiddenError,
    NotFoundError,
)
from hutch.contract.images import Image
from hutch.contract.mounts import Mount
from hutch.contract.shape import checked

_SEED = "/.seed"


class Creation:
    def __init__(self, client: AsyncClient, project: AsyncProject, definition: Definition, options: UpOptions) -> None:
        self._client, self._project, self._definition, self._options = client, project, definition, options
        self._say = options.get("on_progress") or (lambda _: None)
        self._is_temporary = project._held is not None

    def _note(self, note: str) -> None:
        self._project.notes.append(note)
        self._say(f"note: {note}")

    async def run(self) -> None:
        """A service that exists is kept if its plan is the same, and replaced if not."""
        project, definition = self._project, self._definition
        for note in definition.notes:
            self._note(note)
        images = await Images(self._client, project, definition, self._options, self._note).of_services()
        members = [] if self._is_temporary else (await project._record()).services
        existing = {service_of(member.computer).name: member.computer for member in members}
        plans = self._plans(images, existing)
        for name in sorted(existing.keys() - plans.keys() - definition.left_out):
            self._note(f"{name} is no longer in the file, and stays until the project is taken down")
        outdated = [
            name for name, plan in plans.items() if name in existing and not _is_same(existing[name].plan, plan)
        ]
        for name in outdated:
            self._say(f"{name}: replacing its Computer, since its definition has changed")
            computer = AsyncComputer(project._transport, existing[name].name)
            await computer.sleep(grace_seconds=service_of(existing[name]).stop_grace_seconds)
            await computer.delete()
        await self._make_volumes([name for name in plans if name not in existing])
        for name, plan in plans.items():
            with about(name):
                if name in existing and name not in outdated:
                    await _set_allow_list(project._add(existing[name]), plan.network.allow)
                else:
                    await self._create(definition.services[name], plan)
            project.details[name].has_way_out = definition.services[name].has_way_out
            project.details[name].extensions = definition.services[name].extensions
        for name in sorted(existing.keys() - plans.keys()):
            project._add(existing[name])
        project.extensions.update(definition.extensions)
        if faked := [name for name, each in project.details.items() if each.user and each.users == "faked"]:
            self._note(f"the user of {', '.join(faked)} is only faked here, and can do all that root can")

    def _plans(self, images: Mapping[str, Image | None], existing: Mapping[str, ComputerInfo]) -> dict[str, Plan]:
        definition, options, plans = self._definition, self._options, {}
        placed = planning.addresses(definition, [service_of(info) for info in existing.values()])
        backends = tuple(listed(options.get("backends", Plan().backends)))
        is_fixed = any(definition.networks.values())
        if len(placed) == 1 and not is_fixed and (self._is_temporary or backends[:1] != Plan().backends):
            placed = {name: {} for name in placed}  # It will never have a peer, and starts sooner with no network.
        for name, service in definition.services.items():
            if not self._is_temporary and backends[:1] == Plan().backends:
                service.mounts = planning.with_image_volumes(service, images[name])
            if not values.stop_signal(signal := planning.asked_signal(service, images[name])):
                self._note(f"{name}: it is stopped with SIGTERM, and not {signal}")
            own = allowed_to(name, options) if service.has_way_out else ()
            with about(name):
                plan = msgspec.structs.replace(
                    planning.plan_of(self._project.name, definition, service, images[name], placed),
                    network=Network(own), backends=backends, labels=dict(options.get("labels", {})),
                    real_users=options.get("real_users", False),
                )  # fmt: skip
                plans[name] = checked(plan)
        return plans

    def _volumes_of(self, name: str) -> dict[VolumeMount, str]:
        mounts = [mount for mount in self._definition.services[name].mounts if isinstance(mount, VolumeMount)]
        return {mount: planning.volume_name(self._project.name, self._definition, name, mount) for mount in mounts}

    async def _make_volumes(self, new_services: Iterable[str]) -> None:
        """As under Docker, a service that was taken down does not get its unnamed volumes back."""
        for name in () if self._is_temporary else new_services:
            for volume in [volume for mount, volume in self._volumes_of(name).items() if mount.volume is None]:
                with contextlib.suppress(NotFoundError, ConflictError):
                    await self._client.volumes.delete(volume)
        every = {volume for name in self._definition.services for volume in self._volumes_of(name).values()}
        if (own := every.difference(self._definition.external_volumes.values())) or self._is_temporary:
            await self._project._record(tuple(sorted(own)))

    async def _create(self, service: ServiceDefinition, plan: Plan) -> None:
        for mount in service.mounts:
            if isinstance(mount, FileMount) and mount.is_made and not mount.source.exists():
                with contextlib.suppress(OSError), unlinked.folder(mount.source, make=True):
                    pass  # If it cannot be made, the host will say that it is missing.
        await self._seed(
            {m.target: volume for m, volume in self._volumes_of(service.name).items() if m.is_seeded}, plan
        )
        computer = AsyncComputer(self._project._transport, planning.computer_name(self._project.name, service.name))
        try:
            info = await computer._call("computers.create", plan, ComputerInfo)
        except BackendUnavailableError as error:
            if "`limits.cpus`" not in error.message:
                raise
            raise BackendUnavailableError(
                "`cpus` takes a cgroup, which this host may not make. See `hutch doctor`, or give --ignore cpus."
            ) from None
        if info.plan.mounts != plan.mounts:  # A service that runs has put a link in place of one, since it was checked.
            await computer.delete()
            raise ForbiddenError("The source of one of its mounts has just become a link, so it was not made.")
        self._project._add(info)

    async def _seed(self, volumes: Mapping[str, str], plan: Plan) -> None:
        """Give each volume that is empty what the image has at its target, from a Computer where nothing hides that."""
        if not volumes:
            return
        mounts = [Mount(f"{_SEED}/{at}", volume=volume) for at, volume in enumerate(volumes.values())]
        async with self._client.computer(image=plan.image, mounts=mounts, real_users=plan.real_users) as seeder:
            for target, mount in zip(volumes, mounts, strict=True):
                source, into = shlex.quote(target), mount.target
                script = f'[ ! -d {source} ] || [ -n "$(ls -A {into})" ] || cp -a {source}/. {into}'
                # With a user named, faked owners are seen, and so are copied.
                events = seeder.commands.stream(script, shell="sh", whole_budget=True, user="0:0")
                (result,) = [event.result async for event in events if event.result]
                if result.status != "succeeded":
                    said = result.output.stderr.strip()[-500:] if result.output else result.status
                    raise BackendUnavailableError(f"Its image's {target} could not be copied to a new volume: {said}")


def _is_same(old: Plan, new: Plan) -> bool:
    """But for the allow list, which can be changed in place."""
    return msgspec.structs.replace(old, network=new.network) == new


async def _set_allow_list(computer: AsyncComputer, allow: Sequence[str]) -> None:
    if (await computer.network.get()).allow != list(allow):
        await computer.network.set(allow)
