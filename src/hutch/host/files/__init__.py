"""A Computer's files. The host decides and the guest acts: the host never opens one of them itself."""

from hutch.host.files import changing, commits, patching, reading, transfers

__all__ = ["changing", "commits", "patching", "reading", "transfers"]
