"""`hutch cp`."""

import glob
import os
import re
import signal

import click
from click.shell_completion import CompletionItem

import hutch
from hutch.cli.options import base_is_optional, computer_names, exclude_option, gitignore_option, user_option
from hutch.cli.progress import quiet_option, transfer
from hutch.contract import ComputerFileNotFoundError

_REMOTE = re.compile(r"([a-z0-9][a-z0-9-]{0,62}):(.*)", re.DOTALL)


def _places(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    names = computer_names(context, parameter, typed) if typed and not glob.glob(f"{glob.escape(typed)}*") else []
    return [CompletionItem(f"{name}:") for name in names] or [CompletionItem(typed, type="file")]


@click.command()
@quiet_option
@user_option
@exclude_option
@gitignore_option
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, shell_complete=_places)
@click.argument("destination")
def cp(
    quiet: bool, user: str | None, exclude: tuple[str, ...], gitignore: bool, sources: tuple[str, ...], destination: str
) -> None:
    """Copy files or folders into a Computer, or out of one.

    A path in a Computer is NAME:PATH, and a relative one starts at /workspace. If DESTINATION is a folder or ends with
    a slash, each source goes into it under its own name; FOLDER/. stands for just what is in FOLDER. A copy
    replaces files. To merge a Computer's changes into your own, use `hutch apply`.
    """
    name, target = _split(destination)
    if any(bool(name) == bool(_split(source)[0]) for source in sources):
        raise click.UsageError("Exactly one side must be NAME:PATH. Write a local name that has a colon as ./NAME.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that what was half received is removed.
    with hutch.connect() as client:
        into = target.endswith("/") or (_is_folder(client.get(name), user, target) if name else os.path.isdir(target))
        if len(sources) > 1 and not into:
            raise click.UsageError(f"{destination} is not a folder. End it with a slash to make one.")
        for source_name, source in map(_split, sources):
            own_name = os.path.basename(source.rstrip("/"))
            inside = into and own_name not in ("", ".", "..")
            place = os.path.join(target, own_name) if inside else target
            if (remote := place if name else source) != click.format_filename(remote):
                shown = click.format_filename(remote)
                raise click.ClickException(f"{shown} is not UTF-8. Give it another name, or copy the folder it is in.")
            files = client.get(name or source_name).files.as_user(user)
            if inside and not name and os.path.islink(place) and os.path.isdir(place):  # A download may have made it.
                raise click.ClickException(f"{place} is a symlink, which a download does not follow. Move it first.")
            with transfer(own_name or source, quiet) as show, base_is_optional():
                if name:
                    files.upload(source, place, on_progress=show, exclude=exclude, gitignore=gitignore, keep_base=True)
                else:
                    files.download(source, place, on_progress=show, exclude=exclude, gitignore=gitignore)


def _split(argument: str) -> tuple[str, str]:
    """A Computer's name, which is empty for this machine, and a path."""
    if not argument:
        raise click.UsageError("A path is empty. Write . for the current folder.")
    remote = _REMOTE.fullmatch(argument)
    return (remote[1], remote[2] or ".") if remote else ("", argument)


def _is_folder(computer: "hutch.Computer", user: str | None, path: str) -> bool:
    try:
        return computer.files.as_user(user).stat(path, follow_symlinks=True).type == "directory"
    except ComputerFileNotFoundError:
        return False
