"""`signal`, `socket` and `struct`: their C halves where `shortcuts` allows. Use only names that those have."""

from __future__ import annotations

from hutch.channel import shortcuts

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    import socket
    import struct
else:
    signal = shortcuts.module("_signal", "signal")
    socket = shortcuts.module("_socket", "socket")
    struct = shortcuts.module("_struct", "struct")
    if not hasattr(socket.socket, "_accept"):
        import socket

__all__ = ["accept_connection", "signal", "socket", "struct"]


def accept_connection(listener: socket.socket) -> int:
    """The descriptor of the next connection."""
    if hasattr(listener, "accept"):
        return listener.accept()[0].detach()
    return int(listener._accept()[0])  # type: ignore[attr-defined]
