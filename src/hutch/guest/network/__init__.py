"""TCP connections that the channel carries, in either direction."""
