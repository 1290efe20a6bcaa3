"""`hutch watch`."""

import contextlib

import click
import msgspec

import hutch
from hutch.cli.options import computer_names


@click.command()
@click.argument("name", shell_complete=computer_names)
@click.argument("path", default=".")
@click.option("--recursive/--no-recursive", default=True, help="Also the folders within. Default: yes.")
@click.option("--json", "as_json", is_flag=True, help="One JSON object a line.")
def watch(name: str, path: str, recursive: bool, as_json: bool) -> None:
    """Print the changes to a folder or a file as they happen. The default is /workspace."""
    with hutch.connect() as client, contextlib.suppress(KeyboardInterrupt):
        for event in client.get(name).files.watch(path, recursive=recursive):
            shown = event.path + "/" * event.is_folder
            line = f"{event.kind:8} {shown if shown.isprintable() else ascii(shown)}"
            click.echo(msgspec.json.encode(event) if as_json else line + (f" ({event.reason})" if event.reason else ""))
