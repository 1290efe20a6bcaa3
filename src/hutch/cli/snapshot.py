"""`hutch snapshot`."""

import sys
from typing import Any

import click

import hutch
from hutch.cli.options import F, computer_names, gitignore_option
from hutch.cli.progress import quiet_option, transfer
from hutch.cli.show import json_option, moment, print_listing

_name_option = click.option("--name", help="A name to use in place of its id.")


@click.group()
def snapshot() -> None:
    """Save, restore, compare and move Computers' files. To fork one: hutch create NAME --snapshot SNAPSHOT."""


@snapshot.command()
@click.argument("computer", shell_complete=computer_names)
@_name_option
def create(computer: str, name: str | None) -> None:
    """Save a Computer's files, and print the snapshot's id. Its processes go on."""
    with hutch.connect() as client:
        click.echo(client.get(computer).snapshots.create(name).id)


@snapshot.command()
@click.argument("computer", required=False, shell_complete=computer_names)
@json_option
def ls(computer: str | None, as_json: bool) -> None:
    """List snapshots, or those of one Computer."""
    with hutch.connect() as client:
        snapshots = client.snapshots.list(computer)
    rows = ((each.id, each.name, each.computer, each.backend, moment(each.created_at)) for each in snapshots)
    print_listing(snapshots, as_json, ("ID", "NAME", "COMPUTER", "BACKEND", "TAKEN"), rows)


@snapshot.command()
@click.argument("snapshots", metavar="SNAPSHOT...", nargs=-1, required=True)
def rm(snapshots: tuple[str, ...]) -> None:
    """Delete snapshots. Computers that were made from them are not affected."""
    with hutch.connect() as client:
        for each in snapshots:
            client.snapshots.delete(each)


@snapshot.command()
@click.argument("computer", shell_complete=computer_names)
@click.argument("reference", metavar="SNAPSHOT")
def restore(computer: str, reference: str) -> None:
    """End a Computer's processes and replace its files with a snapshot's."""
    with hutch.connect() as client:
        client.get(computer).snapshots.restore(reference)


def _comparing(command: F) -> F:
    for option in (
        json_option,
        gitignore_option,
        click.option("-p", "--patch", is_flag=True, help="Print the change as a git diff."),
        click.option("--path", default="/workspace", help="The folder to compare. Default: /workspace."),
    ):
        command = option(command)
    return command


@snapshot.command()
@click.argument("computer", shell_complete=computer_names)
@click.argument("reference", metavar="SNAPSHOT")
@_comparing
def diff(computer: str, reference: str, **options: Any) -> None:
    """Show the files of a Computer that differ from a snapshot."""
    _show_changes(computer, reference, None, **options)


@snapshot.command()
@click.argument("old")
@click.argument("new")
@_comparing
def compare(old: str, new: str, **options: Any) -> None:
    """Show the files that differ between two snapshots."""
    _show_changes(None, old, new, **options)


def _show_changes(
    computer: str | None, old: str, new: str | None, path: str, patch: bool, gitignore: bool, as_json: bool
) -> None:
    if patch and as_json:
        raise click.UsageError("Give --patch or --json, not both.")
    with hutch.connect() as client:
        snapshots = client.get(computer).snapshots if computer else client.snapshots
        if patch:
            sys.stdout.buffer.write(snapshots.patch(old, path, to=new, gitignore=gitignore))
            sys.stdout.buffer.flush()
            return
        changes = snapshots.changes(old, path, to=new, gitignore=gitignore)
    rows = [(each.change, each.type, each.path) for each in changes]
    print_listing(changes, as_json, ("CHANGE", "TYPE", "PATH"), rows)


@snapshot.command()
@click.argument("reference", metavar="SNAPSHOT")
@click.argument("path", type=click.Path(dir_okay=False))
@click.option("--base", metavar="SNAPSHOT", help="Only what differs from this one, for a home that has it.")
@quiet_option
def export(reference: str, path: str, base: str | None, quiet: bool) -> None:
    """Write a snapshot, with its image, as one file, and print the file's digest."""
    with hutch.connect() as client, transfer(path, quiet) as show:
        digest = client.snapshots.export(reference, path, on_progress=show, base=base)
    click.echo(digest)


@snapshot.command("import")
@click.argument("path", type=click.Path(exists=True, dir_okay=False))
@_name_option
@click.option("--digest", help="Refuse the file unless it has this digest.")
@quiet_option
def import_(path: str, name: str | None, digest: str | None, quiet: bool) -> None:
    """Store an exported snapshot, and print its id."""
    with hutch.connect() as client, transfer(path, quiet) as show:
        stored = client.snapshots.import_(path, name=name, digest=digest, on_progress=show)
    click.echo(stored.id)
