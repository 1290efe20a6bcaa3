"""`hutch ui`."""

import contextlib
import html
import os
import signal
import tempfile
import threading
import time
import webbrowser
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import click

import hutch
from hutch.cli.options import computer_names
from hutch.contract import ForbiddenError, HostUnavailableError

_CHECK_SECONDS = 5


@click.command()
@click.option("--no-open", is_flag=True, help="Print a link that holds the token, and open no browser.")
@click.option(
    "-c",
    "--computer",
    "computers",
    metavar="NAME",
    multiple=True,
    help="Reach only this Computer.",
    shell_complete=computer_names,
)
@click.option(
    "--ttl", metavar="SECONDS", default=43_200, type=click.IntRange(1, 604_800), help="End after this. Default: 12 h."
)
def ui(no_open: bool, computers: tuple[str, ...], ttl: int) -> None:
    """Open the console in a browser.

    It signs in with a token of its own, which is revoked when this command ends.
    """
    with hutch.connect() as client:
        url = _address(client.info().url)
        try:
            made = client.tokens.create(
                f"console-{os.urandom(4).hex()}", computers=computers or None, ttl_ms=ttl * 1000, temporary=True
            )
        except ForbiddenError:
            raise click.ClickException(f"This token cannot make others. Open {url}/ and paste it there.") from None
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _leave)
    link = f"{url}/#token={made.token}"  # A browser sends no fragment, to the host or in a Referer.
    # This client starts no host, so that `hutch stop` stays in force.
    with hutch.connect(start=False, retry_seconds=1) as client, contextlib.ExitStack() as stack:
        stack.callback(_revoke, client, made.name)
        if no_open:
            click.echo(link)
        else:
            # A browser's own program may not return until it is closed.
            threading.Thread(target=_open, args=(stack.enter_context(_launcher(link)), link), daemon=True).start()
        click.echo(f"The console is at {url}/. Press Ctrl-C to sign it out.", err=True)
        deadline = time.time() + ttl
        while (left := deadline - time.time()) > 0:
            with contextlib.suppress(HostUnavailableError):  # The page goes on once a host is back.
                client.info()  # A background host exits when nobody has asked it anything for a while.
            time.sleep(min(left, _CHECK_SECONDS))
        click.echo("The console's token has expired. Run `hutch ui` again.", err=True)


def _address(listening: str | None) -> str:
    """Where a browser on this machine reaches the host."""
    if not (url := os.environ.get("HUTCH_URL") or listening):
        raise click.ClickException("This host does not listen on TCP. Start it with an address to listen on.")
    return url.rstrip("/").replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")


@contextlib.contextmanager
def _launcher(link: str) -> Iterator[Path]:
    """A private page that leads to `link`. The link itself would be in the browser's arguments, for all to read."""
    with tempfile.TemporaryDirectory(prefix="hutch-ui-") as folder:
        page = Path(folder, "console.html")
        page.write_text(
            f'<!doctype html><meta charset="utf-8"><meta http-equiv="refresh" content="0;url={html.escape(link)}">'
            "<title>Hutch</title>"
        )
        yield page


def _open(page: Path, link: str) -> None:
    if webbrowser.open(page.as_uri()):
        click.echo("If the browser does not show it, run `hutch ui --no-open` for a link.", err=True)
    else:
        click.echo(f"No browser could be started. Open this link, and keep it to yourself:\n{link}", err=True)


def _leave(number: int, frame: FrameType | None) -> None:
    raise SystemExit(0)


def _revoke(client: "hutch.Client", name: str) -> None:
    try:
        client.tokens.revoke(name)
    except HostUnavailableError:
        if os.environ.get("HUTCH_URL"):  # Otherwise the next host sees at once that this process has ended.
            click.echo(f"The host is gone. Once it is back, run `hutch token revoke {name}`.", err=True)
