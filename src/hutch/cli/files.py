"""`hutch files`."""

import sys
from collections.abc import Callable
from typing import Any, BinaryIO

import click

import hutch
from hutch.cli.options import computer_names
from hutch.cli.show import json_option, print_json

_MORE = "[hutch: there are more. Narrow the search]"


def _search_options(command: Callable[..., None]) -> Callable[..., None]:
    for add in (
        json_option,
        click.option("--exclude", metavar="GLOB", multiple=True, help="Leave out what matches."),
        click.option("--gitignore", is_flag=True, help="Leave out what git ignores."),
        click.argument("path", default="."),
        click.argument("pattern"),
        click.argument("name", shell_complete=computer_names),
    ):
        command = add(command)
    return command


@click.group()
def files() -> None:
    """Read, search and edit a Computer's files. Paths start at /workspace."""


@files.command()
@click.argument("name", shell_complete=computer_names)
@click.argument("path")
@click.option("--offset", default=1, help="The first line. A negative one counts from the end. Default: 1.")
@click.option("-n", "--limit", default=2000, help="How many lines. Default: 2000.")
@json_option
def read(name: str, path: str, offset: int, limit: int, as_json: bool) -> None:
    """Print numbered lines of a file of any size."""
    with hutch.connect() as client:
        page = client.get(name).files.read_lines(path, offset, limit)
    if as_json:
        print_json(page)
        return
    for number, line in enumerate(page.lines, page.offset):
        click.echo(f"{number:6}\t{line}")
    if page.next_offset:
        click.echo(f"[hutch: go on with --offset {page.next_offset}]", err=True)


@files.command()
@_search_options
def glob(name: str, pattern: str, path: str, as_json: bool, **options: Any) -> None:
    """List the files that match a glob, such as '**/*.py'."""
    with hutch.connect() as client:
        found = client.get(name).files.glob(path, pattern, **options)
    _print(found if as_json else None, found.matches, found.truncated)


@files.command()
@_search_options
@click.option("-E", "--regex", is_flag=True, help="PATTERN is a regular expression.")
@click.option("-i", "--ignore-case", is_flag=True)
@click.option("--include", metavar="GLOB", help="Only files that match.")
@click.option("-C", "--context", default=0, help="Lines to show on both sides of a match.")
@click.option("--output", type=click.Choice(["lines", "files", "counts"]), default="lines")
def grep(name: str, pattern: str, path: str, as_json: bool, **options: Any) -> None:
    """Print the lines that hold a text. It exits with 1 if there are none."""
    with hutch.connect() as client:
        found = client.get(name).files.grep(path, pattern, **options)
    rows = [*found.files, *(f"{file}:{count}" for file, count in found.counts.items())]
    for match in found.matches:
        for number, text in enumerate([*match.before, match.text, *match.after], match.line - len(match.before)):
            mark = ":" if number == match.line else "-"
            rows.append(f"{match.path}{mark}{number}{mark}{text}")
    _print(found if as_json else None, rows, found.truncated)
    sys.exit(0 if rows else 1)


def _print(reply: object, rows: list[str], truncated: bool) -> None:
    if reply:
        print_json(reply)
        return
    for row in rows:
        click.echo(row)
    if truncated:
        click.echo(_MORE, err=True)


@files.command()
@click.argument("name", shell_complete=computer_names)
@click.argument("path")
@click.argument("old")
@click.argument("new")
@click.option("--all", "replace_all", is_flag=True, help="Every occurrence. Without it, there must be just one.")
def edit(name: str, path: str, old: str, new: str, replace_all: bool) -> None:
    """Replace a text in a file, and print the diff."""
    with hutch.connect() as client:
        click.echo(client.get(name).files.edit(path, old, new, replace_all=replace_all).diff, nl=False)


@files.command()
@click.argument("name", shell_complete=computer_names)
@click.argument("file", type=click.File("rb"), default="-")
@click.option("--cwd", metavar="PATH", default=".", help="Where the patch's paths start.")
def patch(name: str, file: BinaryIO, cwd: str) -> None:
    """Apply a unified diff or an envelope, from a file of this machine or from stdin."""
    try:
        text = file.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise click.ClickException(f"The patch is not UTF-8 text: see byte {error.start}.") from None
    with hutch.connect() as client:
        output = client.get(name).files.patch(text, cwd=cwd)
    click.echo(output.stdout, nl=False)
    click.echo(output.stderr, nl=False, err=True)
    sys.exit(output.exit_code)
