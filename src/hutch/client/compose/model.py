"""A compose file once it has been read and checked."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from hutch.contract.computers import Limits
from hutch.contract.services import ExtraHost, LinuxCapability, ServicePort, ServiceTmpfs, Ulimit

Condition = Literal["service_started", "service_healthy", "service_completed_successfully"]


class Build(NamedTuple):
    context: Path
    dockerfile: Path | None
    text: str | None
    """In place of a `dockerfile`."""
    args: dict[str, str]
    target: str | None
    no_cache: bool
    secrets: dict[str, bytes]
    labels: dict[str, str]
    is_offline: bool
    bases: dict[str, str]
    """What names in its Dockerfile stand for: an image, or `service:NAME`."""
    tags: list[str]


class InlineConfig(NamedTuple):
    content: bytes
    mode: int | None
    owner: str | None


class FileMount(NamedTuple):
    target: str
    source: Path
    read_only: bool
    is_made: bool
    """As a folder, if it is missing."""


class VolumeMount(NamedTuple):
    target: str
    volume: str | None
    """Its key in the file. None for one that is the service's alone."""
    read_only: bool = False
    is_seeded: bool = True
    """While it is empty, it gets what the image has at the target."""


class Membership(NamedTuple):
    aliases: list[str]
    address: str | None


class Dependency(NamedTuple):
    condition: Condition = "service_started"
    is_required: bool = True


@dataclass
class ServiceDefinition:
    name: str
    image: str | None = None
    build: Build | None = None
    pull: Literal["missing", "always", "never"] = "missing"
    entrypoint: list[str] | None = None
    command: list[str] | None = None
    user: str | None = None
    working_dir: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    hostname: str | None = None
    aliases: list[str] = field(default_factory=list)
    """On all of its networks."""
    links: dict[str, str] = field(default_factory=dict)
    """Other services, by the names that this one alone has for them."""
    networks: dict[str, Membership] = field(default_factory=dict)
    has_way_out: bool = False
    extra_hosts: list[ExtraHost] = field(default_factory=list)
    ports: list[ServicePort] = field(default_factory=list)
    mounts: list[FileMount | VolumeMount] = field(default_factory=list)
    tmpfs: list[ServiceTmpfs] = field(default_factory=list)
    files: dict[str, InlineConfig] = field(default_factory=dict)
    """By path."""
    is_read_only: bool = False
    dropped_capabilities: list[LinuxCapability] = field(default_factory=list)
    limits: Limits = field(default_factory=Limits)
    ulimits: dict[Ulimit, tuple[int, int]] = field(default_factory=dict)
    depends_on: dict[str, Dependency] = field(default_factory=dict)
    health_test: list[str] | None = None
    health_timing: dict[str, int] = field(default_factory=dict)
    """Those fields of a `ServiceHealthcheck` that the file gives."""
    restart: Literal["no", "on-failure", "always"] = "no"
    most_restarts: int = 0
    stop_grace_seconds: float = 10
    stop_signal: str | None = None
    has_terminal: bool = False
    has_open_stdin: bool = False
    extensions: dict[str, Any] = field(default_factory=dict)


@dataclass
class Definition:
    name: str
    """The caller's, or the file's `name`, or else its folder's."""
    origin: Path
    """The same as `folder`, unless its COMPOSE_FILE leads to another."""
    folder: Path
    services: dict[str, ServiceDefinition]
    networks: dict[str, str | None]
    """Each with its subnet, if the file gives one."""
    external_volumes: dict[str, str]
    """The home's names for them, by their keys in the file."""
    extensions: dict[str, Any]
    notes: list[str]
    left_out: set[str]
    """The file's other services, which were not asked for."""
    builders: dict[str, ServiceDefinition]
    """Those that have a `build`, even if they are left out: another may need their image."""
    reach: Callable[[str], Path]
    """Gives the real path of a file that the project may read, and raises ValueError for any other."""
