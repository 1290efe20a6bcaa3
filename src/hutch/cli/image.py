"""`hutch image`."""

import click

import hutch
from hutch.cli.progress import quiet_option, transfer
from hutch.cli.show import json_option, moment, print_json, print_table


@click.group()
def image() -> None:
    """Pull, import, export, list and remove images."""


@image.command()
@click.argument("reference")
@click.option("--name", help="What to call it. Default: REFERENCE.")
@click.option("--insecure", is_flag=True, help="Allow plain HTTP and unverified TLS.")
@quiet_option
def pull(reference: str, name: str | None, insecure: bool, quiet: bool) -> None:
    """Fetch an image, such as python:3.12, from a registry, and print its digest."""
    with hutch.connect() as client, transfer(reference, quiet) as show:
        pulled = client.images.pull(
            reference, name=name, insecure=insecure,
            on_progress=lambda event: show(event.downloaded_bytes, None, f"{reference}: {event.stage}"),
        )  # fmt: skip
    click.echo(pulled.digest)


@image.command("import")
@click.argument("path", type=click.Path(exists=True))
@click.argument("name", required=False)
@click.option("--digest", help="Refuse the image unless it has this digest.")
@quiet_option
def import_(path: str, name: str | None, digest: str | None, quiet: bool) -> None:
    """Store an image as NAME, and print its digest.

    PATH is an OCI layout or archive, a `docker save` archive, or a tarball of a root file system.
    """
    with hutch.connect() as client, transfer(path, quiet) as show:
        stored = client.images.import_(
            path, name=name, digest=digest,
            on_progress=lambda done, total: show(done, total, "unpacking" if done == total else None),
        )  # fmt: skip
    click.echo(stored.digest)


@image.command()
@click.argument("name")
@click.argument("path", type=click.Path(dir_okay=False))
@quiet_option
def export(name: str, path: str, quiet: bool) -> None:
    """Write an image as an OCI archive, and print its digest."""
    with hutch.connect() as client, transfer(path, quiet) as show:
        digest = client.images.export(name, path, on_progress=show)
    click.echo(digest)


@image.command()
@json_option
def ls(as_json: bool) -> None:
    """List images."""
    with hutch.connect() as client:
        images = client.images.list()
    if as_json:
        print_json(images)
        return
    rows = [
        (name, found.digest.removeprefix("sha256:")[:12], f"{found.size / 2**20:.1f} MiB", moment(found.created_at))
        for found in images
        for name in found.names or ["-"]
    ]
    print_table(("NAME", "DIGEST", "COMPRESSED", "STORED"), rows)


@image.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def rm(names: tuple[str, ...]) -> None:
    """Remove images. Computers and snapshots that have one keep it."""
    with hutch.connect() as client:
        for name in names:
            client.images.delete(name)
