"""A Computer as tools for a model: definitions in the OpenAI and Anthropic shapes, and one dispatcher."""

import asyncio
import contextlib
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from hutch import AsyncComputer, Computer, contract
from hutch.contract import ORDINARY_BUDGET, Budget, Capability, HutchError, InvalidRequestError

__all__ = ["AsyncTools", "ToolResult", "Tools"]

_Arguments = Mapping[str, Any] | str | None

_PATHS = ("path", "cwd")
_COMMAND_SHOWN = 256
_CALLERS_TO_MEND = ("host_unavailable", "ledger_damaged", "unauthorized", "computer_not_found")
"""Nothing that a model could do would help, so these are raised."""
_WITHOUT_OUTPUT = {
    "unknown": "The Computer was lost while the command ran. It may have taken effect: check before you repeat it.",
    "expired": "This call was first made more than a day ago, so it was not run again. Check what took effect.",
}


@dataclass(frozen=True)
class ToolResult:
    text: str
    """What to show the model."""
    data: dict[str, Any]
    """The same as JSON: the capability's `output`, or `{"error": {"code", "message"}}`."""
    is_error: bool
    """The tool did not do what was asked. A command that ran is no error, whatever its exit code."""


class _ToolCall(NamedTuple):
    """A model's call, from any of the three APIs."""

    kind: str
    id: str
    name: str
    arguments: _Arguments

    @classmethod
    def of(cls, call: Any) -> "_ToolCall":
        fields = call if isinstance(call, Mapping) else call.model_dump()
        match fields:
            case {"type": "tool_use", "id": id, "name": name, "input": arguments}:
                return cls("anthropic", id, name, arguments)
            case {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}:
                return cls("responses", id, name, arguments)
            case {"id": id, "function": {"name": name, "arguments": arguments}}:
                return cls("chat", id, name, arguments)
        raise TypeError("expected an OpenAI tool call or function_call item, or an Anthropic tool_use block")

    def answered(self, result: ToolResult) -> dict[str, Any]:
        if self.kind == "anthropic":
            return {"type": "tool_result", "tool_use_id": self.id, "content": result.text, "is_error": result.is_error}
        if self.kind == "responses":
            return {"type": "function_call_output", "call_id": self.id, "output": result.text}
        return {"role": "tool", "tool_call_id": self.id, "content": result.text}


class _Definitions:
    def __init__(self, only: Iterable[str] | None, budget: Budget, scope: str) -> None:
        known = {capability.name: capability for capability in contract.capabilities(budget)}
        names = list(known if only is None else only)
        if unknown := set(names) - known.keys():
            raise ValueError(f"There is no tool {min(unknown)!r}. There are: {', '.join(known)}.")
        self._offered = {name: _for_a_model(known[name]) for name in names}
        self._budget, self._scope = budget, scope

    def capabilities(self) -> list[Capability]:
        """The tools in no vendor's shape. Changing what this returns changes nothing here."""
        return msgspec.json.decode(msgspec.json.encode(list(self._offered.values())), type=list[Capability])

    def openai(self) -> list[dict[str, Any]]:
        """`tools=` for the Chat Completions API, and the servers that copy it."""
        return [{"type": "function", "function": function} for function in self._described("parameters")]

    def openai_responses(self) -> list[dict[str, Any]]:
        """`tools=` for the Responses API."""
        return [{"type": "function", **function, "strict": False} for function in self._described("parameters")]

    def anthropic(self) -> list[dict[str, Any]]:
        """`tools=` for the Messages API."""
        return self._described("input_schema")

    def _described(self, key: str) -> list[dict[str, Any]]:
        return [{"name": it.name, "description": it.description, key: it.parameters} for it in self.capabilities()]

    def _read(self, name: str, arguments: _Arguments) -> tuple[Capability, dict[str, Any]]:
        """The tool and its operation's input."""
        if not (tool := self._offered.get(name)):
            raise InvalidRequestError(f"There is no tool {name[:100]!r}. Use one of: {', '.join(self._offered)}.")
        try:
            given = msgspec.json.decode(arguments or "{}") if isinstance(arguments, str) else arguments or {}
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InvalidRequestError(f"The arguments are not JSON ({error}). Send them again.") from None
        allowed = tool.parameters["properties"]
        if not isinstance(given, Mapping) or given.keys() - allowed.keys():
            raise InvalidRequestError(f"{name} takes an object with no keys but these: {', '.join(allowed) or 'none'}.")
        values = {key: value for key, value in given.items() if value is not None}
        for key in _PATHS:
            if isinstance(path := values.get(key), str):
                values[key] = _absolute(path)
        if isinstance(timeout := values.get("timeoutMs"), int):
            self._budget.timeout(timeout)
        elif "timeoutMs" in allowed and self._budget.maximum_time_ms < contract.DEFAULT_TIMEOUT_MS:
            values.setdefault("timeoutMs", self._budget.maximum_time_ms)
        return tool, values

    def _key(self, tool: Capability, call_id: str | None) -> dict[str, str] | None:
        """The input of `requests.identify`, for a call that must not run twice."""
        needed = call_id and tool.kind == "write"
        return {"key": msgspec.json.encode(["tool", self._scope, call_id]).decode()} if needed else None


