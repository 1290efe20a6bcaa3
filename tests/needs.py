"""What a test needs from the machine."""

import os
import shutil

import pytest


def lacking(reason):
    """Skip a test that cannot run here. In CI nothing may be missing."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def needs(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        lacking(f"not installed: {', '.join(missing)}")


def needs_root(purpose):
    if os.geteuid():
        pytest.skip(f"needs root {purpose}")
