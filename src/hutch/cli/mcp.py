"""`hutch mcp`."""

import asyncio
import contextlib
import importlib.util
import os
import socket
from typing import Any

import click

import hutch
from hutch.cli.options import computer_names, plan_of, plan_options

_TOOLSETS = ("basic", "coding", "anthropic", "openai")
"""Importing them from `hutch.tools` would slow `hutch --help`."""


@click.command()
@click.argument("name", shell_complete=computer_names)
@click.option("--listen", metavar="[HOST:]PORT", help="Serve streamable HTTP, not stdio. Default HOST: 127.0.0.1.")
@click.option("--read-only", is_flag=True, help="Offer only the tools that change nothing.")
@click.option("--budget", metavar="SECONDS", type=click.IntRange(1, 86_400), help="The longest command.")
@click.option("--toolset", type=click.Choice(_TOOLSETS), default="basic", help="Default: basic. Prefer coding.")
@plan_options
def mcp(name: str, listen: str | None, read_only: bool, budget: int | None, toolset: str, **given: Any) -> None:
    """Give an MCP client the tools of the Computer NAME, which is created if need be.

    HTTP needs a bearer token: HUTCH_MCP_TOKEN, or else a new one, which is printed.
    """
    if not importlib.util.find_spec("mcp"):
        raise click.ClickException("This needs the MCP SDK. Install Hutch with its `mcp` extra.")
    if read_only and toolset in ("anthropic", "openai"):
        raise click.UsageError(f"Every tool of {toolset} can write. With --read-only, use --toolset coding.")
    longest = hutch.Budget(budget * 1000) if budget else None
    with _listener(listen) if listen else contextlib.nullcontext() as listener, contextlib.suppress(KeyboardInterrupt):
        asyncio.run(_serve(name, plan_of(given), listener, read_only, longest, toolset))


def _listener(listen: str) -> socket.socket:
    host, _, port = listen.rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    try:
        return socket.create_server((host, int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (ValueError, OverflowError):
        raise click.BadParameter(f"{port!r} is not a port. Write 8765, say.", param_hint="--listen") from None
    except OSError as error:
        raise click.ClickException(f"Cannot listen on {listen}: {error.strerror}. Choose another address.") from None


async def _serve(
    name: str,
    plan: dict[str, Any],
    listener: socket.socket | None,
    read_only: bool,
    budget: hutch.Budget | None,
    toolset: str,
) -> None:
    import secrets

    from hutch.integrations.mcp import HutchServer
    from hutch.tools import AsyncTools

    async with hutch.connect_async() as client:
        computer, folder = await client.computer(name, **plan), None
        with contextlib.suppress(hutch.HutchError):  # The first tool that is called will say what is wrong.
            folder = (await computer.call("shells.describe", {"shell": "tools"})).start_cwd
        every = AsyncTools(computer, toolset=toolset).capabilities()
        only = [tool.name for tool in every if tool.kind == "read" or not read_only]
        server = HutchServer(AsyncTools(computer, only=only, budget=budget, toolset=toolset), folder=folder)
        if listener is None:
            await server.run_stdio_async()
            return
        import uvicorn

        host, port = listener.getsockname()[:2]
        if not (token := os.environ.get("HUTCH_MCP_TOKEN", "").strip()):
            token = secrets.token_urlsafe(32)
            click.echo(f"Authorization: Bearer {token}", err=True)
        click.echo(f"Serving {name} on http://{f'[{host}]' if ':' in host else host}:{port}/mcp", err=True)
        config = uvicorn.Config(server.http_app(token, host=host), log_level="warning", timeout_graceful_shutdown=2)
        await uvicorn.Server(config).serve([listener])