class Tools(_Definitions):
    """`only` names the tools to offer. `budget` bounds their time, even where the caller itself has more.

    `scope` names a conversation. Give one if call ids can repeat between the conversations that use a Computer.
    """

    def __init__(
        self, computer: Computer, *, only: Iterable[str] | None = None, budget: Budget = ORDINARY_BUDGET,
        scope: str = "",
    ) -> None:  # fmt: skip
        super().__init__(only, budget, scope)
        self._computer = computer

    def call(self, name: str, arguments: _Arguments = None, *, call_id: str | None = None) -> ToolResult:
        """Run a tool. With the same `call_id` it takes effect once, also after the caller or the host restarts."""
        try:
            tool, values = self._read(name, arguments)
            key = self._key(tool, call_id)
            request_id = _admitted(self._computer.call("requests.identify", key)) if key else None
            return _result(self._computer.call(tool.operation, values, request_id=request_id))
        except HutchError as error:
            return _failure(error)

    def answer(self, tool_call: Any) -> dict[str, Any]:
        """Run a call as OpenAI or Anthropic gave it, and return what the same API takes as its result."""
        call = _ToolCall.of(tool_call)
        return call.answered(self.call(call.name, call.arguments, call_id=call.id))


class AsyncTools(_Definitions):
    """Like `Tools`, for asyncio."""

    def __init__(
        self, computer: AsyncComputer, *, only: Iterable[str] | None = None, budget: Budget = ORDINARY_BUDGET,
        scope: str = "",
    ) -> None:  # fmt: skip
        super().__init__(only, budget, scope)
        self._computer = computer
        self._cancelling: set[asyncio.Task[None]] = set()

    async def call(self, name: str, arguments: _Arguments = None, *, call_id: str | None = None) -> ToolResult:
        """Like `Tools.call`. Cancelling it ends a command that has no `call_id`: nobody could come back for it."""
        try:
            tool, values = self._read(name, arguments)
            if key := self._key(tool, call_id):
                request_id = _admitted(await self._computer.call("requests.identify", key))
                return _result(await self._computer.call(tool.operation, values, request_id=request_id))
            if tool.operation in ("bash", "exec"):
                return _result(await self._command(tool.operation, values))
            return _result(await self._computer.call(tool.operation, values))
        except HutchError as error:
            return _failure(error)

    async def _command(self, operation: str, values: dict[str, Any]) -> Any:
        async def cancel() -> None:
            with contextlib.suppress(HutchError):
                await self._computer.commands.cancel(request_id)

        request_id = contract.mint_request_id()
        try:
            return await self._computer.call(operation, values, request_id=request_id)
        except asyncio.CancelledError:
            self._cancelling.add(task := asyncio.create_task(cancel()))
            task.add_done_callback(self._cancelling.discard)
            raise

    async def answer(self, tool_call: Any) -> dict[str, Any]:
        """Like `Tools.answer`."""
        call = _ToolCall.of(tool_call)
        return call.answered(await self.call(call.name, call.arguments, call_id=call.id))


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


def _admitted(identity: contract.RequestIdentity) -> str:
    if identity.expired:
        raise InvalidRequestError(_WITHOUT_OUTPUT["expired"])
    return identity.request_id


def _failure(error: HutchError) -> ToolResult:
    if error.code in _CALLERS_TO_MEND:
        raise error
    message = error.message
    if isinstance(error, contract.RequestConflictError):  # Its own message names ids, which a model never sees.
        message = "An earlier call had this call's id and other arguments, so nothing was done. Make the call again."
    return ToolResult(f"Error ({error.code}): {message}", {"error": error.to_json() | {"message": message}}, True)


def _result(reply: Any) -> ToolResult:
    """Text from files and commands is shown as it is, and not escaped as JSON: a model must quote it to edit it."""
    as_json, is_error = msgspec.json.encode(_shown(reply)), False
    match reply:
        case contract.CommandResult(output=contract.CommandOutput() as output):
            text = _output_text(output)
        case contract.CommandResult(status=status):
            text = _WITHOUT_OUTPUT.get(status, f"The command {status} earlier. Its output is no longer kept.")
            is_error = status in _WITHOUT_OUTPUT
        case contract.PatchOutput():
            text, is_error = reply.stdout + reply.stderr, reply.exit_code != 0
        case contract.FileContent(content=content):
            text = content or "[The file is empty.]"
        case _:
            text = as_json.decode()
    return ToolResult(text, msgspec.json.decode(as_json), is_error)


def _shown(reply: Any) -> Any:
    match reply:
        case contract.CommandResult():
            return contract.model_result(reply)
        case contract.ProcessList(processes=processes):  # Their whole commands could come to a megabyte.
            return contract.ProcessList([_shown(process) for process in processes])
        case contract.Process(command=command) if len(command) > _COMMAND_SHOWN:
            return msgspec.structs.replace(reply, command=f"{command[:_COMMAND_SHOWN]}...")
    return reply


def _output_text(output: contract.CommandOutput) -> str:
    parts = [output.stdout, output.stderr and f"[stderr]\n{output.stderr}", f"[exit code {output.exit_code}]"]
    return "\n".join(part.removesuffix("\n") for part in parts if part)
