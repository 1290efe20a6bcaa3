"""From the caller's files to a checked `Definition`. It asks no host, and changes nothing."""

import contextlib
import dataclasses
import graphlib
import ipaddress
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from hutch.client.compose import planning
from hutch.client.compose.merging import Document, Gatherer, files_in
from hutch.client.compose.model import Definition, ServiceDefinition, VolumeMount
from hutch.client.compose.reading import Reader
from hutch.client.compose.services import ServiceReader, Surroundings
from hutch.client.compose.values import mapping, shaped, switch, text, texts, within
from hutch.client.compose.variables import Variables
from hutch.contract.errors import InvalidRequestError
from hutch.contract.services import MAX_SERVICES

OneSource = str | os.PathLike[str] | Mapping[str, Any]
Source = OneSource | Sequence[OneSource]
_TOP_KEYS = ("version", "name", "services", "networks", "volumes", "configs", "secrets")
_MOST_FAULTS = 20
_NAME = "COMPOSE_PROJECT_NAME"


class LoadOptions(TypedDict, total=False):
    folder: str | os.PathLike[str] | None
    """Where relative paths start, and `.env` is. By default the first file's folder, or else the working one."""
    variables: Mapping[str, str] | None
    """For `${NAME}`, in place of this process's own."""
    env_files: Iterable[str | os.PathLike[str]]
    """In place of `.env`. Later ones override."""
    allow_paths: Iterable[str | os.PathLike[str]]
    """What the file may mount, read and build from, besides its own folder."""
    allow_volumes: Iterable[str]
    """The home's volumes that it may name."""
    ignore: Iterable[str]
    """Keys of services to go on without, such as `privileged` or `ports`."""
    profiles: Iterable[str]
    services: Iterable[str]
    """Only these, whatever their profiles, and those that they depend on."""


def listed(values: Iterable[str | os.PathLike[str]] | os.PathLike[str]) -> list[str]:
    """One text stands for itself, and not for its letters."""
    return [os.fspath(each) for each in ([values] if isinstance(values, str | os.PathLike) else values)]


class _Fence:
    """What a compose file may reach on this machine."""

    def __init__(self, places: Iterable[str | Path]) -> None:
        self._places = [Path(os.path.realpath(place)) for place in places]

    def reach(self, path: str | Path) -> Path:
        if not any(map((real := Path(os.path.realpath(path))).is_relative_to, self._places)):
            raise ValueError(f"{real} is outside the project's folder. To allow that, give it as --allow-path")
        return real


def _gather(source: Source, options: LoadOptions, name: str | None) -> tuple[str, Path, Path, Surroundings]:
    """The project's name, origin and folder, and its files as one document."""
    given = [source] if isinstance(source, str | os.PathLike | Mapping) else source
    places = [each if isinstance(each, Mapping) else Path(each).absolute() for each in given]
    paths = [each for each in places if isinstance(each, Path)]
    first = (paths[0] if paths[0].is_dir() else paths[0].parent) if paths else os.getcwd()
    origin = folder = Path(os.path.realpath(options.get("folder") or first))
    fence = _Fence([folder, *listed(options.get("allow_paths", ()))])
    gatherer, values = Gatherer(fence.reach), options.get("variables")
    variables = Variables(os.environ if values is None else values, set())
    env_files = [Path(os.path.realpath(each)) for each in listed(options.get("env_files", ()))]
    variables = variables.over_files(env_files) if env_files else gatherer.variables_in(folder, variables)
    sources: list[Path | Mapping[str, Any]] = []
    for each in places:
        if isinstance(each, Mapping):
            sources.append(each)
        elif not each.is_dir():
            sources.append(Path(os.path.realpath(each)))
        elif len(places) == 1 and (chosen := variables.values.get("COMPOSE_FILE")):
            files = [each / path for path in chosen.split(variables.values.get("COMPOSE_PATH_SEPARATOR") or ":")]
            sources += map(fence.reach, files)
            folder = folder if options.get("folder") else fence.reach(files[0].parent)
        else:  # A file that was only found in a folder may be a link to anywhere.
            sources += [fence.reach(path) if path.is_symlink() else path for path in files_in(each.resolve())]
    if not (name := name or variables.values.get(_NAME)):
        with within("name"):
            names = [text(Reader().read(each, variables, only="name").get("name")) for each in sources]
        name = next(filter(None, reversed(names)), folder.name)
    # As Docker spells it, so that it can be part of a host's or an image's name.
    spelled = re.sub("[^a-z0-9_-]", "", name.lower()).lstrip("_-") or planning.project_name(name)
    variables = Variables({**variables.values, _NAME: spelled}, variables.unset)
    document = gatherer.gather(sources, folder, variables)
    return name, origin, folder, Surroundings(document, variables, fence.reach, listed(options.get("ignore", ())))


