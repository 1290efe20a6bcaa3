"""`hutch compose`."""

import collections
import os
import shlex
import threading
from collections.abc import Callable, Iterable
from typing import Any

import click

import hutch
from hutch.cli.options import TAKES_A_COMMAND, Seconds, command_text, variables
from hutch.cli.show import json_option, print_listing
from hutch.contract import ConflictError, NotFoundError


def _remember(context: click.Context, option: click.Parameter, value: Any) -> None:
    if value:
        context.meta[f"compose.{option.name}"] = value


def _which_project(command: Callable[..., None]) -> Callable[..., None]:
    """As with Docker's, these may come before the subcommand. Here they may also follow it."""
    shared: dict[str, Any] = {"expose_value": False, "callback": _remember}
    file_help = "A compose file. Later ones override. Default: this folder's."
    name_help = "Default: the file's `name`, or its folder's."
    command = click.option("-p", "--project-name", "name", help=name_help, **shared)(command)
    env_help = "Variables for the file, in place of .env."
    command = click.option("--env-file", "env_files", multiple=True, metavar="PATH", help=env_help, **shared)(command)
    return click.option(
        "--file",
        *([] if command.__name__ == "logs" else ["-f"]),
        "files",
        multiple=True,
        metavar="PATH",
        help=file_help,
        **shared,
    )(command)


def _chosen() -> tuple[list[str], str | None]:
    meta = click.get_current_context().meta
    return list(meta.get("compose.files", ["."])), meta.get("compose.name")


def _name(client: hutch.Client) -> str:
    """Of the project that was made from this folder. The file may have been changed or broken since."""
    files, name = _chosen()
    if name:
        return name
    folder = os.path.realpath(files[0] if os.path.isdir(files[0]) else os.path.dirname(files[0]))
    found = [project.name for project in client.compose.list() if project.origin == folder]
    if len(found) > 1:
        raise click.UsageError(f"{folder} has several projects. Choose one with -p: {', '.join(found)}.")
    if not found:
        raise NotFoundError(f"No project is up from {folder}. See `hutch compose ls`.")
    return found[0]


@click.group()
@_which_project
def compose() -> None:
    """Run the services of a compose file, each as a Computer."""


@compose.command()
@_which_project
@click.argument("services", metavar="[SERVICE]...", nargs=-1)
@click.option("--allow", multiple=True, metavar="HOST", help="Let services and builds reach only these. Default: '*'.")
@click.option("--offline", is_flag=True, help="Let services reach only each other, and builds only what --allow names.")
@click.option("--allow-path", multiple=True, metavar="PATH", help="Let the file use this, outside its own folder.")
@click.option("--allow-volume", multiple=True, metavar="NAME", help="Let the file mount this volume of the home.")
@click.option("--ignore", multiple=True, metavar="KEY", help="Go on without this key of services, such as `cpus`.")
@click.option("--profile", multiple=True, metavar="NAME", help="Also start the services of this profile.")
@click.option("--real-users", is_flag=True, help="Refuse to run where users can only be faked.")
@click.option("--no-cache", is_flag=True, help="Build every step anew.")
@click.option("--wait/--no-wait", default=True, help="Wait until every health check has passed. That is the default.")
@click.option("--timeout", type=Seconds(0, 86_400), metavar="SECONDS", help="Give up waiting after this long.")
@click.option("-d", "--detach", "--build", is_flag=True, hidden=True, expose_value=False)  # It always does both.
def up(
    allow: tuple[str, ...], offline: bool, allow_path: tuple[str, ...], allow_volume: tuple[str, ...],
    ignore: tuple[str, ...], profile: tuple[str, ...], real_users: bool, no_cache: bool, wait: bool,
    timeout: float | None, services: tuple[str, ...],
) -> None:  # fmt: skip
    """Build and start the services, or bring them up to date. They go on running in the background."""
    files, name = _chosen()
    with hutch.connect() as client:
        project = client.compose.up(
            files, name=name, temporary=False, allow=() if offline else allow or ("*",), build_allow=allow or None,
            allow_paths=allow_path, allow_volumes=allow_volume, ignore=ignore, profiles=profile, real_users=real_users,
            no_cache=no_cache, wait=wait, timeout_ms=None if timeout is None else round(timeout * 1000),
            env_files=click.get_current_context().meta.get("compose.env_files", ()),
            services=services, on_progress=lambda line: click.echo(line, err=True),
        )  # fmt: skip
        click.echo(project.name)


@compose.command()
@_which_project
@json_option
def ps(as_json: bool) -> None:
    """List the services, with their Computers, health and published ports."""
    with hutch.connect() as client:
        states = sorted(client.compose.get(_name(client)).ps(), key=lambda each: each.name)
    rows = [
        (
            each.name, each.computer, each.state + ("" if each.exit_code is None else f" ({each.exit_code})"),
            each.health,
            ", ".join(f"127.0.0.1:{published}->{target}" for target, published in each.ports.items()) or None,
        )
        for each in states
    ]  # fmt: skip
    print_listing(states, as_json, ("SERVICE", "COMPUTER", "STATE", "HEALTH", "PORTS"), rows)


