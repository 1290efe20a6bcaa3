"""`hutch preview`."""

import click

import hutch
from hutch.cli.options import computer_names
from hutch.cli.show import json_option, print_json
from hutch.contract import MAX_PREVIEW_TTL_MS


@click.command()
@click.argument("name", shell_complete=computer_names)
@click.argument("port", type=click.IntRange(1, 65535), required=False)
@click.option("--ttl", metavar="SECONDS", type=click.IntRange(1, MAX_PREVIEW_TTL_MS // 1000), help="Default: a day.")
@click.option("--remove", is_flag=True, help="Stop exposing the port, and revoke its previews.")
@json_option
def preview(name: str, port: int | None, ttl: int | None, remove: bool, as_json: bool) -> None:
    """Print a URL for a server in a Computer.

    The port is exposed, unless a running process has claimed it. With no PORT, list the admitted ports.
    """
    if port is None and (remove or ttl):
        raise click.UsageError("Give the PORT.")
    reply: object
    with hutch.connect() as client:
        ports = client.get(name).ports
        if port is None:
            reply = admitted = ports.list().ports
            lines = list(map(str, admitted))
        elif remove:
            reply = removal = ports.remove(port)
            lines = ["removed" if removal.removed else "it was not exposed, and had no previews"]
        else:
            if port not in ports.list().ports:
                ports.expose(port)
            reply = made = ports.preview(port, ttl_ms=ttl and ttl * 1000)
            lines = [made.preview_url]
    if as_json:
        print_json(reply)
    elif lines:
        click.echo("\n".join(lines))
