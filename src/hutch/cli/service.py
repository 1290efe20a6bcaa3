"""`hutch service`."""

import os
import sys

import click

from hutch import _service, _systemd
from hutch._home import find_home
from hutch.cli.serve import serve, stop

_serve_arguments = click.argument("arguments", metavar="[-- OPTIONS OF SERVE]", nargs=-1)


@click.group()
def service() -> None:
    """Have systemd run the host: with a cgroup for each Computer, and again after a crash."""
    if os.environ.get("HUTCH_URL"):
        raise click.UsageError("A service is for a home on this machine, but HUTCH_URL is set. Unset it.")


@service.command()
@_serve_arguments
@click.pass_context
def install(context: click.Context, arguments: tuple[str, ...]) -> None:
    """Write a user unit for the home HUTCH_HOME, and start it.

    Computers that are awake are put to sleep first. The unit keeps this shell's PATH, proxy and HUTCH_TOKEN.
    """
    given = serve.make_context("hutch serve", list(arguments)).params  # Refuses wrong ones while nothing has changed.
    if not all(os.path.isabs(given[option] or "/") for option in ("tls_cert", "tls_key")):
        raise click.UsageError("A service starts in another folder. Give --tls-cert and --tls-key as absolute paths.")
    _service.require_systemd()
    home = find_home()
    if not os.path.exists(_systemd.unit_path(home)):
        context.invoke(stop)
    _service.install(home, arguments)
    click.echo(f"Started {_systemd.unit_path(home)}")
    if not _service.lingers():
        click.echo("It stops when you log out. To keep it running: loginctl enable-linger")


@service.command()
def remove() -> None:
    """Put every Computer to sleep, and remove the unit. The home is kept."""
    home = find_home()
    if not os.path.exists(_systemd.unit_path(home)):
        raise click.ClickException(f"{home} has no service.")
    _service.remove(home)
    click.echo(f"Removed {_systemd.unit_path(home)}")


@service.command(hidden=True)
@_serve_arguments
def run(arguments: tuple[str, ...]) -> None:
    """The unit's main process."""
    sys.exit(_service.supervise(find_home(), arguments))
