"""Showing a transfer's progress on a terminal, and the faults of its local file."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Protocol

import click

quiet_option = click.option("-q", "--quiet", is_flag=True, help="Show no progress bar.")


class Show(Protocol):
    def __call__(self, done: int, total: int | None, label: str | None = None, /) -> None: ...


@contextlib.contextmanager
def transfer(label: str, quiet: bool) -> Iterator[Show]:
    """A function that takes the bytes done, their total if that is known, and perhaps a new label."""
    try:
        with contextlib.nullcontext(lambda *_: None) if quiet or not sys.stderr.isatty() else _bar(label) as show:
            yield show
    except OSError as error:
        raise click.ClickException(f"{error.filename or label}: {error.strerror or error}.") from None


@contextlib.contextmanager
def _bar(label: str) -> Iterator[Show]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.SpinnerColumn(finished_text="…"), progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(), progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn(),
        progress.TimeElapsedColumn(),
    )  # fmt: skip
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(click.format_filename(label), total=None)

        def show(done: int, total: int | None, label: str | None = None, /) -> None:
            bar.update(task, completed=done, total=total, description=label)

        yield show
