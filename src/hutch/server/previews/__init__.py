"""Previews: a reverse proxy from an origin of its own to a port in a Computer."""

from hutch.server.previews.proxy import intercept, serve

__all__ = ["intercept", "serve"]
