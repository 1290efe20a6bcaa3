"""E2B's protocol, as a face on the host's operations. It is loaded only in a home that has been asked to serve it."""

from hutch.server.e2b.face import Face

__all__ = ["Face"]
