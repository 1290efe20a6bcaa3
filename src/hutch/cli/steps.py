"""`hutch steps`."""

import posixpath
import sys
from typing import Literal

import click
import msgspec
from click.shell_completion import CompletionItem

import hutch
from hutch.cli.options import computer_names, plan_of, plan_options
from hutch.cli.progress import transfer
from hutch.cli.show import json_option, moment, print_json, print_listing, print_table, printable
from hutch.contract import CommandOutput, Step

_TAKES_A_NUMBER = {"ignore_unknown_options": True}
"""So that -1 is a step, and no option."""
_COLUMNS = ("STEP", "ENDED", "KIND", "ASKED", "STATUS", "FILES")
_SHOWN_PATHS = 3
_ASKED_WIDTH = 60

_path_option = click.option("--path", metavar="PATH", help="Only what is at or under this path.")


class _Steps(click.Group):
    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        is_listing = arguments and arguments[0] not in (*self.commands, "-h", "--help")
        return super().parse_args(context, ["ls", *arguments] if is_listing else arguments)

    def shell_complete(self, context: click.Context, typed: str) -> list[CompletionItem]:
        return [*super().shell_complete(context, typed), *map(CompletionItem, computer_names(context, None, typed))]


@click.group(cls=_Steps)
def steps() -> None:
    """See, undo and fork the steps of a Computer that was made with --steps.

    `hutch steps COMPUTER` lists them. A STEP is a number, and -1 is the newest.
    """


def _files(step: Step) -> str:
    marked = [
        mark + path.removeprefix("/workspace/")
        for mark, paths in (("+", step.added), ("~", step.changed), ("-", step.deleted))
        for path in paths
    ]
    more = len(marked[_SHOWN_PATHS:]) + step.unlisted
    notes = [f"({count} {word})" for count, word in ((more, "more"), (step.ignored, "ignored")) if count]
    return " ".join([*marked[:_SHOWN_PATHS], *notes, *["(overlaps)"] * step.overlaps])


def _narrowed(computer: "hutch.Computer", step: Step, path: str | None) -> Step:
    """With only its files at or under `path`, which need not be among those that it lists."""
    if path is None or not step.number:
        return step
    changes = computer.steps.changes(step, path=path, ignored=True)
    folders = {posixpath.dirname(each.path) for each in changes}
    leaves = [each for each in changes if each.path not in folders]
    shown = [each for each in leaves if not each.ignored] or leaves
    added, changed, deleted = (
        [each.path for each in shown if each.change == change] for change in ("added", "modified", "deleted")
    )
    return msgspec.structs.replace(
        step, added=added, changed=changed, deleted=deleted, unlisted=0, ignored=len(leaves) - len(shown)
    )


def _row(step: Step) -> tuple[object, ...]:
    asked = step.asked if len(step.asked) <= _ASKED_WIDTH else f"{step.asked[: _ASKED_WIDTH - 1]}…"
    ended = f"exit {step.exit_code}" if step.exit_code else step.status
    return step.number, moment(step.ended_at), step.kind, asked, ended, _files(step)


def _tell(step: Step) -> None:
    click.echo(printable(f"Step {step.number}: {_files(step) or 'no file changed'}"))
    for path in step.skipped:
        click.echo(printable(f"hutch: {path} was left as it is"), err=True)


@steps.command()
@click.argument("computer", shell_complete=computer_names)
@_path_option
@click.option("-f", "--follow", is_flag=True, help="Go on, and print each new step. With --json, one a line.")
@json_option
def ls(computer: str, path: str | None, follow: bool, as_json: bool) -> None:
    """List steps, oldest first, with what each added (+), changed (~) and deleted (-)."""
    with hutch.connect() as client:
        found = client.get(computer)
        recorded = found.steps
        if follow:
            for step in recorded.follow(path):
                if as_json:
                    click.echo(msgspec.json.encode(step))
                else:
                    click.echo(printable("  ".join(map(str, _row(_narrowed(found, step, path))))))
        elif as_json:
            print_json(recorded.list(path).steps)
        else:
            print_table(_COLUMNS, [_row(_narrowed(found, step, path)) for step in recorded.list(path).steps])


