"""`hutch start`, `ps`, `logs`, `write` and `kill`."""

import contextlib
import os

import click

import hutch
from hutch.cli.options import command_text, computer_names, user_option, variables
from hutch.cli.show import json_option, moment, print_listing
from hutch.contract import MAX_FILE_BYTES, MAX_OUTPUT_BYTES, ComputerProcessNotFoundError, Restart

_scope_option = click.option("--scope", default="default", help="The request scope. Default: default.")


@click.command()
@click.argument("name", shell_complete=computer_names)
@click.argument("command", nargs=-1, required=True)
@click.option("-p", "--port", type=int, help="A port that it will listen on, to admit for preview.")
@click.option("--cwd", metavar="PATH", help="Default: the image's WORKDIR, or else /workspace.")
@click.option("-e", "--env", metavar="NAME[=VALUE]", multiple=True, help="A variable for this process. Never stored.")
@click.option("--backend", metavar="ID", help="Which of the Computer's backends runs it.")
@user_option
@click.option("--restart", type=click.Choice(["wake", "always"]), help="At each wake; or also whenever it fails.")
@click.option("-i", "--open-stdin", is_flag=True, help="Leave its stdin open for `hutch write`.")
@click.option("-t", "--terminal", is_flag=True, help="Run it on a terminal, to which `hutch write` types.")
@_scope_option
def start(
    name: str, command: tuple[str, ...], port: int | None, cwd: str | None, env: tuple[str, ...], backend: str | None,
    scope: str, restart: Restart | None, open_stdin: bool, terminal: bool, user: str | None,
) -> None:  # fmt: skip
    """Start a long-running process, and print its id.

    Quote the command, or put `--` before it.
    """
    with hutch.connect() as client:
        processes = client.get(name).processes
        process = processes.start(
            command_text(command), cwd=cwd, port=port, backend=backend, request_scope=scope, env=variables(env),
            restart=restart, open_stdin=open_stdin, terminal=terminal, user=user,
        )  # fmt: skip
        click.echo(process.id)
        if code := processes.wait(process.id, timeout_ms=100).process.exit_code:  # A mistyped name or folder, say.
            raise click.ClickException(f"It exited at once with {code}.\n{processes.logs(process.id).text}".rstrip())


@click.command()
@click.argument("name", shell_complete=computer_names)
@_scope_option
@json_option
def ps(name: str, scope: str, as_json: bool) -> None:
    """List a Computer's processes."""
    with hutch.connect() as client:
        processes = client.get(name).processes.list(request_scope=scope).processes
    rows = [(p.id[-8:], p.state, p.exit_code, p.port, moment(p.started_at), p.command[:200]) for p in processes]
    print_listing(processes, as_json, ("ID", "STATE", "EXIT", "PORT", "STARTED", "COMMAND"), rows)


def _full_id(computer: "hutch.Computer", scope: str, ending: str | None) -> str:
    """An id may be given by its end, as `ps` shows it. With none, it is the newest."""
    if ending and ending.startswith("computer_process_"):
        return ending
    ids = [process.id for process in computer.processes.list(request_scope=scope).processes]
    found = [one for one in ids if one.endswith(ending)] if ending else ids[-1:]
    if len(found) != 1:
        raise ComputerProcessNotFoundError(f"That names {len(found)} processes. See `hutch ps {computer.name}`.")
    return found[0]


@click.command()
@click.argument("name", shell_complete=computer_names)
@click.argument("process", required=False)
@click.option("-f", "--follow", is_flag=True, help="Go on printing until it ends.")
@_scope_option
def logs(name: str, process: str | None, follow: bool, scope: str) -> None:
    """Print a process's output. The default is the newest process."""
    with hutch.connect() as client, contextlib.suppress(KeyboardInterrupt):
        computer = client.get(name)
        chosen, offset = _full_id(computer, scope, process), 0
        end = computer.processes.logs(chosen, limit=4).total_bytes
        followed = computer.processes.follow(chosen)
        while follow or offset < end:
            window = (
                next(followed, None)
                if follow
                else computer.processes.logs(chosen, offset=offset, limit=MAX_OUTPUT_BYTES)
            )
            if window is None or (window.next_offset == offset and not follow):
                return
            if window.offset > offset:
                click.echo(f"[hutch: {window.offset - offset} bytes are no longer kept]", err=True)
            click.echo(window.text.encode(), nl=False)
            offset = window.next_offset


@click.command()
@click.argument("name", shell_complete=computer_names)
@click.argument("process")
@_scope_option
def kill(name: str, process: str, scope: str) -> None:
    """End a process and all of its descendants."""
    with hutch.connect() as client:
        computer = client.get(name)
        killed = computer.processes.kill(_full_id(computer, scope, process))
    if killed.process.state == "uncertain":
        raise click.ClickException("Its backend cannot be reached, so it may still run. Try again when it is back.")
    click.echo("killed" if killed.signalled else "it had already exited")


@click.command()
@click.argument("name", shell_complete=computer_names)
@click.argument("process")
@click.argument("line", required=False)
@click.option("--end", is_flag=True, help="Then close its stdin, or on a terminal type Ctrl+D.")
@_scope_option
def write(name: str, process: str, line: str | None, end: bool, scope: str) -> None:
    """Write to a process that was started with -i or -t.

    It gets LINE and a newline. With no LINE it gets this command's stdin, as that comes.
    """
    with hutch.connect() as client:
        computer = client.get(name)
        chosen = _full_id(computer, scope, process)
        if line is not None:
            computer.processes.write(chosen, os.fsencode(line) + b"\n", end=end)
            return
        while not (end and os.isatty(0)) and (data := os.read(0, MAX_FILE_BYTES)):
            computer.processes.write(chosen, data)
        if end:
            computer.processes.write(chosen, end=True)
