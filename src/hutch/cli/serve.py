"""`hutch serve` and `hutch stop`."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import select
import signal
import sys

import click
import uvloop

import hutch
from hutch import _linux
from hutch._home import EXIT_HOME_IN_USE, EXIT_RESTART, find_home
from hutch.cli.options import Seconds
from hutch.contract import RESERVED_PORTS, HostUnavailableError


@click.command()
@click.option("--listen", metavar="HOST:PORT", default="auto", help="Default: a loopback port that the home remembers.")
@click.option("--preview-domain", default="localhost", help="Previews are its subdomains. Default: localhost.")
@click.option("--reserved-ports", metavar="PORT,...", help="Ports that are never previewed. Default: 8080,7681.")
@click.option("--tls", is_flag=True, help="Speak TLS, with the home's own authority. Clients trust its host-ca.pem.")
@click.option("--tls-name", "tls_names", metavar="NAME", multiple=True, help="Another name or address for --tls.")
@click.option("--tls-cert", metavar="FILE", help="Speak TLS with this certificate and its chain, in PEM.")
@click.option("--tls-key", metavar="FILE", help="Its key. Default: in the same file.")
@click.option("--exit-after", metavar="SECONDS", type=Seconds(0), help="Exit once unused for this long.")
@click.option("--supervised", is_flag=True, hidden=True)
def serve(
    listen: str, preview_domain: str, reserved_ports: str | None, exit_after: float | None, supervised: bool,
    tls: bool, tls_names: tuple[str, ...], tls_cert: str | None, tls_key: str | None,
) -> None:  # fmt: skip
    """Serve the home HUTCH_HOME, on its unix socket and on TCP.

    TCP needs HUTCH_TOKEN, or else the `token` file in the home. On Ctrl-C or SIGTERM guests keep running, and a
    host that starts within ten minutes adopts them.
    """
    ports = [click.IntRange(1, 65535)(port) for port in (reserved_ports or "").split(",") if port]
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # Each guest and each client takes a descriptor.
    host = hutch.AsyncHost(
        listen=listen, token=os.environ.get("HUTCH_TOKEN", "").strip(), preview_domain=preview_domain,
        reserved_ports=RESERVED_PORTS if reserved_ports is None else ports,
        tls=tls, tls_names=tls_names, tls_cert=tls_cert, tls_key=tls_key,
    )  # fmt: skip
    try:
        if uvloop.run(_serve(host, exit_after, bool(tls or tls_names) and not tls_cert)) and supervised:
            sys.exit(EXIT_RESTART)
    except HostUnavailableError as error:
        if not error.details.get("homeInUse"):
            raise
        click.echo(f"hutch: {error.message}", err=True)
        sys.exit(EXIT_HOME_IN_USE)


async def _serve(host: "hutch.AsyncHost", exit_after: float | None, signs_itself: bool) -> bool:
    """Returns whether a signal ended it."""
    async with host:
        waiting = asyncio.create_task(host.wait(unused_seconds=exit_after))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, waiting.cancel)
        if signs_itself:
            click.echo(f"Give clients a copy of {find_home()}/host-ca.pem to trust, as HUTCH_CA_CERT.", err=True)
        click.echo(f"Serving {find_home()} on {(await host.info()).url}", err=True)
        gc.freeze()  # What is loaded by now stays, so no later collection need walk it.
        await asyncio.wait([waiting])
        await host.close(sleep=False)
    return waiting.cancelled()


@click.command()
def stop() -> None:
    """Put every Computer to sleep and end the host."""
    remote = os.environ.get("HUTCH_URL")
    if remote or os.path.exists(find_home()):  # A host that died may have left guests, which only another can end.
        with hutch.connect() as client:
            pid = client.stop().pid
        with contextlib.suppress(ProcessLookupError):
            if not remote:
                select.select([_linux.pidfd_open(pid)], [], [], 10)
