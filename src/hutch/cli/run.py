"""`hutch run`."""

import contextlib
import os
import select
import signal
import sys
from typing import Any, BinaryIO

import click

import hutch
from hutch.cli.options import (
    TAKES_A_COMMAND,
    Seconds,
    base_is_optional,
    command_text,
    computer_names,
    exclude_option,
    gitignore_option,
    plan_of,
    plan_options,
    variables,
)
from hutch.contract import CommandResult, OutcomeUnknownError, mint_request_id


class _Signalled(BaseException):
    """Its argument is the signal's number."""


def _raise(number: int, _: object) -> None:
    raise _Signalled(number)


@click.command(context_settings=TAKES_A_COMMAND)
@click.option(
    "-c",
    "--computer",
    "name",
    metavar="NAME",
    help="A lasting Computer, created if need be.",
    shell_complete=computer_names,
)
@click.option(
    "--with", "folder", type=click.Path(exists=True, file_okay=False), help="Copy this into /workspace first."
)
@exclude_option
@gitignore_option
@click.option("--timeout", metavar="SECONDS", type=Seconds(0.001, 86_400), help="Default: the whole budget.")
@click.option("--cwd", metavar="PATH", help="Default: the image's WORKDIR, or else /workspace.")
@click.option("-e", "--env", metavar="NAME[=VALUE]", multiple=True, help="A variable for this command. Never stored.")
@click.option("--backend", metavar="ID", help="Which of the Computer's backends runs it.")
@click.option("--shell", metavar="NAME", help="A named shell, which keeps its folder and variables. Use it with -c.")
@plan_options
@click.argument("command", nargs=-1, required=True)
def run(
    name: str | None, folder: str | None, timeout: float | None, cwd: str | None, env: tuple[str, ...],
    backend: str | None, shell: str | None, command: tuple[str, ...], exclude: tuple[str, ...], gitignore: bool,
    **plan: Any,
) -> None:  # fmt: skip
    """Run a command in a throwaway Computer, or a named one.

    Piped stdin goes in and all output comes out. Ctrl-C cancels. It exits with the command's code, or with 125 if Hutch
    could not run it. With -c and no other part of a plan, --user is for this command alone.
    """
    if (exclude or gitignore) and not folder:
        raise click.UsageError("--exclude and --gitignore go with --with.")
    options: dict[str, Any] = {"cwd": cwd, "backend": backend, "env": variables(env), "stdin": _piped_stdin()}
    options["shell"], options["user"] = shell or "auto", plan["user"]
    if name and plan_of(plan).keys() == {"user"}:
        plan["user"] = None
    options["timeout_ms"] = round(timeout * 1000) if timeout and timeout > 0 else None
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _raise)
    try:
        with hutch.connect() as client, client.computer(name, **plan_of(plan)) as computer:
            if folder:
                files = computer.files.as_user(options["user"])
                with base_is_optional():
                    files.upload(folder, "/workspace", exclude=exclude, gitignore=gitignore, keep_base=bool(name))
                if not (cwd or shell):
                    _say_if_elsewhere(client, computer)
            result = _stream(computer, command_text(command), options)
    except _Signalled as signalled:
        sys.exit(128 + signalled.args[0])
    except BrokenPipeError:
        raise
    except OSError as error:
        failed = error.filename or "The command's input or output"
        raise hutch.HutchError(f"{failed}: {error.strerror}. Put that right, and run it again.") from None
    if result.output is None:
        raise OutcomeUnknownError("The guest was lost while the command ran, so how it ended is unknown.")
    sys.exit(result.output.exit_code)


def _say_if_elsewhere(client: "hutch.Client", computer: "hutch.Computer") -> None:
    with contextlib.suppress(hutch.HutchError):  # The token may not see images, or the name may have gone.
        image = computer.info().plan.image
        if image != "host" and (start := client.images.get(image).working_dir) not in (None, "/workspace"):
            click.echo(f"hutch: the copy is in /workspace, and the image starts in {start!r}. See --cwd.", err=True)


def _piped_stdin() -> BinaryIO | None:
    """Unbuffered, so that a thread that still waits on it cannot hold up the exit."""
    if sys.stdin is None or sys.stdin.isatty() or os.path.samestat(os.fstat(0), os.stat(os.devnull)):
        return None
    return open(0, "rb", buffering=0, closefd=False)


def _write(fd: int, data: bytes) -> None:
    """All of it, also where another program has left the descriptor non-blocking."""
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:
            select.select([], [fd], [])


def _stream(computer: "hutch.Computer", command: str, options: dict[str, Any]) -> CommandResult:
    request_id, results = mint_request_id(), []
    printed, lost = {"stdout": 0, "stderr": 0}, 0
    try:
        for event in computer.commands.stream(command, whole_budget=True, request_id=request_id, **options):
            if chunk := event.chunk:
                if missed := chunk.offset - printed[chunk.stream]:
                    click.echo(f"\n[hutch: {missed} bytes of {chunk.stream} were lost with the connection]", err=True)
                    lost += missed
                printed[chunk.stream] = chunk.offset + len(chunk.data)
                _write(1 if chunk.stream == "stdout" else 2, chunk.data)
            results += [event.result] if event.result else []
    except (_Signalled, OSError):
        with contextlib.suppress(hutch.HutchError):
            computer.commands.cancel(request_id)
        raise
    if lost and results[0].status == "succeeded":  # A pipeline must not take part of the output for the whole.
        raise OutcomeUnknownError(f"The command succeeded, but {lost} bytes of its output were lost on the way.")
    return results[0]
