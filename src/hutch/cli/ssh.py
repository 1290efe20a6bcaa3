"""`hutch ssh` and `hutch ssh-config`."""

import getopt
import importlib.util
import os
from pathlib import Path

import click

import hutch
from hutch.cli.options import computer_names
from hutch.ssh import config

_SSH_OPTIONS = "46AaCfGgKkMNnqsTtVvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:O:o:P:p:Q:R:S:W:w:"
_token_option = click.option(
    "--token-file", metavar="FILE", type=click.Path(exists=True, dir_okay=False),
    help="It holds the token for HUTCH_URL. Default: HUTCH_TOKEN, as ssh finds it.",
)  # fmt: skip


def _require_library() -> None:
    if not importlib.util.find_spec("asyncssh"):
        raise click.ClickException("This needs asyncssh. Install Hutch with its `ssh` extra.")


def _token(file: str | None) -> str | None:
    return Path(file).read_text("utf-8-sig", "replace").strip() if file else None


@click.command(
    context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False, "help_option_names": ["--help"]}
)
@_token_option
@click.option("--stdio", is_flag=True, help="Be ssh's ProxyCommand: serve one connection on stdin and stdout.")
@click.argument(
    "words",
    metavar="[SSH'S OPTIONS] [USER@]NAME [COMMAND]",
    nargs=-1,
    type=click.UNPROCESSED,
    shell_complete=computer_names,
)
def ssh(token_file: str | None, stdio: bool, words: tuple[str, ...]) -> None:
    """Run ssh to the Computer NAME, which needs no sshd.

    It takes ssh's own options, such as -t, -L and -D, so it also serves as `rsync -e 'hutch ssh'`.
    """
    _require_library()
    try:
        before, (target, *rest) = getopt.getopt(list(words), _SSH_OPTIONS)
        after, command = getopt.getopt(rest, _SSH_OPTIONS)
    except (getopt.GetoptError, ValueError) as error:
        raise click.UsageError(str(error) if isinstance(error, getopt.GetoptError) else "Name a Computer.") from None
    user, _, name = target.removesuffix(config.SUFFIX).rpartition("@")
    if stdio:
        from hutch.ssh.server import run  # Slow to import, and `hutch --help` loads this module.

        return run(name, _token(token_file))
    with hutch.connect(token=_token(token_file)) as client:
        client.get(name)
    # Of two values for an option, ssh takes the first.
    arguments = ["-l", user] if user else []
    for flag, value in (*before, *after):
        arguments += [flag, value] if f"{flag[1]}:" in _SSH_OPTIONS else [flag]
    arguments += [f"-o{key}={value}" for key, value in config.options(token_file).items()]
    try:
        os.execvp("ssh", ["ssh", *arguments, "--", name + config.SUFFIX, *command])
    except FileNotFoundError:
        raise click.ClickException("ssh is not installed. On Debian and Ubuntu it is in openssh-client.") from None


@click.command("ssh-config")
@_token_option
@click.argument("names", metavar="[NAME]...", nargs=-1, shell_complete=computer_names)
def ssh_config(token_file: str | None, names: tuple[str, ...]) -> None:
    """Print an entry for ~/.ssh/config, with which ssh, scp, rsync and editors reach a Computer as NAME.hutch.

    With no NAME it is for every Computer. An editor lists only those that are named.
    """
    _require_library()
    if names:
        with hutch.connect(token=_token(token_file)) as client:
            for name in names:
                client.get(name)
    click.echo(f"Host {' '.join(name + config.SUFFIX for name in names or ['*'])}")
    for key, value in config.options(token_file).items():
        click.echo(os.fsencode(f"    {key} {value}"))
