"""`hutch network`."""

import click

import hutch
from hutch.cli.options import computer_names
from hutch.cli.show import json_option, moment, print_json, print_listing, print_table


@click.group()
def network() -> None:
    """Show and change the hosts that a Computer may reach.

    A HOST is example.com, *.example.com, *, an address or a range such as 10.0.0.0/8, with an optional :port.
    """


@network.command()
@click.argument("name", shell_complete=computer_names)
@json_option
def ls(name: str, as_json: bool) -> None:
    """List what a Computer may reach, and what it was lately refused."""
    with hutch.connect() as client:
        state = client.get(name).network.get()
    if as_json:
        print_json(state)
        return
    print_table(("ALLOWED",), [(entry,) for entry in state.allow or ["nothing"]])
    if state.rules:
        click.echo()
        print_table(("RULE FOR", "SETS"), [(host, ", ".join(names)) for host, names in state.rules.items()])
    if state.refused:
        click.echo()
        rows = [(one.host, one.port or "DNS", one.count, moment(one.last_at), one.reason) for one in state.refused]
        print_table(("REFUSED", "PORT", "TIMES", "LAST", "WHY"), rows)


@network.command()
@click.argument("name", shell_complete=computer_names)
@json_option
def log(name: str, as_json: bool) -> None:
    """List a Computer's recent connections, and the secrets that each used."""
    with hutch.connect() as client:
        connections = client.get(name).network.log()
    rows = []
    for one in connections:
        state = "refused" if not one.allowed else "ended" if one.ended_at else "open"
        secrets = ", ".join([*one.secrets, *(f"{name} (stand-in only)" for name in one.stand_ins)])
        where = moment(one.started_at), one.host, one.port or "DNS"
        rows.append((*where, state, one.sent_bytes, one.received_bytes, secrets, one.note or ""))
    print_listing(connections, as_json, ("BEGAN", "HOST", "PORT", "STATE", "SENT", "RECEIVED", "SECRETS", "NOTE"), rows)


@network.command()
@click.argument("name", shell_complete=computer_names)
@click.argument("hosts", metavar="HOST...", nargs=-1, required=True)
def allow(name: str, hosts: tuple[str, ...]) -> None:
    """Let a Computer reach more hosts."""
    with hutch.connect() as client:
        _print_allowed(name, client.get(name).network.allow(*hosts).allow)


@network.command()
@click.argument("name", shell_complete=computer_names)
@click.argument("hosts", metavar="HOST...", nargs=-1, required=True)
def remove(name: str, hosts: tuple[str, ...]) -> None:
    """Take entries off its list, and close the connections that needed them."""
    with hutch.connect() as client:
        _print_allowed(name, client.get(name).network.remove(*hosts).allow)


@network.command("set")
@click.argument("name", shell_complete=computer_names)
@click.argument("hosts", metavar="[HOST]...", nargs=-1)
def replace(name: str, hosts: tuple[str, ...]) -> None:
    """Replace its list. With no HOST, cut it off."""
    with hutch.connect() as client:
        _print_allowed(name, client.get(name).network.set(hosts).allow)


def _print_allowed(name: str, entries: list[str]) -> None:
    click.echo(f"{name} may reach: {', '.join(entries) or 'nothing'}")
