"""The options with which ssh reaches a Computer."""

import os
import shlex
import sys

from hutch._home import find_home

SUFFIX = ".hutch"
DEFAULT_USER = "default"
"""ssh always names a user. This one stands for the plan's."""


def options(token_file: str | None) -> dict[str, str]:
    """They name today's host and Python, since an editor may start ssh with another environment and folder."""
    settings = {"HUTCH_URL": os.environ.get("HUTCH_URL", ""), "HUTCH_CA_CERT": os.environ.get("HUTCH_CA_CERT", "")}
    if settings["HUTCH_CA_CERT"]:
        settings["HUTCH_CA_CERT"] = os.path.abspath(os.path.expanduser(settings["HUTCH_CA_CERT"]))
    if not settings["HUTCH_URL"]:
        settings = {"HUTCH_URL": "", "HUTCH_HOME": find_home()}
    words = ["env", *map("=".join, settings.items()), sys.executable, "-Pm", "hutch", "ssh", "--stdio"]
    words += ["--token-file", os.path.abspath(token_file)] if token_file else []
    return {
        "ProxyCommand": f"{shlex.join(words).replace('%', '%%')} %h",
        "User": DEFAULT_USER,
        # The server is ssh's own child, so there is nobody between them, and its key is new each time.
        "StrictHostKeyChecking": "no",
        "UserKnownHostsFile": "/dev/null",
        "LogLevel": "ERROR",
    }
