"""The OpenAPI document, made from the table of operations."""

import functools
from importlib.metadata import version
from typing import Any

import msgspec

from hutch.contract.operation import Operation
from hutch.contract.shape import Name, RequestId
from hutch.contract.table import OPERATIONS

_COMPONENT = "#/components/schemas/"
_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


class Problem(msgspec.Struct):
    """Some codes bring more keys."""

    code: str
    message: str


class Failure(msgspec.Struct):
    error: Problem


@functools.cache
def document() -> dict[str, Any]:
    routes = [(operation, operation.path, operation.input) for operation in OPERATIONS.values()]
    routes += [(row, row.carriage_path, row.carried_input) for row in OPERATIONS.values() if row.carries]
    shapes = [Failure, Name, RequestId, *(shape for row, _, input in routes for shape in (input, row.output))]
    schemas, components = msgspec.json.schema_components(shapes, ref_template=_COMPONENT + "{name}")
    schema_of = dict(zip(shapes, schemas, strict=True))
    failure = {"description": "An error.", "content": {"application/json": {"schema": schema_of[Failure]}}}
    paths: dict[str, dict[str, Any]] = {
        "/healthz": {"get": _plain("healthz", "Answers while the host serves.", "object", failure) | {"security": []}},
        "/v1/capabilities": {"get": _plain("capabilities", "The operations that a model may call.", "array", failure)},
    }
    for operation, path, shape in routes:
        parameters = [_parameter("name", "path", schema_of[Name], True)] if "{name}" in path else []
        if operation.effect != "reads" and operation.mode == "call" and not operation.carries:
            parameters.append(_parameter("Idempotency-Key", "header", schema_of[RequestId], False))
        entry = {
            "operationId": operation.name if path == operation.path else f"carriage.{operation.name}",
            "summary": operation.summary,
            "parameters": parameters,
            "responses": {**_success(operation, schema_of[operation.output]), "default": failure},
        }
        if operation.input_in_url:
            fields = components[schema_of[shape]["$ref"].removeprefix(_COMPONENT)]
            for key, schema in fields["properties"].items():
                parameters.append(_parameter(key, "query", _never_null(schema), key in fields["required"]))
        else:
            entry["requestBody"] = {"content": {"application/json": {"schema": schema_of[shape]}}}
        if operation.mode == "upload":
            entry["requestBody"] = {"content": _BYTES}
        paths.setdefault(path, {})[operation.method.lower()] = entry
    return {
        "openapi": "3.1.0",
        "info": {"title": "Hutch", "summary": "A durable Linux computer for an AI agent", "version": version("hutch")},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}],
    }


def _plain(name: str, summary: str, kind: str, failure: dict[str, Any]) -> dict[str, Any]:
    success = {"description": "The reply.", "content": {"application/json": {"schema": {"type": kind}}}}
    return {"operationId": name, "summary": summary, "responses": {"200": success, "default": failure}}


def _parameter(name: str, place: str, schema: dict[str, Any], required: bool) -> dict[str, Any]:
    return {"name": name, "in": place, "required": required, "schema": schema}


def _never_null(schema: dict[str, Any]) -> dict[str, Any]:
    """A URL leaves a key out where JSON would say null."""
    return next((choice for choice in schema.get("anyOf", ()) if choice != {"type": "null"}), schema)


def _success(operation: Operation, output: dict[str, Any]) -> dict[str, Any]:
    if operation.mode == "socket":
        return {"101": {"description": "A WebSocket."}}
    if operation.mode == "download":
        return {"200": {"description": "The bytes.", "content": _BYTES}}
    if operation.mode == "events":
        content = {"application/x-ndjson": {"x-itemSchema": output}}
        return {"200": {"description": "One JSON value a line. The last may be an error.", "content": content}}
    return {"200": {"description": "The reply.", "content": {"application/json": {"schema": output}}}}