@steps.command(context_settings=_TAKES_A_NUMBER)
@click.argument("computer", shell_complete=computer_names)
@click.argument("step", type=int, default=-1)
@click.option("--since", metavar="STEP", type=int, help="Compare with this step. Default: the one before.")
@_path_option
@click.option("--ignored", is_flag=True, help="With .git, and what git ignores.")
@click.option("-p", "--patch", is_flag=True, help="Print the change as a git diff.")
@json_option
def diff(
    computer: str, step: int, since: int | None, path: str | None, ignored: bool, patch: bool, as_json: bool
) -> None:
    """Show what a step changed, by default the newest. The Computer is not woken."""
    if patch and as_json:
        raise click.UsageError("Give --patch or --json, not both.")
    with hutch.connect() as client:
        recorded = client.get(computer).steps
        if patch:
            sys.stdout.buffer.write(recorded.patch(step, since=since, path=path, ignored=ignored))
            sys.stdout.buffer.flush()
            return
        changes = recorded.changes(step, since=since, path=path, ignored=ignored)
    rows = [(each.change, each.type, each.path) for each in changes]
    print_listing(changes, as_json, ("CHANGE", "TYPE", "PATH"), rows)


@steps.command(context_settings=_TAKES_A_NUMBER)
@click.argument("computer", shell_complete=computer_names)
@click.argument("step", type=int)
@click.option("--touch", is_flag=True, help="Changed sources get the time of now, which some reloaders need.")
def rewind(computer: str, step: int, touch: bool) -> None:
    """Make the files as they were after a step. Processes go on, and the rewind can be undone."""
    with hutch.connect() as client:
        _tell(client.get(computer).steps.rewind(step, touch=touch))


@steps.command(context_settings=_TAKES_A_NUMBER)
@click.argument("computer", shell_complete=computer_names)
@click.argument("step", type=int)
def revert(computer: str, step: int) -> None:
    """Take back one step, and keep what came after. A conflict changes nothing."""
    with hutch.connect() as client:
        _tell(client.get(computer).steps.revert(step))


@steps.command(context_settings=_TAKES_A_NUMBER)
@click.argument("computer", shell_complete=computer_names)
@click.argument("step", type=int)
@click.argument("name")
@plan_options
def fork(computer: str, step: int, name: str, **given: object) -> None:
    """Make a new Computer with the files as they were after a step, and the same plan but for the options given."""
    with hutch.connect() as client:
        click.echo(client.get(computer).steps.fork(step, name, **plan_of(given)).name)


@steps.command()
@click.argument("computer", shell_complete=computer_names)
@click.argument("command")
@click.option("--good", metavar="STEP", type=int, help="One after which it passes. Default: one is searched for.")
@click.option("--bad", metavar="STEP", type=int, default=-1, help="One after which it fails. Default: the newest.")
@click.option("--cwd", metavar="PATH", help="Where the command starts.")
@click.option("--timeout", metavar="SECONDS", type=click.IntRange(1, 86_400), help="A longer try has failed.")
@json_option
def bisect(
    computer: str, command: str, good: int | None, bad: int, cwd: str | None, timeout: int | None, as_json: bool
) -> None:
    """Find the first step after which COMMAND fails. Each try is made in a fork, and exit code 125 skips a step."""

    def tell(number: int, output: CommandOutput) -> None:
        click.echo(f"After step {number}: exit code {output.exit_code}", err=True)

    with hutch.connect() as client:
        found = client.get(computer).steps.bisect(
            command, good=good, bad=bad, cwd=cwd, timeout_ms=timeout and timeout * 1000, on_result=tell
        )
    if found is None:
        raise click.ClickException(f"The command passes after {'the newest step' if bad == -1 else f'step {bad}'}.")
    print_listing(found, as_json, _COLUMNS, [_row(found)])


@steps.command()
@click.argument("computer", shell_complete=computer_names)
@click.argument("path", type=click.Path(dir_okay=False))
@click.option("--format", type=click.Choice(["git", "atif"]), help="Default: atif for a .json file, or else git.")
@click.option("--folder", metavar="PATH", help="The top of a bundle's files. Default: /workspace.")
def export(computer: str, path: str, format: Literal["git", "atif"] | None, folder: str | None) -> None:
    """Write the steps as a git bundle with a commit for each, or as a trajectory in ATIF."""
    with hutch.connect() as client, transfer(path, quiet=True):
        client.get(computer).steps.export(path, format or ("atif" if path.endswith(".json") else "git"), folder=folder)
