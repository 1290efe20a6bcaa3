"""The command line. Each command's module is imported only when it is run, so that `hutch run` starts quickly."""

import importlib
import os
import sys

import click

from hutch.contract import HutchError

_GROUPS = {
    "Work in a Computer": {
        "run": "run:run",
        "shell": "shell:shell",
        "code": "code:code",
        "files": "files:files",
        "watch": "watch:watch",
        "cp": "cp:cp",
        "apply": "apply:apply",
        "ssh": "ssh:ssh",
        "ssh-config": "ssh:ssh_config",
    },
    "Computers": {
        "create": "computers:create",
        "ls": "computers:ls",
        "sleep": "computers:sleep",
        "pause": "computers:pause",
        "resume": "computers:resume",
        "rm": "computers:rm",
    },
    "Processes and previews": {
        "start": "processes:start",
        "ps": "processes:ps",
        "logs": "processes:logs",
        "write": "processes:write",
        "kill": "processes:kill",
        "preview": "preview:preview",
    },
    "Review, undo and fork": {
        "history": "computers:history",
        "steps": "steps:steps",
        "snapshot": "snapshot:snapshot",
    },
    "What a Computer has and may reach": {
        "image": "image:image",
        "compose": "compose:compose",
        "volume": "volume:volume",
        "network": "network:network",
        "secret": "secret:secret",
    },
    "Where it runs": {
        "vm": "vm:vm",
        "attach": "attach:attach",
        "backends": "backends:backends",
    },
    "Agents and people": {
        "mcp": "mcp:mcp",
        "e2b": "e2b:e2b",
        "ui": "ui:ui",
        "token": "token:token",
    },
    "The host": {
        "serve": "serve:serve",
        "stop": "serve:stop",
        "service": "service:service",
        "backup": "backup:backup",
        "doctor": "doctor:doctor",
        "completion": "completion:completion",
    },
}
_COMMANDS = {name: place for group in _GROUPS.values() for name, place in group.items()}


class _Commands(click.Group):
    def list_commands(self, context: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name not in _COMMANDS:
            return None
        module, _, function = _COMMANDS[name].partition(":")
        command: click.Command = getattr(importlib.import_module(f"hutch.cli.{module}"), function)
        return command

    def format_commands(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _COMMANDS))
        for title, names in _GROUPS.items():
            commands = {name: self.get_command(context, name) for name in names}
            with formatter.section(title):
                formatter.write_dl(
                    [(name.ljust(width), each.get_short_help_str(200)) for name, each in commands.items() if each]
                )

    def invoke(self, context: click.Context) -> None:
        try:
            super().invoke(context)
        except HutchError as error:
            click.echo(f"hutch: {error.message}", err=True)
            # `run` passes on its command's exit code, so its own failure has one that commands seldom use.
            context.exit(125 if context.invoked_subcommand == "run" else 1)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            context.exit(141)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="hutch", prog_name="hutch")
def main() -> None:
    """A durable Linux computer for an AI agent.

    Commands use the host at HUTCH_URL, or else the host of HUTCH_HOME, which they start if none is there.
    """
