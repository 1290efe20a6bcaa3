"""`hutch volume`."""

import click

import hutch
from hutch.cli.show import json_option, print_listing


@click.group()
def volume() -> None:
    """Create, list and remove folders that Computers share."""


@volume.command()
@click.argument("name")
def create(name: str) -> None:
    """Make a volume, for --mount NAME:TARGET."""
    with hutch.connect() as client:
        click.echo(client.volumes.create(name).name)


@volume.command()
@json_option
def ls(as_json: bool) -> None:
    """List volumes, and the Computers that have them."""
    with hutch.connect() as client:
        volumes = client.volumes.list()
    rows = [(found.name, ", ".join(found.computers) or "-") for found in volumes]
    print_listing(volumes, as_json, ("NAME", "COMPUTERS"), rows)


@volume.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def rm(names: tuple[str, ...]) -> None:
    """Delete volumes that no Computer has, with their files."""
    with hutch.connect() as client:
        for name in names:
            client.volumes.delete(name)
