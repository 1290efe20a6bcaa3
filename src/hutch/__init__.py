"""Hutch: a durable Linux computer for an AI agent.

The public API is the names here and in `hutch.contract`, `hutch.tools`, `hutch.fleet` and `hutch.integrations`. Every
other module is private.
"""

from typing import TYPE_CHECKING

from hutch import contract
from hutch._lazy import exporter

if TYPE_CHECKING:
    from hutch.client.client import AsyncClient, Client, PlanKeys, connect, connect_async
    from hutch.client.computer import AsyncComputer, Computer
    from hutch.contract.errors import HutchError
    from hutch.contract.seam import Budget, Carriage
    from hutch.embedded.host import AsyncHost, Host
    from hutch.host.jobs.hooks import Hooks

__all__ = [
    "AsyncClient", "AsyncComputer", "AsyncHost", "Budget", "Carriage", "Client", "Computer", "Hooks", "Host",
    "HutchError", "PlanKeys", "connect", "connect_async", "contract",
]  # fmt: skip

if not TYPE_CHECKING:
    __getattr__, __dir__ = exporter(
        globals(), "hutch.contract.errors", "hutch.contract.seam", "hutch.client.client", "hutch.embedded.host"
    )
