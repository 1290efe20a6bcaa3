"""A task's Docker environment, be it an image, a Dockerfile or a compose file, as a compose project."""

import contextlib
import ipaddress
import os
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from hutch.contract import HutchError
from hutch.host.network.policy import Policy
from hutch.integrations import _users

_FOR_FLAGS = {"give --ignore ": "set HUTCH_EVAL_IGNORE=", "give it as --allow-path": "add it to HUTCH_EVAL_ALLOW_PATHS"}


def _split(value: object) -> object:
    """A variable or a command line gives a list as one text."""
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _from_variable(name: str, default: str, description: str) -> Any:
    return Field(
        default_factory=lambda: os.environ.get(f"HUTCH_EVAL_{name}", default), validate_default=True,
        description=description,
    )  # fmt: skip


_List = Annotated[list[str], BeforeValidator(_split)]


def _network(entry: str) -> Any:
    try:
        return ipaddress.ip_network(entry, strict=False)
    except ValueError:
        return None


class ProjectOptions(BaseModel):
    """What the person who runs a task decides. Each default comes from a variable, since Inspect takes no options."""

    allow: _List = _from_variable("ALLOW", "*", "The hosts that builds reach, and services that have the internet.")
    allow_paths: _List = _from_variable("ALLOW_PATHS", "", "Folders that a compose file may use, beside its own.")
    backend: str = _from_variable("BACKEND", "container", "`container`, or `vm-dev` for a task of one service.")
    ignore: _List = _from_variable("IGNORE", "", "Compose keys to go on without, such as `cpus`.")
    fake_users: bool = Field(default_factory=_users.faking_is_allowed, description="Go on where users are faked.")

    def for_loading(self, paths: Iterable[str | os.PathLike[str]] = (), ignore: Iterable[str] = ()) -> dict[str, Any]:
        """Keywords for `compose.load`, with the adapter's own additions."""
        return {"allow_paths": [*self.allow_paths, *paths], "ignore": [*self.ignore, *ignore]}

    def for_starting(self, paths: Iterable[str | os.PathLike[str]] = (), ignore: Iterable[str] = ()) -> dict[str, Any]:
        """The same for `compose.up`."""
        starting = {"allow": self.allow, "build_allow": self.allow, "backends": [self.backend]}
        return self.for_loading(paths, ignore) | starting

    def narrowed_to(self, hosts: Iterable[str]) -> list[str]:
        """A task's own allow list. It may be a stranger's, so it gets nothing that `allow` does not give."""
        kept, ceiling = [], Policy(self.allow)
        for host in hosts:
            network = _network(host)
            if network and not network.prefixlen:
                kept += self.allow
            elif host == "localhost" or (network and network.is_loopback):
                continue  # The task means its own. On an allow list, it would be the host's machine.
            elif ceiling.covers(host) and (ceiling.lists(host) or not host.endswith("hutch.internal")):
                kept.append(host)
            else:
                raise ValueError(f"The task asks to reach {host}. To let it, add that to HUTCH_EVAL_ALLOW.")
        return kept and list(dict.fromkeys([*kept, *(entry for entry in self.allow if entry.startswith("!"))]))

    def refuses_users(self, project: Any, service: str) -> bool:
        return not self.fake_users and project.details[service].users == "faked"

    async def check_users(self, project: Any, service: str) -> None:
        """Refuse a project whose agent, in `service`, would meet faked users."""
        if self.refuses_users(project, service):
            _users.refuse(project.details[service].user)
            await _users.refuse_added_accounts(project.services[service])


@contextlib.contextmanager
def advising_variables() -> Iterator[None]:
    """An error advises the flags of `hutch compose`, which a framework's command line does not have."""
    try:
        yield
    except HutchError as error:
        for flag, variable in _FOR_FLAGS.items():
            error.message = error.message.replace(flag, variable)
        error.args = (error.message,)
        raise


def literal(value: Any) -> Any:
    """Part of a compose file in which `$` is no variable."""
    if isinstance(value, dict):
        return {key: literal(each) for key, each in value.items()}
    if isinstance(value, list):
        return [literal(each) for each in value]
    return value.replace("$", "$$") if isinstance(value, str) else value
