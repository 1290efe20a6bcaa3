"""`hutch attach`."""

from pathlib import Path

import click

from hutch.cli.options import computer_names


@click.command()
@click.argument("name", shell_complete=computer_names)
@click.option(
    "--dir", "folder", required=True, type=click.Path(path_type=Path), help="An empty folder to keep /workspace in."
)
@click.option(
    "--lend", multiple=True, type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Another folder that commands may read, at the same path: a toolchain, models or data.",
)  # fmt: skip
@click.option("--unconfined", is_flag=True, help="Let the host's commands do all that you can do on this machine.")
def attach(name: str, folder: Path, lend: tuple[Path, ...], unconfined: bool) -> None:
    """Offer this machine to a Computer as a backend, until Ctrl-C.

    It prints the backend's id. Only a request that names that id runs here. HUTCH_URL and HUTCH_TOKEN say where the
    host is.
    """
    from hutch.attach.offer import run  # Slow to import, and `hutch --help` loads this module.

    run(name, folder, lend, confined=not unconfined)
