"""What is public lasts for ever, so `public_api.txt` pins it. Lines may be added or grow, and never go or shrink.

After adding something on purpose, run this file as a script to write the list again.
"""

import ast
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import click
import msgspec

import hutch.client
from hutch.cli import main
from hutch.client.face import Blocking
from hutch.contract.table import OPERATIONS

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = (
    "",
    ".contract",
    ".tools",
    ".fleet",
    ".integrations.mcp",
    ".integrations.inspect",
    ".integrations.deepagents",
    ".integrations.openai_agents",
)
INSTALLED_APART = ("harbor", "mini_swe_agent")
"""Integrations that cannot be imported beside the others."""


def _parameters(function):
    return " ".join(name for name in inspect.signature(function).parameters if name != "self")


def _methods(kind):
    for name, member in vars(kind).items():
        if inspect.isfunction(member) and (name[0] != "_" or name == "__init__"):
            yield f"method {kind.__name__}.{name}: {_parameters(member)}"


def _python():
    for module in (importlib.import_module(f"hutch{name}") for name in MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            detail = (
                _parameters(value) if inspect.isfunction(value) else " ".join(getattr(value, "__struct_fields__", ()))
            )
            yield f"name {module.__name__}.{name}: {detail}"
            if (inspect.isclass(value) and module.__name__ in ("hutch.tools", "hutch.fleet")) or name == "Host":
                yield from _methods(value)
    for name in INSTALLED_APART:
        source = Path(hutch.__file__).with_name("integrations") / f"{name}.py"
        (exported,) = re.findall(r"^__all__ = (.*)", source.read_text(), re.MULTILINE)
        yield from (f"name hutch.integrations.{name}.{each}:" for each in ast.literal_eval(exported))
    for found in pkgutil.iter_modules(hutch.client.__path__):
        for kind in vars(importlib.import_module(f"hutch.client.{found.name}")).values():
            if inspect.isclass(kind) and issubclass(kind, Blocking) and kind is not Blocking:
                yield from (line for line in _methods(kind) if ".__init__:" not in line)  # Only the SDK makes these.


def _commands(command, path):
    flags = [flag for option in command.params if isinstance(option, click.Option) for flag in option.opts]
    yield f"command {path}: {' '.join(flags)}"
    if isinstance(command, click.Group):
        for name in command.list_commands(None):
            yield from _commands(command.get_command(None, name), f"{path} {name}")


def _route(row):
    """A shape that `hutch.contract` does not export is still public as JSON, so its keys are pinned here."""
    _, shapes = msgspec.json.schema_components([row.input, row.output])
    keys = [
        f"{name}({' '.join(shape['properties'])})"
        for name, shape in sorted(shapes.items())
        if name not in hutch.contract.__all__ and shape.get("properties")
    ]
    return f"route {row.method} {row.path}: {row.input.__name__} {row.output.__name__} {' '.join(keys)}"


def surface():
    routes = map(_route, OPERATIONS.values())
    return sorted({line.strip() for line in (*_python(), *_commands(main, "hutch"), *routes)})


def test_the_public_surface_is_the_pinned_one():
    assert surface() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
