"""`hutch backends`."""

import click

import hutch
from hutch.cli.options import computer_names
from hutch.cli.show import json_option, print_listing


@click.command()
@click.argument("name", shell_complete=computer_names)
@click.option("--detach", metavar="ID", help="First end what runs on this local backend, and forget it.")
@json_option
def backends(name: str, detach: str | None, as_json: bool) -> None:
    """List the places where a Computer's commands can run."""
    with hutch.connect() as client:
        computer = client.get(name)
        if detach and not computer.backends.detach(detach).detached:
            raise click.ClickException(f"{detach} is not attached to {name}. List its backends to see which are.")
        found = computer.backends.list().backends
    rows = [(backend.id, backend.state, "yes" if backend.default else None, backend.detail) for backend in found]
    print_listing(found, as_json, ("ID", "STATE", "DEFAULT", "DETAIL"), rows)
