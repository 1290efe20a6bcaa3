"""The `basic` toolset: one tool for each operation that the contract offers to a model."""

import functools
import posixpath
from typing import Any

import msgspec

from hutch import contract
from hutch.contract import Budget, Capability, InvalidRequestError
from hutch.tools._call import Call
from hutch.tools._results import ToolResult, lines, result, without_output
from hutch.tools._tool import Tool

_PATHS = ("path", "cwd")
_COMMAND_SHOWN = 256


def tools(budget: Budget) -> list[Tool]:
    capabilities = map(_for_a_model, contract.capabilities(budget))
    return [Tool(capability, functools.partial(_run, capability)) for capability in capabilities]


async def _run(tool: Capability, call: Call, values: dict[str, Any]) -> ToolResult:
    budget = call.conversation.budget
    for key in _PATHS:
        if isinstance(path := values.get(key), str):
            values[key] = _absolute(path)
    if isinstance(timeout := values.get("timeoutMs"), int):
        budget.timeout(timeout)
    elif "timeoutMs" in tool.parameters["properties"] and budget.maximum_time_ms < contract.DEFAULT_TIMEOUT_MS:
        values.setdefault("timeoutMs", budget.maximum_time_ms)
    if tool.operation in ("bash", "exec"):
        return _result(await call.computer.call(tool.operation, values, request_id=call.command_id()))
    return _result(await call.once(tool.operation, values))


def _for_a_model(capability: Capability) -> Capability:
    """Without titles, patterns and unions with null, which cost tokens and which several APIs refuse."""
    properties = {}
    for key, schema in capability.parameters["properties"].items():
        merged = schema | next((choice for choice in schema.get("anyOf", ()) if choice != {"type": "null"}), {})
        kept = {word: value for word, value in merged.items() if word not in ("anyOf", "pattern") and value is not None}
        if key in _PATHS:
            kept["description"] = f"Absolute, or relative to /workspace. {kept.get('description', '')}".strip()
        elif key == "backend":
            kept["description"] = "Leave this out, unless you were given a backend's id."
        properties[key] = kept
    required = capability.parameters.get("required", [])
    parameters = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    return msgspec.structs.replace(capability, parameters=parameters)


def _absolute(path: str) -> str:
    if path.partition("/")[0] == "~":  # It would make a folder named ~, and the model would then `rm -r ~`.
        raise InvalidRequestError("~ is not expanded in a path. Give the whole path: `echo ~` prints it.")
    return "/workspace" if path in ("", ".") else posixpath.join("/workspace", path.removeprefix("./"))


def _result(reply: Any) -> ToolResult:
    """Text from files and commands is shown as it is, and not escaped as JSON: a model must quote it to edit it."""
    shown = _shown(reply)
    match reply:
        case contract.CommandResult(output=contract.CommandOutput() as output):
            stderr = output.stderr and f"[stderr]\n{output.stderr}"
            return result(lines(output.stdout, stderr, f"[exit code {output.exit_code}]"), shown)
        case contract.CommandResult(status=status):
            return without_output(status, shown)
        case contract.PatchOutput():
            return result(reply.stdout + reply.stderr, shown, is_error=reply.exit_code != 0)
        case contract.FileContent(content=content):
            return result(content or "[The file is empty.]", shown)
    return result(msgspec.json.encode(shown).decode(), shown)


def _shown(reply: Any) -> Any:
    match reply:
        case contract.CommandResult():
            return contract.model_result(reply)
        case contract.ProcessList(processes=processes):  # Their whole commands could come to a megabyte.
            return contract.ProcessList([_shown(process) for process in processes])
        case contract.Process(command=command) if len(command) > _COMMAND_SHOWN:
            return msgspec.structs.replace(reply, command=f"{command[:_COMMAND_SHOWN]}...")
    return reply
