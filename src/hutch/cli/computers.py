"""`hutch create`, `ls`, `sleep`, `pause`, `resume`, `rm` and `history`."""

from typing import Any

import click

import hutch
from hutch.cli.options import computer_names, plan_of, plan_options, variables
from hutch.cli.show import json_option, moment, print_listing
from hutch.contract import SLEEP_GRACE_SECONDS, ComputerNotFoundError


@click.command()
@click.argument("name")
@click.option("-e", "--env", metavar="NAME[=VALUE]", multiple=True, help="For every command. Stored, so not a secret.")
@click.option("--extend-env", metavar="NAME=VALUE", multiple=True, help="Like --env, but $NAME is the image's value.")
@plan_options
def create(name: str, env: tuple[str, ...], extend_env: tuple[str, ...], **plan: Any) -> None:
    """Create a Computer whose files last."""
    with hutch.connect() as client:
        keys: dict[str, Any] = plan_of(plan) | ({"extend_env": variables(extend_env)} if extend_env else {})
        click.echo(client.computer(name, env=(values := variables(env)), **keys).name)
    for key, value in values.items():
        if f"${key}" in value or f"${{{key}}}" in value:
            click.echo(f"hutch: ${key} is stored as typed. To add to the image's value, use --extend-env.", err=True)


@click.command()
@click.option("--label", default="", metavar="KEY[=VALUE]", help="Only those with this label.")
@json_option
def ls(label: str, as_json: bool) -> None:
    """List Computers."""
    with hutch.connect() as client:
        computers = client.computers(label=label)
    rows = [(c.name, c.state, c.plan.image, ",".join(c.plan.backends), moment(c.created_at)) for c in computers]
    print_listing(computers, as_json, ("NAME", "STATE", "IMAGE", "BACKENDS", "CREATED"), rows)


@click.command()
@click.argument("names", nargs=-1, required=True, shell_complete=computer_names)
@click.option("--grace", metavar="SECONDS", default=float(SLEEP_GRACE_SECONDS), help="From TERM to KILL. Default: 10.")
def sleep(names: tuple[str, ...], grace: float) -> None:
    """End Computers' processes and keep their files."""
    with hutch.connect() as client:
        for computer in [client.get(name) for name in names]:
            computer.sleep(grace_seconds=grace)


@click.command()
@click.argument("name", shell_complete=computer_names)
def pause(name: str) -> None:
    """Freeze a Computer's processes, with their memory."""
    with hutch.connect() as client:
        client.get(name).pause()


@click.command()
@click.argument("name", shell_complete=computer_names)
def resume(name: str) -> None:
    """Let a paused Computer go on, or wake one."""
    with hutch.connect() as client:
        client.get(name).resume()


@click.command()
@click.argument("names", nargs=-1, required=True, shell_complete=computer_names)
def rm(names: tuple[str, ...]) -> None:
    """Delete Computers, with their files and history."""
    with hutch.connect() as client:
        try:
            computers = [client.get(name) for name in names]
        except ComputerNotFoundError as error:
            error.message = f"{error.message.partition('. ')[0]}, so nothing was removed. See `hutch ls`."
            raise
        for computer in computers:
            computer.delete()


@click.command()
@click.argument("name", shell_complete=computer_names)
@click.option("-n", "--limit", default=50, type=click.IntRange(1, 256), help="How many of the newest. Default: 50.")
@click.option("-a", "--all", "everything", is_flag=True, help="Also edits, patches, process starts and restores.")
@json_option
def history(name: str, limit: int, everything: bool, as_json: bool) -> None:
    """List a Computer's commands, and why each ended."""
    if everything:
        _whole_history(name, limit, as_json)
        return
    with hutch.connect() as client:
        commands = client.get(name).commands.list(limit=limit).commands
    rows = [(moment(c.started_at), c.status, c.exit_code, c.reason, c.command[:200]) for c in reversed(commands)]
    print_listing(commands, as_json, ("STARTED", "STATUS", "EXIT", "REASON", "COMMAND"), rows)


def _whole_history(name: str, limit: int, as_json: bool) -> None:
    with hutch.connect() as client:
        entries = client.get(name).history.list(limit=limit).entries
    rows = [(moment(e.started_at), e.kind, e.status, e.exit_code, e.reason or e.error, e.asked[:200]) for e in entries]
    print_listing(entries, as_json, ("STARTED", "KIND", "STATUS", "EXIT", "REASON", "ASKED"), reversed(rows))
