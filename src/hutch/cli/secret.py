"""`hutch secret`."""

import os
import sys

import click

import hutch
from hutch.cli.show import json_option, moment, print_listing
from hutch.contract import DEFAULT_SECRET_HEADERS, MAX_SECRET_LENGTH


@click.group()
def secret() -> None:
    """Store secrets that a Computer can use and cannot read."""


def _read_value(name: str, variable: str | None) -> str:
    if variable is not None:
        if variable not in os.environ:  # It is not quoted, in case the shell has put the value there.
            raise click.BadParameter("no such variable is set. Give its name, with no $.", param_hint="--from-env")
        return os.environ[variable]
    if sys.stdin.isatty():
        return str(click.prompt(f"Value of {name}", hide_input=True, err=True))
    try:
        return sys.stdin.buffer.read(4 * MAX_SECRET_LENGTH + 16).decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise click.ClickException("The value on stdin is not UTF-8 text.") from None


@secret.command("set", context_settings={"allow_extra_args": True})
@click.argument("name")
@click.option(
    "--host", "hosts", metavar="HOST", multiple=True, required=True, help="Where it may go: a name or *.example.com."
)
@click.option("--header", "headers", metavar="NAME", multiple=True, help="Default: Authorization and API-key headers.")
@click.option("--from-env", "variable", metavar="VARIABLE", help="Read the value from this variable.")
@click.pass_context
def store(
    context: click.Context, name: str, hosts: tuple[str, ...], headers: tuple[str, ...], variable: str | None
) -> None:
    """Store or replace a secret, whose value is read from stdin. Give it to a Computer with --secret NAME."""
    if context.args or "=" in name:
        raise click.UsageError("A value is never an argument, which others can read. Send it on stdin, or --from-env.")
    if not (value := _read_value(name, variable)):
        raise click.ClickException("The value is empty, so nothing was stored.")
    with hutch.connect() as client:
        info = client.secrets.set(name, value, hosts=hosts, headers=headers or DEFAULT_SECRET_HEADERS)
    click.echo(f"{info.name} may go to: {', '.join(info.hosts)}")


@secret.command()
@json_option
def ls(as_json: bool) -> None:
    """List secrets, without their values."""
    with hutch.connect() as client:
        secrets = client.secrets.list()
    rows = []
    for info in secrets:
        headers = "default" if info.headers == DEFAULT_SECRET_HEADERS else ",".join(info.headers)
        when = moment(info.updated_at) if info.has_value else "no value: set it again"
        rows.append((info.name, ",".join(info.hosts) or "by rules", headers, when))
    print_listing(secrets, as_json, ("NAME", "HOSTS", "HEADERS", "SET"), rows)


@secret.command()
@click.argument("name")
def rm(name: str) -> None:
    """Delete a secret, and close the connections that used it."""
    with hutch.connect() as client:
        if not client.secrets.delete(name).deleted:
            raise click.ClickException(f"There is no secret named {name!r}. See `hutch secret ls`.")
