"""The Computer's own /etc/passwd and /etc/group. The C library's lookups would load code from the image."""

from __future__ import annotations

import os

_MOST_BYTES = 16 << 20


def rows(name: str, fields: int) -> list[list[str]]:
    """The well-formed lines of a file in /etc, whose third field is a number."""
    try:
        with open(os.open(f"/etc/{name}", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            lines = os.fsdecode(file.read(min(os.fstat(file.fileno()).st_size, _MOST_BYTES)) or b"").splitlines()
    except OSError:
        return []
    return [row for line in lines if len(row := line.split(":")) == fields and is_id(row[2])]


def is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 10
