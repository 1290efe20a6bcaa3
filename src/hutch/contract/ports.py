"""Ports that are admitted for preview, and their previews."""

from typing import Annotated

from msgspec import Meta

from hutch.contract.limits import RESERVED_PORTS
from hutch.contract.operation import Operation
from hutch.contract.shape import Empty, Input, Port, Reply, whole

DEFAULT_PREVIEW_TTL_MS = 24 * 60 * 60 * 1000
MAX_PREVIEW_TTL_MS = 30 * DEFAULT_PREVIEW_TTL_MS
MAX_PREVIEWS = 1024
"""Previews of one Computer that have not expired."""
MAX_PREVIEW_CONNECTIONS = 256
"""Requests in flight and open WebSockets, over all previews of one Computer."""
MAX_FORWARDED_CONNECTIONS = 256
"""Of `ports.connect`, for one Computer."""


class PortReference(Input, frozen=True):
    port: Port


class PortExposed(Reply, frozen=True):
    port: int
    exposed: bool


class PortRemoved(Reply, frozen=True):
    port: int
    removed: Annotated[bool, Meta(description="False if it was not exposed and had no previews.")]


class PortList(Reply, frozen=True):
    ports: Annotated[list[int], Meta(description="Exposed, or claimed by a running process. In rising order.")]


class PreviewPort(Input, frozen=True):
    port: Port
    ttl_ms: Annotated[int, Meta(ge=1, le=MAX_PREVIEW_TTL_MS, description="Default: a day.")] | None = None


class Preview(Reply, frozen=True):
    preview_url: str
    expires_at: int


class LivePreview(Reply, frozen=True):
    """The host keeps only a hash of its URL."""

    id: Annotated[str, Meta(description="The first 16 hex digits of the SHA-256 of its host name's first label.")]
    port: int
    expires_at: int
    token: Annotated[str | None, Meta(description="The name of the token that made it, with which it ends.")]


class PreviewList(Reply, frozen=True):
    previews: list[LivePreview]


class PreviewReference(Input, frozen=True):
    id: Annotated[str, Meta(pattern=whole("[0-9a-f]{16}"))]


def is_port_reserved(port: int, reserved: frozenset[int] = RESERVED_PORTS) -> bool:
    return port in reserved


OPERATIONS = (
    Operation(
        "ports.expose", PortReference, PortExposed, "Admit a port for preview until it is removed.", effect="repeatable"
    ),
    Operation(
        "ports.remove", PortReference, PortRemoved, "Stop exposing a port, revoke its previews and cut them off.",
        effect="repeatable", destructive=True,
    ),
    Operation("ports.list", Empty, PortList, "List the ports that are admitted for preview.", keeps_awake=False),
    Operation(
        "ports.preview", PreviewPort, Preview,
        "Get a URL at which a person can open a server. Its process must have been started with this `port`.",
        effect="repeatable", tool="preview_port",
    ),
    Operation("ports.previews", Empty, PreviewList, "List the previews that have not ended.", keeps_awake=False),
    Operation(
        "ports.revoke", PreviewReference, Empty, "End one preview, and cut it off. That it has ended is no error.",
        effect="repeatable", destructive=True, keeps_awake=False,
    ),
    Operation(
        "ports.connect", PortReference, Empty,
        "Connect to any TCP port on the Computer's loopback. Messages are bytes, and an empty one ends its direction.",
        effect="repeatable", mode="socket", destructive=True,
    ),
)  # fmt: skip
