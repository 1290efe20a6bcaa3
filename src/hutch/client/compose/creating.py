"""The first half of `up`: getting images, and making a project's volumes and Computers. No service starts here."""

import contextlib
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import msgspec

from hutch.client.client import AsyncClient
from hutch.client.compose import planning, values
from hutch.client.compose.loading import LoadOptions, listed
from hutch.client.compose.model import Definition, FileMount, ServiceDefinition, VolumeMount
from hutch.client.compose.project import AsyncProject, service_of
from hutch.client.computer import AsyncComputer
from hutch.contract.builds import BuildEvent
from hutch.contract.computers import ComputerInfo, Network, Plan
from hutch.contract.errors import (
    BackendUnavailableError,
    ConflictError,
    ForbiddenError,
    HutchError,
    InvalidRequestError,
    NotFoundError,
)
from hutch.contract.images import Image
from hutch.contract.mounts import Mount
from hutch.contract.shape import checked

_SEED = "/.seed"


class UpOptions(LoadOptions, total=False):
    allow: Sequence[str] | Mapping[str, Sequence[str]]
    """The allow list of each service that has a way out, or one for each by name. By default, every public host."""
    build_allow: Sequence[str] | None
    no_cache: bool
    real_users: bool
    backends: Sequence[str]
    labels: Mapping[str, str]
    wait: bool
    """Until every health check has passed. It is true by default."""
    timeout_ms: int | None
    """For waiting on services. Pulls and builds do not count."""
    on_progress: Callable[[str], object] | None


@contextlib.contextmanager
def about(service: str) -> Iterator[None]:
    """Name the service in an error of the block."""
    try:
        yield
    except ValueError as error:
        raise InvalidRequestError(f"The service {service}: {error}.") from None
    except HutchError as error:
        error.message = f"The service {service}: {error.message}"
        error.args = (error.message,)
        raise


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
        images = await self._images()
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

    async def _images(self) -> dict[str, Image | None]:
        """A build never takes the `image` name in the home, where it could stand in for an image that others trust."""
        found: dict[str, Image | None] = {}
        by_reference: dict[str | None, Image | None] = {"host": None}
        for service in sorted(self._definition.services.values(), key=lambda service: not service.build):
            with about(service.name):
                if service.build or service.image not in by_reference:
                    by_reference[service.image] = await (self._build if service.build else self._pull)(service)
            found[service.name] = by_reference[service.image]
        return found

    async def _build(self, service: ServiceDefinition) -> Image:
        def show(event: BuildEvent) -> None:
            if event.kind == "warning":
                self._note(f"{service.name}: {event.text}")
            elif event.kind in ("step", "output"):
                for line in event.text.splitlines():
                    self._say(f"{service.name}: {line}")

        build, options = service.build, self._options
        assert build
        name = None if self._is_temporary else f"compose/{planning.computer_name(self._project.name, service.name)}"
        try:
            return await self._client.images.build(
                build.context, name=name, dockerfile=build.dockerfile, text=build.text, build_args=build.args,
                target=build.target, no_cache=build.no_cache or options.get("no_cache", False), secrets=build.secrets,
                allow=() if build.is_offline else options.get("build_allow"), labels=build.labels,
                real_users=options.get("real_users", False), on_progress=show,
            )  # fmt: skip
        except OSError as error:
            raise InvalidRequestError(f"{error.filename} cannot be read: {error.strerror}.") from None

    async def _pull(self, service: ServiceDefinition) -> Image:
        assert service.image
        if service.pull != "always":
            with contextlib.suppress(*() if service.pull == "never" else (NotFoundError,)):
                return await self._client.images.get(service.image)
        self._say(f"{service.name}: pulling {service.image}")
        return await self._client.images.pull(service.image)

    def _plans(self, images: Mapping[str, Image | None], existing: Mapping[str, ComputerInfo]) -> dict[str, Plan]:
        definition, options, plans = self._definition, self._options, {}
        placed = planning.addresses(definition, [service_of(info) for info in existing.values()])
        backends = tuple(listed(options.get("backends", Plan().backends)))
        is_fixed = any(network.subnet for network in definition.networks.values())
        if len(placed) == 1 and not is_fixed and (self._is_temporary or backends[:1] != Plan().backends):
            placed = {name: {} for name in placed}  # It will never have a peer, and starts sooner with no network.
        allow = options.get("allow", ("*",))
        for name, service in definition.services.items():
            if not self._is_temporary and backends[:1] == Plan().backends:
                service.mounts = planning.with_image_volumes(service, images[name])
            if not values.stop_signal(signal := planning.asked_signal(service, images[name])):
                self._note(f"{name}: it is stopped with SIGTERM, and not {signal}")
            own = listed(allow.get(name, ()) if isinstance(allow, Mapping) else allow) if service.has_way_out else ()
            with about(name):
                plan = msgspec.structs.replace(
                    planning.plan_of(self._project.name, definition, service, images[name], placed),
                    network=Network(tuple(own)), backends=backends, labels=dict(options.get("labels", {})),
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
                with contextlib.suppress(OSError):  # The host will say that it is missing.
                    mount.source.mkdir(parents=True)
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
