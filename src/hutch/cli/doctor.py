"""`hutch doctor`."""

import sys

import click

from hutch._checks import examine
from hutch.cli.show import json_option, print_json


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Say what works on this machine, and how to fix what does not.

    It exits with 1 if no Computer can run.
    """
    findings = []
    for finding in examine():
        findings.append(finding)
        if not as_json:
            mark, colour = (
                ("ok", "green") if finding.works else ("FAIL", "red") if finding.needed else ("off", "yellow")
            )
            detail = finding.detail.replace("\n", "\n" + " " * 18)
            click.echo(f"{click.style(f'{mark:<4}', fg=colour)}  {finding.name:<11} {detail}")
    if as_json:
        print_json(findings)
    sys.exit(any(finding.needed and not finding.works for finding in findings))
