"""How commands print what they list."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

import click
import msgspec

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_json(value: Any) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells are shown as text: one line each, with no markup and no control characters."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*[Text(printable("-" if cell is None else str(cell))) for cell in row])
    console = Console()
    if not console.is_terminal:  # A pipe gets one whole line for each row.
        console.width = 2**16
    console.print(table)


def print_listing(value: Any, as_json: bool, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    if as_json:
        print_json(value)
    else:
        print_table(columns, rows)


def printable(text: str) -> str:
    return "".join([letter if letter.isprintable() else repr(letter)[1:-1] for letter in text])


def moment(time_ms: int | None) -> str | None:
    return None if time_ms is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(time_ms / 1000))
