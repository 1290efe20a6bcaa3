"""The table of operations, gathered from the modules that hold their shapes."""

import importlib
import pkgutil

from hutch import contract
from hutch.contract.operation import Operation

OPERATIONS: dict[str, Operation] = {
    operation.name: operation
    for module in pkgutil.iter_modules(contract.__path__)
    if module.name not in ("table", "catalog")
    for operation in getattr(importlib.import_module(f"hutch.contract.{module.name}"), "OPERATIONS", ())
}
