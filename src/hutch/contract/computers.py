"""Computers, their plans, and the host that keeps them."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from hutch.contract.checks import CheckList
from hutch.contract.limits import SLEEP_GRACE_SECONDS
from hutch.contract.mounts import MAX_MOUNTS, Mount, check_targets, plain_path
from hutch.contract.operation import Operation
from hutch.contract.services import Service
from hutch.contract.shape import BackendId, Empty, GivenSecret, Input, Name, Path, Reply, User, check_env

_Label = Annotated[str, Meta(max_length=256)]
_Reference = Annotated[str, Meta(min_length=1, max_length=512)]
Users = Literal["real", "faked"]


class Limits(Input, frozen=True):
    """What a Computer may use. A limit that is given must be enforced; one that is null takes the host's default."""

    memory_mib: Annotated[int, Meta(ge=32, le=2**24)] | None = msgspec.field(default=None, name="memoryMiB")
    cpus: Annotated[float, Meta(ge=0.01, le=4096)] | None = None
    processes: Annotated[int, Meta(ge=8, le=2**22)] | None = None


class Network(Input, frozen=True):
    allow: Annotated[tuple[Annotated[str, Meta(min_length=1, max_length=261)], ...], Meta(max_length=256)] = ()


class StepOptions(Input, frozen=True):
    """What a Computer's steps cover, and how many of them are kept."""

    paths: Annotated[tuple[Path, ...], Meta(max_length=32, description="Covered as well as /workspace.")] = ()
    keep: Annotated[int, Meta(ge=1, le=1_000_000)] = 10_000
    keep_mib: Annotated[int, Meta(ge=1, le=2**24, description="Of what the kept steps have added.")] = msgspec.field(
        default=4096, name="keepMiB"
    )

    def __post_init__(self) -> None:
        for root in self._roots():
            if root.split("/")[1] in (".hutch", "dev", "proc", "run", "sys", "tmp"):
                raise ValueError(f"Steps cannot cover {root[:200]}, whose files do not last")

    def _roots(self) -> list[str]:
        return sorted({"/workspace", *map(plain_path, self.paths)})


class Plan(Input, frozen=True):
    """What a Computer is made from. It never changes."""

    _added = ("real_users", "extend_env", "mounts", "user", "sudo", "service", "secrets", "steps")
    image: _Reference = "host"
    snapshot: _Reference | None = None
    backends: Annotated[tuple[BackendId, ...], Meta(min_length=1, max_length=16)] = ("container",)
    env: dict[str, str] = {}
    limits: Limits = Limits()
    network: Network = Network()
    idle_seconds: Annotated[int, Meta(ge=1, le=2**31)] = 600
    labels: Annotated[dict[_Label, _Label], Meta(max_length=64)] = {}
    real_users: Annotated[bool, Meta(description="Refuse to run where users can only be faked.")] = False
    extend_env: Annotated[dict[str, str], Meta(description="Like `env`, but `$NAME` is the image's value.")] = {}
    mounts: Annotated[tuple[Mount, ...], Meta(max_length=MAX_MOUNTS)] = ()
    user: Annotated[User, Meta(description="For commands and files. It is made if the image lacks it.")] | None = None
    sudo: Annotated[bool, Meta(description="That user's `sudo` works, with no password.")] = False
    service: Annotated[Service, Meta(description="Its place in a project.")] | None = None
    secrets: Annotated[tuple[GivenSecret, ...], Meta(max_length=64, description="NAME, or VARIABLE=NAME.")] = ()
    steps: Annotated[bool | StepOptions, Meta(description="Record what each request does to the files.")] = False

    def __post_init__(self) -> None:
        check_env(self.env)
        check_env(self.extend_env)
        if both := self.env.keys() & self.extend_env.keys():
            raise ValueError(f"{min(both)[:64]!r} is in both `env` and `extendEnv`")
        variables = secret_variables(self)
        if both := variables.keys() & (self.env.keys() | self.extend_env.keys()):
            raise ValueError(f"{min(both)!r} is in both `secrets` and `env` or `extendEnv`")
        if len(variables) < len(self.secrets):
            raise ValueError("`secrets` names a variable twice")
        check_targets(self.mounts, [each.target for each in self.service.tmpfs] if self.service else ())
        if len(set(self.backends)) < len(self.backends):
            raise ValueError("`backends` names a backend twice")


