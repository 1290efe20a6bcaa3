"""The operations that a model may call, with their schemas."""

import functools
from typing import Any, Literal

import msgspec

from hutch.contract.commands import CommandRequest, CommandResult, ModelResult, command_request_shape
from hutch.contract.operation import Operation
from hutch.contract.seam import ORDINARY_BUDGET, Budget
from hutch.contract.shape import Reply
from hutch.contract.table import OPERATIONS

_HOSTS_KEYS = ("requestId", "requestScope")
"""Set by the code around a model, never by the model."""
_TOOLS = {operation.tool: operation for operation in OPERATIONS.values() if operation.tool}


class Capability(Reply, frozen=True):
    id: str
    name: str
    kind: Literal["read", "write"]
    description: str
    parameters: dict[str, Any]
    output: dict[str, Any]

    @property
    def operation(self) -> str:
        """What to give to `computer.call`."""
        return _TOOLS[self.id].name

    @property
    def destructive(self) -> bool:
        """It can overwrite, remove or end something."""
        return _TOOLS[self.id].destructive


@functools.lru_cache(16)
def capabilities(budget: Budget = ORDINARY_BUDGET) -> tuple[Capability, ...]:
    """`budget` bounds every `timeoutMs`."""
    return tuple(_capability(name, operation, budget) for name, operation in _TOOLS.items())


def _capability(name: str, operation: Operation, budget: Budget) -> Capability:
    parameters = _schema(command_request_shape(budget) if operation.input is CommandRequest else operation.input)
    added = [
        field.encode_name for field in msgspec.structs.fields(operation.input) if field.name in operation.input._added
    ]
    for key in (*_HOSTS_KEYS, *added):  # A model's tools stay as they were released.
        parameters["properties"].pop(key, None)
    if timeout := parameters["properties"].get("timeoutMs"):
        timeout.update(maximum=budget.maximum_time_ms, default=budget.timeout(None))
    output = _schema(ModelResult if operation.output is CommandResult else operation.output)
    return Capability(
        name, name, "read" if operation.effect == "reads" else "write", operation.summary, parameters, output
    )


def _schema(shape: type[Any]) -> Any:
    """With no references, which not every model's API follows."""
    (top,), components = msgspec.json.schema_components([shape], ref_template="{name}")

    def inline(value: Any) -> Any:
        if isinstance(value, dict):
            return inline(components[value["$ref"]]) if "$ref" in value else {k: inline(v) for k, v in value.items()}
        return [inline(item) for item in value] if isinstance(value, list) else value

    return inline(top)