def _last(text: str, count: int | None) -> str:
    if count is None or not text:
        return text
    return "".join(f"{line}\n" for line in collections.deque(text.removesuffix("\n").split("\n"), count))


def _print_lines(prefix: str, pieces: Iterable[str]) -> None:
    rest = ""
    for piece in pieces:
        *lines, rest = (rest + piece).split("\n")
        click.echo("".join(f"{prefix} | {line}\n" for line in lines), nl=False)
    if rest:
        click.echo(f"{prefix} | {rest}")


@compose.command()
@_which_project
@click.argument("services", metavar="[SERVICE]...", nargs=-1)
@click.option("-f", "--follow", is_flag=True, help="Go on until they have all ended.")
@click.option("-n", "--tail", type=click.IntRange(0), metavar="LINES", help="Only the last lines of each, without -f.")
def logs(services: tuple[str, ...], follow: bool, tail: int | None) -> None:
    """Print what the services have printed."""
    if follow and tail is not None:
        raise click.UsageError("Give --follow or --tail, and not both.")
    with hutch.connect() as client:
        project = client.compose.get(_name(client))
        names = services or tuple(project.services)
        width = max(map(len, names), default=0)
        failures: list[Exception] = []

        def show(name: str) -> None:
            try:
                _print_lines(name.ljust(width), project.follow(name) if follow else [_last(project.logs(name), tail)])
            except (hutch.HutchError, OSError) as error:
                failures.append(error)

        threads = [threading.Thread(target=show, args=(name,), daemon=True) for name in names]
        for thread in threads:
            thread.start()
            if not follow:
                thread.join()
        while not failures and (running := [thread for thread in threads if thread.is_alive()]):
            running[0].join(0.2)
        if failures:
            raise failures[0]


@compose.command()
@_which_project
@click.argument("services", metavar="[SERVICE]...", nargs=-1)
def stop(services: tuple[str, ...]) -> None:
    """End the services until the next `up`, and keep their files."""
    with hutch.connect() as client:
        project = client.compose.get(_name(client))
        for name in services or project.services:
            project.stop(name)


@compose.command()
@_which_project
@click.argument("services", metavar="[SERVICE]...", nargs=-1)
def restart(services: tuple[str, ...]) -> None:
    """End the services and run their commands again. A change to the file takes `up`."""
    with hutch.connect() as client:
        project = client.compose.get(_name(client))
        for name in services or project.services:
            try:
                project.restart(name)
            except ConflictError as error:
                if services:
                    raise
                click.echo(error.message, err=True)


@compose.command("exec", context_settings=TAKES_A_COMMAND)
@_which_project
@click.option("-T", "--no-tty", "--no-TTY", "no_tty", is_flag=True, help="Give it no terminal, even if this is one.")
@click.option("-u", "--user", metavar="USER", help="Default: the service's.")
@click.option("-w", "--workdir", "cwd", metavar="PATH", help="Default: the service's.")
@click.option("-e", "--env", metavar="NAME[=VALUE]", multiple=True, help="A variable for this command.")
@click.option("-i", "-t", is_flag=True, hidden=True, expose_value=False)  # It does both if it can.
@click.argument("service")
@click.argument("command", nargs=-1, required=True)
def exec_(
    no_tty: bool, user: str | None, cwd: str | None, env: tuple[str, ...], service: str, command: tuple[str, ...]
) -> None:
    """Run a command in a service, on a terminal if this is one. It exits with the command's code."""
    from hutch.cli.run import run
    from hutch.cli.shell import shell

    with hutch.connect() as client:
        project = client.compose.get(_name(client))
    if service not in project.services:
        raise NotFoundError(f"{project.name} has no service {service!r}. It has: {', '.join(project.services)}.")
    invoke, name = click.get_current_context().invoke, project.services[service].name
    if no_tty or not (os.isatty(0) and os.isatty(1)):
        invoke(run, name=name, user=user, cwd=cwd, env=env, command=command)
    else:
        exports = [f"export {shlex.quote(f'{key}={value}')}; " for key, value in (variables(env) or {}).items()]
        invoke(shell, name=name, user=user, cwd=cwd, command=("".join([*exports, command_text(command)]),))


@compose.command()
@_which_project
@click.option("-v", "--volumes", is_flag=True, help="Delete its volumes too.")
@click.option("--remove-orphans", is_flag=True, hidden=True, expose_value=False)  # It always does.
def down(volumes: bool) -> None:
    """Stop the services, and delete their Computers."""
    with hutch.connect() as client:
        try:
            client.compose.down(_name(client), volumes=volumes)
        except NotFoundError as error:  # There is nothing to do, which a script that clears up must be able to meet.
            click.echo(error.message, err=True)


@compose.command()
@json_option
def ls(as_json: bool) -> None:
    """List projects."""
    with hutch.connect() as client:
        projects = client.compose.list()
    rows = [(each.name, len(each.services), len(each.volumes), each.origin) for each in projects]
    print_listing(projects, as_json, ("NAME", "SERVICES", "VOLUMES", "FOLDER"), rows)
