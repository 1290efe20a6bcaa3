"""`hutch backup`."""

import os

import click

import hutch
from hutch._home import find_home
from hutch.cli.progress import quiet_option, transfer


@click.command()
@click.argument("path", type=click.Path(dir_okay=False))
@click.option("--restore", is_flag=True, help="Make HUTCH_HOME, which must be missing or empty, from the file.")
@quiet_option
def backup(path: str, restore: bool, quiet: bool) -> None:
    """Write the whole home as one file, while it is in use.

    The file holds every named Computer with its history, and the snapshots, images and tokens. Keep it private.
    """
    remote = os.environ.get("HUTCH_URL")
    if restore and remote:
        raise click.UsageError("A restore makes a home on this machine. Unset HUTCH_URL, or run it on the host's.")
    if restore:
        _restore(path)
        return
    if not remote and not os.path.exists(f"{find_home()}/ledger.db"):
        raise click.ClickException(f"There is no home at {find_home()} to back up. Check HUTCH_HOME.")
    with hutch.connect() as client, transfer(path, quiet) as show:
        client.backup(path, on_progress=show)


def _restore(path: str) -> None:
    import asyncio

    from hutch.host.storage.restoring import restore

    with transfer(path, quiet=True):
        for note in asyncio.run(restore(path)):
            click.echo(f"hutch: {note}", err=True)
