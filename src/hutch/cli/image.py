"""`hutch image`."""

import os
import sys
from pathlib import Path
from typing import Any

import click

import hutch
from hutch.cli.progress import BuildLog, local_faults, quiet_option, transfer
from hutch.cli.show import json_option, moment, print_listing


@click.group()
def image() -> None:
    """Pull, build, import, export, list and remove images."""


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


def _secret(text: str) -> tuple[str, bytes]:
    """As Docker spells one. With only an id, its value is the variable of that name."""
    options = {key: value for key, _, value in (part.partition("=") for part in text.split(","))}
    if not (name := options.get("id")) or options.keys() - {"id", "src", "source", "env", "type"}:
        raise click.BadParameter("Write id=NAME,src=FILE or id=NAME,env=VARIABLE.", param_hint="--secret")
    source = options.get("src") or options.get("source")
    if source and options.get("type") != "env":
        return name, Path(source).expanduser().read_bytes()
    if (variable := options.get("env") or source or name) not in os.environ:
        raise click.BadParameter(f"{variable} is not set here.", param_hint="--secret")
    return name, os.fsencode(os.environ[variable])


@image.command()
@click.argument("path", type=click.Path(exists=True, file_okay=False))
@click.option("-t", "--name", "--tag", "name", help="What to call it. Default: its digest.")
@click.option("-f", "--file", metavar="FILE", help="The Dockerfile, or - for stdin. Default: PATH/Dockerfile.")
@click.option("--build-arg", metavar="NAME[=VALUE]", multiple=True, help="A value for an ARG.")
@click.option("--target", metavar="STAGE", help="The stage to build. Default: the last.")
@click.option("--no-cache", is_flag=True, help="Run every step again.")
@click.option("--allow", metavar="HOST", multiple=True, help="A host that RUN may reach. Default: every public one.")
@click.option("--offline", is_flag=True, help="RUN may reach no host.")
@click.option("--secret", metavar="id=NAME,src=FILE", multiple=True, help="For RUN --mount=type=secret. Or env=NAME.")
@click.option("--label", metavar="KEY=VALUE", multiple=True, help="A label of the image.")
@click.option("--memory", "memory_mib", metavar="MIB", type=int, help="Each RUN's limit. Default: a Computer's.")
@click.option("--real-users", is_flag=True, help="Refuse a step that involves users who would be faked.")
@click.option("-q", "--quiet", is_flag=True, help="Show no steps or output.")
def build(path: str, file: str | None, allow: tuple[str, ...], offline: bool, quiet: bool, **given: Any) -> None:
    """Build an image from the folder PATH and its Dockerfile, and print its digest."""
    if allow and offline:
        raise click.UsageError("Give --allow or --offline, not both.")
    arguments = (entry.partition("=") for entry in given.pop("build_arg"))
    build_args = {
        name: value if equals else os.environ[name] for name, equals, value in arguments if equals or name in os.environ
    }
    labels = {key: value for key, _, value in (label.partition("=") for label in given.pop("label"))}
    with local_faults(path), hutch.connect() as client, BuildLog(quiet) as log:
        built = client.images.build(
            path, dockerfile=os.path.abspath(file) if file and file != "-" else None,
            text=sys.stdin.read() if file == "-" else None, build_args=build_args, labels=labels,
            allow=allow or (() if offline else None), secrets=dict(map(_secret, given.pop("secret"))),
            on_progress=log.show, **given,
        )  # fmt: skip
    click.echo(built.digest)


@image.command()
@click.argument("source")
@click.argument("named", metavar="[NAME]", required=False)
@click.option("--name", help="What to call it. Default: its digest.")
@click.option("--snapshot", is_flag=True, help="SOURCE is a snapshot, even if a Computer has that name.")
@click.option("-c", "--change", metavar="LINE", multiple=True, help="A setting, such as 'ENV A=b' or 'WORKDIR /app'.")
def commit(source: str, named: str | None, name: str | None, snapshot: bool, change: tuple[str, ...]) -> None:
    """Make an image of the files of SOURCE, a Computer or a snapshot, and print its digest."""
    with hutch.connect() as client:
        if snapshot or source not in [computer.name for computer in client.computers()]:
            made = client.images.commit(snapshot=source, name=name or named, changes=change)
        else:
            made = client.images.commit(source, name=name or named, changes=change)
    click.echo(made.digest)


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
    rows = [
        (name, found.digest.removeprefix("sha256:")[:12], f"{found.size / 2**20:.1f} MiB", moment(found.created_at))
        for found in images
        for name in found.names or ["-"]
    ]
    print_listing(images, as_json, ("NAME", "DIGEST", "COMPRESSED", "STORED"), rows)


@image.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def rm(names: tuple[str, ...]) -> None:
    """Remove images. Computers and snapshots that have one keep it."""
    with hutch.connect() as client:
        for name in names:
            client.images.delete(name)


@image.command()
@click.option("-a", "--all", "everything", is_flag=True, help="Also named images that no Computer or snapshot has.")
def prune(everything: bool) -> None:
    """Remove the cache of builds, and unused images that have no name."""
    with hutch.connect() as client:
        pruned = client.images.prune(all=everything)
    for name in pruned.images:
        click.echo(name)
    counts = f"images: {len(pruned.images)}, cached steps: {pruned.steps}, cache mounts: {pruned.cache_mounts}"
    click.echo(f"Removed {counts}.", err=True)
