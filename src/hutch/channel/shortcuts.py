"""Using CPython's private C modules, with the public ones to fall back on.

Importing `json`, `hashlib`, `ctypes`, `signal` and `socket` would double a guest's start and memory. What they wrap is
cheap, but may change in any release. So every use of a private name goes through `shortcut`.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

NEWEST_TESTED = (3, 15)


def shortcut(private: Callable[[], Any], public: Callable[[], Any]) -> Any:
    """What `private` gives, or else `public`: if that fails, or on a Python that is newer than any tested.

    Call it while a module is imported, so that the guest's runtime is built with the modules that were chosen.
    """
    if sys.version_info[:2] <= NEWEST_TESTED:
        try:
            return private()
        except (ImportError, AttributeError, TypeError):
            pass
    return public()


def module(private: str, public: str) -> Any:
    """The C module behind `public`, for names that both have."""
    return shortcut(lambda: __import__(private), lambda: __import__(public))
