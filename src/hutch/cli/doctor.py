"""`hutch doctor`."""

import os
import pwd
import subprocess
import sys

import click

from hutch import _fixes
from hutch._checks import examine
from hutch.cli.show import json_option, print_json


@click.command()
@json_option
@click.option("--fix", is_flag=True, help="As root: show the one-time changes that this machine needs, and make them.")
@click.option("--user", metavar="NAME", help="With --fix: who runs Hutch. Default: whoever ran sudo.")
def doctor(as_json: bool, fix: bool, user: str | None) -> None:
    """Try what Computers need, and say how to fix what does not work.

    It asks the running host, if there is one, and exits with 1 if no Computer can run.
    """
    if (user and not fix) or (fix and as_json):
        raise click.UsageError("--user goes only with --fix, and --json only without it.")
    if fix:
        _fix(user or os.environ.get("SUDO_USER"))
        return
    checks = examine()
    if as_json:
        print_json(checks)
    for check in () if as_json else checks:
        mark, colour = ("ok", "green") if check.works else ("FAIL", "red") if check.needed else ("off", "yellow")
        detail = check.detail.replace("\n", "\n" + " " * 18)
        click.echo(f"{click.style(f'{mark:<4}', fg=colour)}  {check.name:<11} {detail}")
    sys.exit(any(check.needed and not check.works for check in checks))


def _fix(name: str | None) -> None:
    try:
        user = pwd.getpwnam(name) if name else pwd.getpwuid(os.geteuid())
    except KeyError:
        raise click.ClickException(f"This machine has no user {name or os.geteuid()}.") from None
    if not (changes := _fixes.needed(user)):
        click.echo(f"This machine needs no change for {user.pw_name}.")
        return
    click.echo(f"For {user.pw_name} to run Hutch in full:\n")
    for number, change in enumerate(changes, 1):
        click.echo(f"{number}. {change.description}")
    if os.geteuid():
        raise click.ClickException("Nothing was changed: that takes root. Run it again with sudo.")
    if sys.stdin.isatty():
        click.confirm("\nMake these changes?", default=True, abort=True)
    for number, change in enumerate(changes, 1):
        try:
            change.make()
        except (OSError, subprocess.CalledProcessError) as error:
            raise click.ClickException(f"Change {number} failed, and none after it was made: {error}") from None
    click.echo(f"\nDone. Now, as {user.pw_name}: hutch stop; hutch doctor")
