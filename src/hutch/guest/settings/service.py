"""What a service's guest does at each boot: it sets the folder and the limits that its jobs start with."""

from __future__ import annotations

import os
import resource

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from hutch.guest.state import Guest


def prepare(guest: Guest, settings: dict[str, Any]) -> None:
    if folder := settings["workingDir"]:
        guest.settings["cwd"] = folder
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError:  # Each job that starts there will say why.
            pass
    for name, (soft, hard) in settings["ulimits"].items():
        kind = getattr(resource, f"RLIMIT_{name.upper()}")
        try:
            resource.setrlimit(kind, (soft, hard))
        except ValueError:  # A sandbox cannot raise a hard limit. The host has checked that the soft one fits.
            resource.setrlimit(kind, (soft, resource.getrlimit(kind)[1]))