def load(source: Source, options: LoadOptions, name: str | None = None) -> Definition:
    """Raises `invalid_request`, with every key that is at fault."""
    try:
        name, origin, folder, around = _gather(source, options, name)
        document = around.document
        if unknown := [key for key in document if key not in _TOP_KEYS and not key.startswith("x-")]:
            raise ValueError(f"Hutch reads no top-level key `{unknown[0][:100]}`. Services go under `services`")
        services = _services(around, listed(options.get("profiles", ())), listed(options.get("services", ())))
        networks = {name: _network(around, name) for each in services.values() for name in each.networks}
        external = _external_volumes(around, services, listed(options.get("allow_volumes", ())))
        builders = _builders(around, services)
    except ValueError as error:
        raise InvalidRequestError(f"{error}.") from None
    if faults := list(dict.fromkeys(around.faults)):
        lines = "".join(f"\n  {fault}." for fault in faults[:_MOST_FAULTS])
        raise InvalidRequestError(
            f"The compose file cannot be run as it is written:{lines}\n"
            "To go on without a service's key, give --ignore KEY."
        )
    unset = [f"the variable {name} is not set, so it is empty" for name in sorted(around.variables.unset)]
    extensions = {key: value for key, value in document.items() if key.startswith("x-")}
    left_out = document["services"].keys() - services.keys()
    notes = [*unset, *around.notes]
    return Definition(
        name, origin, folder, services, networks, external, extensions, notes, left_out, builders, around.reach
    )


def _services(around: Surroundings, profiles: list[str], chosen: list[str]) -> dict[str, ServiceDefinition]:
    profiles = profiles or around.variables.values.get("COMPOSE_PROFILES", "").split(",")
    declared, services = mapping(around.document.get("services")), {}
    if unknown := [name for name in chosen if name not in declared]:
        raise ValueError(f"The compose file has no service {unknown[0][:100]!r}")
    profiles_of = {}
    for name, given in declared.items():
        with within(f"services.{name}"):
            profiles_of[name] = texts(mapping(given).get("profiles"))
    active = set(profiles).union(*(profiles_of[name] for name in chosen))
    enabled = [name for name, own in profiles_of.items() if not own or active.intersection(["*", *own])]
    wanted = list(dict.fromkeys(chosen)) or enabled
    others = set(enabled).difference(wanted)
    for name in wanted:  # It grows by what its services depend on.
        if service := ServiceReader(name, around).read(declared[name]):
            services[name] = service
            wanted += [other for other in service.depends_on if other in others]
            others.difference_update(service.depends_on)
        if len(services) > MAX_SERVICES:
            raise ValueError(f"A project has at most {MAX_SERVICES} services")
    if not services:
        raise ValueError("The compose file has no service to start")
    for service in services.values():
        for name in [name for name in service.depends_on if name not in services]:
            if service.depends_on.pop(name).is_required and name not in wanted:  # Or else it is scaled to nothing.
                around.faults.append(f"services.{service.name}.depends_on: {name} is no service, or is not started")
    try:
        graphlib.TopologicalSorter({name: service.depends_on for name, service in services.items()}).prepare()
    except graphlib.CycleError as error:
        raise ValueError(f"Services depend on each other in a circle: {', '.join(error.args[1])}") from None
    return services


def _builders(around: Surroundings, services: dict[str, ServiceDefinition]) -> dict[str, ServiceDefinition]:
    """What is wrong with a service that is left out is no fault."""
    aside, found = dataclasses.replace(around, notes=[], faults=[]), {}
    for name, given in around.document["services"].items():
        keys = {key: value for key, value in mapping(given).items() if key in ("image", "build")}
        with contextlib.suppress(ValueError):
            if (service := services.get(name) or ServiceReader(name, aside).read(keys)) and service.build:
                found[name] = service
    for name in found.keys() & services.keys():
        for base in build.bases.values() if (build := found[name].build) else ():
            if base.startswith("service:") and base.removeprefix("service:") not in found:
                around.faults.append(f"services.{name}.build: {base} has no `build` that Hutch can run")
    return found


def _network(around: Surroundings, name: str) -> str | None:
    """Check it, and return its subnet."""
    with within(f"networks.{name}"):
        given = mapping(mapping(around.document.get("networks")).get(name))
        pools: list[Document] = shaped(mapping(given.get("ipam")).get("config") or [], list[dict[str, Any]])
        subnets = [ipaddress.ip_network(text(pool["subnet"]), strict=False) for pool in pools if pool.get("subnet")]
        for is_refused, reason in (
            (_is_external(given), "external: a service reaches only its own project"),
            (given.get("driver") not in (None, "bridge"), "driver: every network is a bridge"),
            (switch(given.get("enable_ipv6")), "enable_ipv6: services reach each other by IPv4"),
            (
                not switch(mapping(given.get("driver_opts")).get("com.docker.network.bridge.enable_icc", "true")),
                "driver_opts: the services on a network always reach each other",
            ),
        ):
            if is_refused:
                around.faults.append(f"networks.{name}.{reason}")
        return next((str(each) for each in subnets if each.version == 4), None)


def _is_external(given: Document) -> bool:
    return isinstance(given.get("external"), dict) or switch(given.get("external"))


def _external_volumes(
    around: Surroundings, services: dict[str, ServiceDefinition], allowed: list[str]
) -> dict[str, str]:
    found = {}
    used = {mount.volume for each in services.values() for mount in each.mounts if isinstance(mount, VolumeMount)}
    for key in sorted(filter(None, used)):
        with within(f"volumes.{key}"):
            given = around.declared("volumes", key)
            name, is_external = text(given.get("name")) or key, _is_external(given)
        if given.get("driver") not in (None, "local") or given.get("driver_opts"):
            around.faults.append(f"volumes.{key}.driver: a volume is a plain folder of the home")
        elif name in allowed and (is_external or given.get("name")):
            found[key] = name
        elif is_external:
            around.faults.append(f"volumes.{key}.external: to let it mount the volume {name}, give --allow-volume")
        elif given.get("name"):
            around.notes.append(f"the volume {name} is this project's own. To share it, give --allow-volume")
    return found
