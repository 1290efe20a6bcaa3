"""`hutch vm`."""

import time

import click

import hutch
from hutch.cli.show import json_option, moment, print_json, print_table


@click.group()
def vm() -> None:
    """Build, list and remove the images that VMs boot."""


@vm.command()
@click.argument("name")
@click.option("-p", "--package", "packages", metavar="NAME,...", multiple=True, help="More of Debian's packages.")
@click.option("--suite", default="bookworm", show_default=True, help="The release of Debian.")
@click.option("--mirror", metavar="URL", help="Where to fetch packages. Default: Debian's own.")
@click.option("--disk", metavar="GIB", default=32, show_default=True, help="The size of each Computer's disk.")
def build(name: str, packages: tuple[str, ...], suite: str, mirror: str | None, disk: int) -> None:
    """Build the image of the backend vm-NAME, and print its digest."""
    began = time.monotonic()
    with hutch.connect() as client:
        image = client.vms.build(
            name, packages=[package for group in packages for package in group.replace(",", " ").split()],
            suite=suite, mirror=mirror, disk_gib=disk,
            on_progress=lambda step: click.echo(f"{time.monotonic() - began:4.0f} s  {step}", err=True),
        )  # fmt: skip
        click.echo(f"VMs run under {client.vms.list().acceleration}.", err=True)
    click.echo(f"Try it: hutch run --backends vm-{name} 'uname -r'", err=True)
    click.echo(image.digest)


@vm.command()
@json_option
def ls(as_json: bool) -> None:
    """List VM images, and say whether VMs run under KVM."""
    with hutch.connect() as client:
        found = client.vms.list()
    if as_json:
        print_json(found.images)
        return
    rows = [
        (image.name, f"vm-{image.name}", image.suite, image.kernel, f"{image.size >> 20} MiB", moment(image.created_at))
        for image in found.images
    ]
    print_table(("NAME", "BACKEND", "SUITE", "KERNEL", "SIZE", "BUILT"), rows)
    click.echo(found.acceleration, err=True)


@vm.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def rm(names: tuple[str, ...]) -> None:
    """Remove VM images. Computers that have booted one keep it."""
    with hutch.connect() as client:
        for name in names:
            client.vms.delete(name)
