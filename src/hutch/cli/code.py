"""`hutch code`."""

import sys
from typing import get_args

import click

import hutch
from hutch.cli.options import Seconds, computer_names
from hutch.cli.show import json_option, print_json
from hutch.contract import OWNER_BUDGET_MS, Language, OutcomeUnknownError, OutputChunk, mint_request_id


@click.command()
@click.argument("name", shell_complete=computer_names)
@click.argument("source", metavar="[CODE]", required=False)
@click.option("-l", "--language", type=click.Choice(get_args(Language)), default="python")
@click.option("--context", metavar="NAME", default="default", help="Cells of one context share their state.")
@click.option("--timeout", metavar="SECONDS", type=Seconds(0.001, OWNER_BUDGET_MS / 1000), help="Default: 60.")
@json_option
def code(name: str, source: str | None, language: Language, context: str, timeout: float | None, as_json: bool) -> None:
    """Run a cell in a context that keeps its state. With no CODE, it is read from stdin.

    Results are printed as text; --json has every form of them, pictures too. Ctrl-C interrupts the cell.
    """

    def show(chunk: OutputChunk) -> None:
        click.echo(chunk.data, nl=False, err=chunk.stream == "stderr")

    if source is None:
        source = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")
    with hutch.connect() as client:
        computer, request_id = client.get(name), mint_request_id()
        try:
            result = computer.code.run(
                source, language, context, request_id=request_id, timeout_ms=round(timeout * 1000) if timeout else None,
                on_output=None if as_json else show,
            )  # fmt: skip
        except KeyboardInterrupt:
            computer.commands.cancel(request_id)
            sys.exit(130)
    if result.status == "unknown":
        raise OutcomeUnknownError("The guest was lost while the cell ran, so how it ended is unknown.")
    if as_json:
        print_json(result)
    else:
        for shown in result.results:
            click.echo(shown.get("text/plain", f"<{', '.join(shown)}>"))
        if result.error:
            click.echo(result.error.traceback or f"{result.error.name}: {result.error.value}", err=True)
    sys.exit(0 if result.status == "succeeded" else 1)
