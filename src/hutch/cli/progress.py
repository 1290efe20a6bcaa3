"""Showing the progress of a transfer or a build, and the faults of local files."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

import click

from hutch.contract import BuildFailedError

if TYPE_CHECKING:
    from hutch.contract import BuildEvent

quiet_option = click.option("-q", "--quiet", is_flag=True, help="Show no progress bar.")


class Show(Protocol):
    def __call__(self, done: int, total: int | None, label: str | None = None, /) -> None: ...


@contextlib.contextmanager
def local_faults(label: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise click.ClickException(f"{error.filename or label}: {error.strerror or error}.") from None


@contextlib.contextmanager
def transfer(label: str, quiet: bool) -> Iterator[Show]:
    """A function that takes the bytes done, their total if that is known, and perhaps a new label."""
    shows_bar = not quiet and sys.stderr.isatty()
    with local_faults(label), _bar(label) if shows_bar else contextlib.nullcontext(lambda *_: None) as show:
        yield show


class BuildLog:
    """Prints a build's steps and their output on stderr. Warnings are printed even if it is quiet."""

    def __init__(self, quiet: bool) -> None:
        self._quiet, self._within_line = quiet, False

    def __enter__(self) -> "BuildLog":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._end_line()
        if isinstance(error, BuildFailedError) and not self._quiet:  # Its output is on the screen already.
            raise BuildFailedError(error.message.removesuffix(error.output.rstrip()).rstrip(), **error.details)

    def _end_line(self) -> None:
        if self._within_line:
            click.echo(err=True)
            self._within_line = False

    def show(self, event: "BuildEvent") -> None:
        if event.kind == "warning":
            self._end_line()
            click.secho(f"hutch: {event.text}", fg="yellow", err=True)
        elif event.kind == "step" and not self._quiet:
            self._end_line()
            title = event.text if len(event.text) <= 200 else f"{event.text[:199]}…"
            click.secho(f"[line {event.line}] {title}{' (cached)' * event.cached}", bold=True, err=True)
        elif event.kind == "output" and not self._quiet:
            click.echo(event.text, nl=False, err=True)
            self._within_line = not event.text.endswith("\n")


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
