"""A tool, and how one is made from a coroutine and the shape of its arguments."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from hutch.contract import Capability, InvalidRequestError
from hutch.tools._call import Call
from hutch.tools._results import ToolResult

A = TypeVar("A", bound="Arguments")

Positive = Annotated[int, msgspec.Meta(ge=1)]


@dataclass(frozen=True)
class Tool:
    capability: Capability
    run: Callable[[Call, dict[str, Any]], Awaitable[ToolResult]]


class Arguments(msgspec.Struct, rename="camel"):
    """Of a tool. A field's default is not in its schema, so its description gives one that is not plain."""


def about(description: str) -> msgspec.Meta:
    return msgspec.Meta(description=description)


class _Composed(Capability, frozen=True):
    @property
    def operation(self) -> str:
        raise AttributeError(f"{self.name} is made of several operations. Give it to `Tools.call`.")

    @property
    def destructive(self) -> bool:
        return self.kind == "write"


class _Harmless(_Composed, frozen=True):
    @property
    def destructive(self) -> bool:
        return False


def tool(
    name: str, shape: type[A], effect: Literal["reads", "adds", "changes"]
) -> Callable[[Callable[[Call, A], Awaitable[ToolResult]]], Tool]:
    """The coroutine's docstring is what the model reads."""

    def make(function: Callable[[Call, A], Awaitable[ToolResult]]) -> Tool:
        async def run(call: Call, values: dict[str, Any]) -> ToolResult:
            try:
                msgspec.json.encode(values)  # Refuses half of a surrogate pair.
                arguments = msgspec.convert(values, shape, strict=False)
            except (msgspec.ValidationError, UnicodeError, TypeError) as error:
                raise InvalidRequestError(f"{str(error)[:500]}. Correct the arguments and call again.") from None
            return await function(call, arguments)

        description = " ".join((inspect.getdoc(function) or "").split())
        kind = _Harmless if effect == "adds" else _Composed
        return Tool(kind(name, name, "read" if effect == "reads" else "write", description, _schema(shape), {}), run)

    return make


def _schema(shape: type[Arguments]) -> dict[str, Any]:
    found = msgspec.json.schema(shape)["$defs"][shape.__name__]
    properties = {}
    for key, schema in found["properties"].items():
        merged = schema | next((choice for choice in schema.get("anyOf", ()) if choice != {"type": "null"}), {})
        kept = {word: merged[word] for word in ("type", "enum", "items", "description") if word in merged}
        properties[key] = {"type": "string"} | kept  # An enum comes with no type.
    return {"type": "object", "properties": properties, "required": found["required"], "additionalProperties": False}


def strict(parameters: dict[str, Any]) -> dict[str, Any]:
    """As OpenAI's strict mode has it: every key is required, and an optional one may be null."""
    properties = {key: dict(schema) for key, schema in parameters["properties"].items()}
    for key in properties.keys() - parameters["required"]:
        properties[key]["type"] = [properties[key]["type"], "null"]
        if "enum" in properties[key]:
            properties[key]["enum"] = [*properties[key]["enum"], None]
    return parameters | {"properties": properties, "required": list(properties)}
