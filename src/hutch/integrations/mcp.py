"""A Computer's tools as an MCP server."""

import hmac
import json
from importlib.metadata import version
from typing import Any

from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.shared.exceptions import MCPError
from mcp.types import INVALID_PARAMS, CallToolResult, ImageContent, TextContent, Tool, ToolAnnotations
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from hutch.contract import MAX_REQUEST_BYTES, HutchError
from hutch.tools import AsyncTools

__all__ = ["HutchServer"]

_INSTRUCTIONS = (
    "These tools work on an isolated Linux computer, not on the user's machine. {}"
    "Files in /workspace and in HOME last between conversations; /tmp does not."
)
_CALL_ID = "hutch/callId"
"""A key of a call's `_meta`. JSON-RPC's own ids start again with each connection, so they cannot name a call."""


class HutchServer(MCPServer[Any]):
    """`folder` is where the Computer's commands start, for the instructions. Without it they name none."""

    def __init__(self, tools: AsyncTools, *, folder: str | None = None) -> None:
        instructions = _INSTRUCTIONS.format(f"Commands start in {folder}. " if folder else "")
        super().__init__(
            "hutch", instructions=instructions, version=version("hutch"), log_level="WARNING", subscriptions=False
        )
        self._tools, self._offered = tools, {tool.name: tool for tool in tools.capabilities()}

    async def list_tools(self) -> list[Tool]:
        own = [
            Tool(
                name=tool.name, description=tool.description, input_schema=tool.parameters,
                output_schema=tool.output or None,
                annotations=ToolAnnotations(read_only_hint=tool.kind == "read", destructive_hint=tool.destructive),
            )
            for tool in self._tools.capabilities()
        ]  # fmt: skip
        return own + await super().list_tools()

    async def call_tool(self, name: str, arguments: dict[str, Any], context: Context[Any, Any] | None = None) -> Any:
        if any(tool.name == name for tool in await super().list_tools()):  # One that was added with `tool()`.
            return await super().call_tool(name, arguments, context)
        if name not in self._offered:
            offered = ", ".join(tool.name for tool in await self.list_tools())
            raise MCPError(INVALID_PARAMS, f"There is no tool {name[:100]!r}. Use one of: {offered}.")
        call_id = (context.request_context.meta or {}).get(_CALL_ID) if context else None
        try:
            result = await self._tools.call(name, arguments, call_id=None if call_id is None else str(call_id))
        except HutchError as error:
            return CallToolResult(content=[TextContent(text=f"Error ({error.code}): {error.message}")], is_error=True)
        if not self._offered[name].output:  # Many clients would show a model the structured content, and not this.
            images = [ImageContent(data=it.base64, mime_type=it.media_type) for it in result.pictures]
            return CallToolResult(content=[TextContent(text=result.text), *images], is_error=result.is_error)
        if "error" in result.data and "status" not in result.data:  # It does not fit the tool's output schema.
            return CallToolResult(content=[TextContent(text=result.text)], is_error=True)
        text = result.text if result.is_error else json.dumps(result.data, ensure_ascii=False)
        return CallToolResult(
            content=[TextContent(text=text)], structured_content=result.data, is_error=result.is_error
        )

    def http_app(self, token: str, *, host: str = "127.0.0.1") -> ASGIApp:
        """Streamable HTTP at /mcp, for bearers of `token`. A loopback `host` refuses other Hosts and Origins."""
        if not token:
            raise ValueError("`token` is empty. Whoever can call these tools can run commands, so one is needed.")
        app = self.streamable_http_app(host=host, max_request_body_size=MAX_REQUEST_BYTES)
        refusal = JSONResponse(
            {"error": {"code": "unauthorized", "message": "Send `Authorization: Bearer` with this server's token."}},
            401, {"WWW-Authenticate": "Bearer"},
        )  # fmt: skip

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            scheme, _, given = dict(scope.get("headers", ())).get(b"authorization", b"").partition(b" ")
            admitted = scheme.lower() == b"bearer" and hmac.compare_digest(given, token.encode())
            await (app if admitted or scope["type"] == "lifespan" else refusal)(scope, receive, send)

        return guarded
