"""`hutch token`."""

import click

import hutch
from hutch.cli.options import computer_names
from hutch.cli.show import json_option, moment, print_listing


@click.group()
def token() -> None:
    """Create, list and revoke tokens that reach only named Computers."""


@token.command()
@click.argument("name")
@click.option(
    "-c",
    "--computer",
    "computers",
    metavar="NAME",
    multiple=True,
    help="A Computer that it reaches.",
    shell_complete=computer_names,
)
@click.option("--all", "every", is_flag=True, help="It reaches every Computer.")
@click.option("--budget", metavar="SECONDS", default=120, type=click.IntRange(1, 86_400), help="Its longest command.")
@click.option("--carriage", is_flag=True, help="It may send env and stdin.")
@click.option("--ttl", metavar="SECONDS", type=click.IntRange(1), help="It expires after this long.")
def create(name: str, computers: tuple[str, ...], every: bool, budget: int, carriage: bool, ttl: int | None) -> None:
    """Create a token and print it. It cannot be shown again."""
    if every == bool(computers):
        raise click.UsageError("Give either --computer NAME, once for each, or --all.")
    with hutch.connect() as client:
        made = client.tokens.create(
            name, computers=computers or None, budget=hutch.Budget(budget * 1000), carriage=carriage,
            ttl_ms=ttl and ttl * 1000,
        )  # fmt: skip
    click.echo(made.token)


@token.command()
@json_option
def ls(as_json: bool) -> None:
    """List tokens."""
    with hutch.connect() as client:
        tokens = client.tokens.list().tokens
    rows = []
    for info in tokens:
        reach = "all" if info.computers is None else ",".join(info.computers)
        budget = f"{info.budget.maximum_time_ms / 1000:g} s"
        rows.append((info.name, reach, budget, "yes" if info.carriage else "no", moment(info.expires_at)))
    print_listing(tokens, as_json, ("NAME", "COMPUTERS", "BUDGET", "CARRIAGE", "EXPIRES"), rows)


@token.command()
@click.argument("name")
def revoke(name: str) -> None:
    """Revoke a token, and close the connections that use it."""
    with hutch.connect() as client:
        if not client.tokens.revoke(name).revoked:
            raise click.ClickException(f"There is no token named {name!r}. See `hutch token ls`.")
