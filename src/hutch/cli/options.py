"""Options and arguments that several commands share."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import click

import hutch
from hutch.contract import HutchError

F = TypeVar("F", bound=Callable[..., Any])

TAKES_A_COMMAND = {"allow_interspersed_args": False}
"""Settings for a command whose last arguments are a command for the Computer, with options of its own."""

_PLAN_OPTIONS = (
    click.option("--image", metavar="NAME", help="An imported image. Default: this machine's /usr."),
    click.option("--snapshot", metavar="ID", help="Start from a snapshot's files."),
    click.option("--backends", metavar="ID,...", help="Where it runs. The first holds the files. Default: container."),
    click.option(
        "--allow", metavar="HOST", multiple=True, help="A host that it may reach: a name, *.example.com or *."
    ),
    click.option("--secret", metavar="[VARIABLE=]NAME", multiple=True, help="A secret that it can use and not read."),
    click.option("--memory", metavar="MIB", type=int, help="A limit on memory."),
    click.option("--cpus", metavar="N", type=float, help="A limit on CPU."),
    click.option("--processes", metavar="N", type=int, help="A limit on processes."),
    click.option("--idle", metavar="SECONDS", type=int, help="Sleep after this long unused. Default: 600."),
    click.option("--label", metavar="KEY=VALUE", multiple=True, help="A label to filter by."),
    click.option("-u", "--user", metavar="USER", help="Who commands run as. It is made if the image lacks it."),
    click.option("--sudo", is_flag=True, default=None, help="That user's sudo works, with no password."),
    click.option("--real-users", is_flag=True, default=None, help="Refuse to run where users can only be faked."),
    click.option("--steps", is_flag=True, default=None, help="Record what each step does to /workspace."),
    click.option("--steps-path", metavar="PATH", multiple=True, help="Record steps, and cover this path too."),
    click.option(
        "--mount", metavar="SOURCE:TARGET[:ro]", multiple=True, help="Lend a folder, such as ./src, or a volume."
    ),
)


class Seconds(click.FloatRange):
    """click's own range lets `nan` pass."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if math.isnan(seconds := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return float(seconds)


def computer_names(context: click.Context, parameter: click.Parameter | None, typed: str) -> list[str]:
    """For the shell's completion, which neither starts a host nor waits for one."""
    try:
        with hutch.connect(start=False, retry_seconds=0) as client:
            return [computer.name for computer in client.computers() if computer.name.startswith(typed)]
    except HutchError:
        return []


user_option = click.option("-u", "--user", metavar="USER", help="A name or a uid. Default: the plan's, or else root.")
exclude_option = click.option("--exclude", metavar="GLOB", multiple=True, help="Leave out what matches, such as *.log.")
gitignore_option = click.option("--gitignore", is_flag=True, help="Leave out what git ignores.")


def plan_options(command: F) -> F:
    for option in reversed(_PLAN_OPTIONS):
        command = option(command)
    return command


def plan_of(given: dict[str, Any]) -> dict[str, Any]:
    """The plan's keys for those of `plan_options` that were given."""
    limits = {"memory_mib": given["memory"], "cpus": given["cpus"], "processes": given["processes"]}
    plan = {
        "image": given["image"],
        "snapshot": given["snapshot"],
        "backends": given["backends"] and given["backends"].split(","),
        "network": {"allow": given["allow"]} if given["allow"] else None,
        "secrets": given["secret"] or None,
        "limits": {key: value for key, value in limits.items() if value is not None} or None,
        "idle_seconds": given["idle"],
        "labels": {key: value for key, _, value in (label.partition("=") for label in given["label"])} or None,
        "user": given["user"],
        "sudo": given["sudo"] or None,
        "real_users": given["real_users"] or None,
        "steps": {"paths": given["steps_path"]} if given["steps_path"] else given["steps"] or None,
        "mounts": [_mount(text) for text in given["mount"]] or None,
    }
    return {key: value for key, value in plan.items() if value is not None}


def _mount(text: str) -> dict[str, Any]:
    """As in Docker, a SOURCE that does not look like a path names a volume."""
    source, _, target = text.rpartition(":/")
    target, _, mode = f"/{target}".partition(":")
    if not source or mode not in ("", "ro", "rw"):
        raise click.BadParameter(f"{text!r} is not SOURCE:/TARGET or SOURCE:/TARGET:ro.", param_hint="--mount")
    is_path = "/" in source or source.startswith((".", "~"))
    what = {"source": os.path.expanduser(source)} if is_path else {"volume": source}
    return what | {"target": target, "read_only": mode == "ro"}


def variables(entries: Sequence[str]) -> dict[str, str]:
    """From `--env`. A bare NAME takes its value from this environment, which keeps a secret out of the arguments."""
    found = {}
    for name, equals, value in (entry.partition("=") for entry in entries):
        if not equals and name not in os.environ:
            raise click.BadParameter(f"{name} is not set here. Set it, or write {name}=VALUE.", param_hint="--env")
        found[name] = value if equals else os.environ[name]
    return found


@contextlib.contextmanager
def base_is_optional() -> Iterator[None]:
    """An upload that could not note its base has still copied the files."""
    try:
        yield
    except HutchError as error:
        if not error.details.get("baseNotKept"):
            raise
        click.echo(f"hutch: {error.message} `hutch apply` will need --since.", err=True)


def command_text(words: Sequence[str]) -> str:
    """One argument is shell text. Several are a program and its arguments, each of which stays as it is."""
    if len(words) == 1:
        return words[0]
    import shlex

    return shlex.join(words)
