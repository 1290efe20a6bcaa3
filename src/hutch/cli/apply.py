"""`hutch apply`."""

import signal

import click

import hutch
from hutch.cli.options import computer_names, exclude_option
from hutch.cli.progress import transfer
from hutch.cli.show import print_table


@click.command()
@click.argument("source", metavar="NAME[:PATH]", shell_complete=computer_names)
@click.argument("folder", type=click.Path(exists=True, file_okay=False))
@click.option("-n", "--dry-run", is_flag=True, help="Say what would change, and change nothing.")
@click.option("--since", metavar="SNAPSHOT", help="Take the changes since then. Default: since it was sent or applied.")
@click.option("--since-step", metavar="STEP", type=int, help="The same, with a step.")
@click.option("--keep-mine", is_flag=True, help="Leave files that conflict as they are, and apply the rest.")
@exclude_option
def apply(
    source: str, folder: str, dry_run: bool, since: str | None, since_step: int | None, keep_mine: bool,
    exclude: tuple[str, ...],
) -> None:  # fmt: skip
    """Merge what has changed in a Computer into your own folder.

    Your edits and your .git stay, and files that git ignores do not come. A conflict changes nothing, and exits with 1.
    """
    if since is not None and since_step is not None:
        raise click.UsageError("Give --since or --since-step, not both.")
    start = since if since_step is None else since_step
    name, _, path = source.partition(":")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that what was staged is removed.
    with hutch.connect() as client, transfer(folder, quiet=True):
        changes = client.get(name).files.apply(
            folder, remote_path=path or None, since=start, exclude=exclude, dry_run=dry_run, keep_mine=keep_mine
        )
    if not changes:
        click.echo("Nothing to apply.", err=True)
        return
    print_table(("CHANGE", "PATH", "REASON"), [(each.change, each.path, each.reason or "") for each in changes])
    if not keep_mine and any(each.change == "conflict" for each in changes):
        raise SystemExit(1)