def secret_variables(plan: Plan) -> dict[str, str]:
    """The secret's name for each variable."""
    return {entry.partition("=")[0]: entry.rpartition("=")[2] for entry in plan.secrets}


class ComputerInfo(Reply, frozen=True):
    name: str
    state: Literal["awake", "paused", "asleep"]
    plan: Plan
    created_at: int
    users: Annotated[Users, Meta(description="Faked users do not keep each other out.")] | None = None
    labels: Annotated[dict[str, str], Meta(description="The plan's, until `labels.set` replaces them.")] = {}


class SetLabels(Input, frozen=True):
    labels: Annotated[dict[_Label, _Label], Meta(max_length=64)]


class Sleep(Input, frozen=True):
    _added = ("grace_seconds",)
    grace_seconds: Annotated[float, Meta(ge=0, le=600, description="Between TERM and KILL.")] = SLEEP_GRACE_SECONDS


class ListComputers(Input, frozen=True):
    label: Annotated[str, Meta(max_length=513, description="Only those with this label: KEY or KEY=VALUE.")] = ""
    after: Annotated[Name, Meta(description="The `nextAfter` of the page before.")] | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 1000


class ComputerList(Reply, frozen=True):
    computers: list[ComputerInfo]
    next_after: str | None


class Deleted(Reply, frozen=True):
    name: str
    deleted: bool


class HostInfo(Reply, frozen=True):
    version: str
    pid: int
    url: Annotated[str, Meta(description="Where it listens for TCP.")] | None
    token: Annotated[str, Meta(description="The name of the caller's token, if that can be revoked.")] | None = None
    computers: Annotated[list[str], Meta(description="Those to which that token is limited.")] | None = None


class Stopped(Reply, frozen=True):
    pid: int


OPERATIONS = (
    Operation(
        "computers.create", Plan, ComputerInfo, "Create a Computer. Repeating it with the same plan is harmless.",
        effect="repeatable", subject="name", route="PUT /v1/computers/{name}", leased=True,
    ),
    Operation(
        "computers.list", ListComputers, ComputerList, "List Computers by name.",
        subject="host", route="GET /v1/computers",
    ),
    Operation(
        "computers.get", Empty, ComputerInfo, "Describe a Computer.",
        route="GET /v1/computers/{name}", keeps_awake=False,
    ),
    Operation(
        "computers.delete", Empty, Deleted, "Delete a Computer, with its files and history.",
        effect="repeatable", route="DELETE /v1/computers/{name}", destructive=True,
    ),
    Operation(
        "sleep", Sleep, ComputerInfo, "End a Computer's processes, with TERM and then KILL, and keep its files.",
        effect="repeatable", destructive=True,
    ),
    Operation("wake", Empty, ComputerInfo, "Start a Computer's guest now.", effect="repeatable"),
    Operation("pause", Empty, ComputerInfo, "Freeze a Computer's processes, with their memory.", effect="repeatable"),
    Operation("resume", Empty, ComputerInfo, "Let a paused Computer go on, or wake one.", effect="repeatable"),
    Operation(
        "labels.set", SetLabels, ComputerInfo, "Replace a Computer's labels.",
        effect="repeatable", access="unlimited", keeps_awake=False,
    ),
    Operation("host.get", Empty, HostInfo, "Describe the host.", subject="host", route="GET /v1/host"),
    Operation(
        "host.check", Empty, CheckList, "Try each thing that Computers can use on the host's machine.",
        subject="host", access="owner",
    ),
    Operation(
        "host.backup", Empty, bytes, "Download the whole home as one file.",
        mode="download", subject="host", access="owner",
    ),
    Operation(
        "host.stop", Empty, Stopped, "Put every Computer to sleep and end the host.",
        effect="repeatable", subject="host", destructive=True, access="unlimited",
    ),
)  # fmt: skip
