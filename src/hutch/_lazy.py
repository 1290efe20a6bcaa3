"""A package's exports, imported on first use: a short program should pay only for what it uses."""

import importlib
from collections.abc import Callable
from typing import Any


def exporter(package: dict[str, Any], *modules: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of a package whose `__all__` is found in `modules`, which are tried in turn."""

    def find(name: str) -> Any:
        if name in package["__all__"]:
            for module in map(importlib.import_module, modules):
                if name in vars(module):
                    return package.setdefault(name, vars(module)[name])
        raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")

    return find, lambda: sorted(package["__all__"])
