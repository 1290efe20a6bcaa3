"""What a plan says about a Computer that is a service of a project. `client.compose.up` fills it in."""

from typing import Annotated, Literal, get_args

from msgspec import Meta

from hutch.contract.shape import CommandText, Input, Name, Path, Port, whole

MAX_SERVICES = 32
"""In one project."""
HOST_GATEWAY = "host-gateway"

HostName = Annotated[str, Meta(pattern=whole("[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}"))]
Ulimit = Literal["core", "memlock", "msgqueue", "nofile", "sigpending", "stack"]
"""They hold for the guest too, so those that could end it are left out."""
StopSignal = Literal["SIGHUP", "SIGINT", "SIGQUIT", "SIGKILL", "SIGUSR1", "SIGUSR2", "SIGTERM", "SIGWINCH", "SIGPWR"]
LinuxCapability = Literal[
    "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "SETPCAP", "NET_BIND_SERVICE",
    "SYS_CHROOT", "SETFCAP",
]  # fmt: skip
CAPABILITIES: dict[LinuxCapability, int] = dict(
    zip(get_args(LinuxCapability), (0, 1, 3, 4, 5, 6, 7, 8, 10, 18, 31), strict=True)
)
"""Those that the root of an image has, with Linux's numbers."""
_Amount = Annotated[int, Meta(ge=0, le=2**53)]
_Bound = Annotated[int, Meta(ge=-1, le=2**53, description="-1 is unlimited.")]


class ServiceNetwork(Input, frozen=True):
    name: HostName
    address: Annotated[str, Meta(max_length=18, description="With its prefix, such as 172.28.0.2/24.")]
    names: Annotated[tuple[HostName, ...], Meta(max_length=64, description="What it is called there.")] = ()

    def __post_init__(self) -> None:
        import ipaddress  # Every command loads this module, and few need that one.

        own = ipaddress.IPv4Interface(self.address)
        is_special = own.is_loopback or own.is_multicast or own.is_reserved or not own.packed[0]
        if is_special or own.network.prefixlen not in range(8, 31):
            raise ValueError(f"{self.address} cannot be a service's address")


class ExtraHost(Input, frozen=True):
    name: HostName
    address: Annotated[str, Meta(pattern=whole(f"[0-9a-fA-F.:]{{2,45}}|{HOST_GATEWAY}"))]


class ServicePort(Input, frozen=True):
    target: Port
    published: (
        Annotated[Port, Meta(description="On the loopback of the host's machine. Default: a free one.")] | None
    ) = None


class ServiceTmpfs(Input, frozen=True):
    target: Path
    size: Annotated[_Amount, Meta(description="In bytes. 0 is the size that /run has.")] = 0
    mode: Annotated[int, Meta(ge=0, le=0o7777)] = 0o1777


class ServiceHealthcheck(Input, frozen=True):
    command: CommandText
    interval_ms: _Amount = 30_000
    timeout_ms: _Amount = 30_000
    retries: _Amount = 3
    start_period_ms: _Amount = 0
    start_interval_ms: _Amount = 5000


class Service(Input, frozen=True):
    project: Name
    name: HostName
    hostname: Annotated[str, Meta(pattern=whole("[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}"))] | None = None
    working_dir: Annotated[Path, Meta(description="Where commands start. It is made if it is missing.")] | None = None
    networks: Annotated[tuple[ServiceNetwork, ...], Meta(max_length=16)] = ()
    extra_hosts: Annotated[tuple[ExtraHost, ...], Meta(max_length=256)] = ()
    ports: Annotated[tuple[ServicePort, ...], Meta(max_length=256)] = ()
    tmpfs: Annotated[tuple[ServiceTmpfs, ...], Meta(max_length=16)] = ()
    ulimits: Annotated[dict[Ulimit, tuple[_Bound, _Bound]], Meta(description="Soft and hard.")] = {}
    stop_grace_seconds: Annotated[float, Meta(ge=0, le=600)] = 10
    stop_signal: Annotated[StopSignal, Meta(description="What a sleep sends to its `command`.")] = "SIGTERM"
    command: Annotated[CommandText, Meta(description="A record: the client starts it.")] | None = None
    health_check: Annotated[ServiceHealthcheck, Meta(description="A record: the client runs it.")] | None = None
    read_only: Annotated[bool, Meta(description="Only its mounts, /tmp, /run and /dev/shm can be written.")] = False
    cap_drop: Annotated[tuple[LinuxCapability, ...], Meta(max_length=16, description="No job has these.")] = ()

    def __post_init__(self) -> None:
        if len({network.name for network in self.networks}) < len(self.networks):
            raise ValueError("`networks` names a network twice")
