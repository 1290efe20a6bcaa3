"""`hutch e2b`."""

import contextlib
import os
import shlex
import signal
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

import click

import hutch
from hutch._home import find_home
from hutch.cli.progress import BuildLog, quiet_option
from hutch.contract import E2bAccess, HutchError

_CHECK_SECONDS = 1
_LANGUAGES = {"r": "r-base-core", "java": "default-jdk-headless"}
_MIRRORS = ("PIP_INDEX_URL", "PIP_TRUSTED_HOST", "NPM_CONFIG_REGISTRY")
_BUNDLES = {
    "SSL_CERT_FILE": "e2b-roots.pem",
    "REQUESTS_CA_BUNDLE": "e2b-requests-roots.pem",
    "CURL_CA_BUNDLE": "e2b-curl-roots.pem",
    "NODE_EXTRA_CA_CERTS": "e2b-node-roots.pem",
}
_OTHER_SETTINGS = ("E2B_DEBUG", "E2B_ACCESS_TOKEN")
"""They would send an SDK elsewhere, or hand the host a credential that is not meant for it."""


@click.group()
def e2b() -> None:
    """Run code that was written for E2B."""


def _connect() -> "hutch.Client":
    if os.environ.get("HUTCH_URL"):
        raise click.ClickException("E2B's protocol is served on the host's loopback. Unset HUTCH_URL, or run it there.")
    return hutch.connect()


def _variables(access: E2bAccess) -> dict[str, str]:
    """With files of the roots that are trusted now and the home's, so that a program still reaches its model."""
    variables = dict(access.env)
    for name, file in _BUNDLES.items():
        path = Path(find_home(), file)
        adds = name == "NODE_EXTRA_CA_CERTS"
        earlier = os.environ.get(name) or (None if adds else ssl.get_default_verify_paths().cafile)
        roots = Path(earlier).read_bytes() if earlier and os.path.isfile(earlier) else b""
        if roots or adds:  # The home's root alone would take the place of all others.
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as new:
                new.write(roots if access.authority.encode() in roots else roots + b"\n" + access.authority.encode())
            os.replace(new.name, path)
            variables[name] = str(path)
    if any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in os.environ):
        listed = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "").split(",")
        direct = ",".join(dict.fromkeys(filter(None, [*listed, "127.0.0.1", "localhost", ".localhost"])))
        variables |= {} if listed == ["*"] else {"no_proxy": direct, "NO_PROXY": direct}
    return variables


@e2b.command()
def env() -> None:
    """Print the variables that point E2B's SDKs at this home's host, which then stays until `hutch stop`.

    Use it as: eval "$(hutch e2b env)"
    """
    with _connect() as client:
        variables = _variables(client.serve_e2b(stay=True))
    for name, value in variables.items():
        click.echo(f"export {name}={shlex.quote(value)}")
    if stale := [name for name in _OTHER_SETTINGS if name in os.environ]:
        click.echo(f"unset {' '.join(stale)}")


@e2b.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...]) -> None:
    """Run a program whose E2B sandboxes are this home's Computers. Exits with the program's code."""
    with _connect() as client:
        inherited = {name: value for name, value in os.environ.items() if name not in _OTHER_SETTINGS}
        try:
            program = subprocess.Popen(command, env=inherited | _variables(client.serve_e2b()), close_fds=False)
        except OSError as error:
            click.echo(f"hutch: cannot run {command[0]}: {error.strerror}", err=True)
            sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda caught, _: program.send_signal(caught))
        for number in (signal.SIGINT, signal.SIGQUIT):  # A terminal sends these to the program too.
            signal.signal(number, signal.SIG_IGN)
        while program.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                program.wait(_CHECK_SECONDS)
                break
            with contextlib.suppress(HutchError):  # Asking keeps the host from exiting, and replaces one that died.
                client.info()
    sys.exit(program.returncode if program.returncode >= 0 else 128 - program.returncode)


@e2b.command()
@click.argument("entries", metavar="[ENTRY]...", nargs=-1)
@click.option("--none", "nothing", is_flag=True, help="Let sandboxes and their builds reach nothing.")
def allow(entries: tuple[str, ...], nothing: bool) -> None:
    """Print or replace the most that any sandbox may reach. At first that is '*': every public host."""
    if entries and nothing:
        raise click.UsageError("Give entries or --none, and not both.")
    with _connect() as client:
        for entry in client.serve_e2b(allow=entries if entries or nothing else None).allow:
            click.echo(entry)


@e2b.command()
@click.option("--from", "image", default="python:3.13-slim", show_default=True, help="An image that has apt-get.")
@click.option("--language", type=click.Choice(_LANGUAGES), multiple=True, help="One more for the interpreter.")
@quiet_option
def setup(image: str, language: tuple[str, ...], quiet: bool) -> None:
    """Build the templates `base` and `code-interpreter-v1`, which until then are the `host` image.

    PIP_INDEX_URL, PIP_TRUSTED_HOST and NPM_CONFIG_REGISTRY are passed on to the build.
    """
    text = Path(__file__).with_name("e2b.Dockerfile").read_text()
    arguments = {name: os.environ[name] for name in _MIRRORS if name in os.environ}
    arguments |= {"FROM": image, "PACKAGES": " ".join(sorted({_LANGUAGES[name] for name in language}))}
    with _connect() as client, BuildLog(quiet) as log:
        reach = client.serve_e2b().allow
        for name in ("base", "code-interpreter-v1"):
            built = client.images.build(
                text=text, name=name, target=name, build_args=arguments, allow=reach, on_progress=log.show
            )
            click.echo(f"{name} {built.digest}")
