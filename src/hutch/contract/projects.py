"""Projects: Computers that are services, with the volumes that they share. They are deleted as one."""

from typing import Annotated

from msgspec import Meta

from hutch.contract.computers import ComputerInfo
from hutch.contract.operation import Operation
from hutch.contract.shape import Empty, Input, Name, Reply


class CreateProject(Input, frozen=True):
    name: Name
    origin: Annotated[str, Meta(max_length=4096, description="Such as its folder. Another's is a conflict.")] = ""
    volumes: Annotated[tuple[Name, ...], Meta(max_length=256, description="Made, and added to its own.")] = ()


class ProjectName(Input, frozen=True):
    name: Name


class DeleteProject(ProjectName, frozen=True):
    volumes: Annotated[bool, Meta(description="Delete its volumes too.")] = False


class OpenPort(Reply, frozen=True):
    target: int
    published: Annotated[int, Meta(description="On the loopback of the host's machine.")] | None
    error: Annotated[str, Meta(description="Why it is not published.")] | None = None


class ProjectMember(Reply, frozen=True):
    computer: ComputerInfo
    ports: Annotated[list[OpenPort], Meta(description="Empty while it sleeps.")]


class ProjectInfo(Reply, frozen=True):
    name: str
    origin: str
    volumes: list[str]
    services: list[ProjectMember]


class ProjectList(Reply, frozen=True):
    projects: list[ProjectInfo]


OPERATIONS = (
    Operation(
        "projects.create", CreateProject, ProjectInfo,
        "Make a project for plans to name, unless it exists. Without a lease, it then stays until it is deleted.",
        effect="repeatable", subject="host", access="unlimited", adds_to_disk=True, leased=True,
    ),
    Operation("projects.get", ProjectName, ProjectInfo, "Describe a project.", subject="host", access="unlimited"),
    Operation("projects.list", Empty, ProjectList, "List projects by name.", subject="host", access="unlimited"),
    Operation(
        "projects.delete", DeleteProject, Empty, "Delete a project's Computers, and perhaps its volumes, if it exists.",
        effect="repeatable", subject="host", destructive=True, access="unlimited",
    ),
)  # fmt: skip
