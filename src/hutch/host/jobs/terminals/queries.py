"""Taking out of a terminal's output the escape sequences that a viewer would answer by typing."""

import re

_QUERY = re.compile(
    rb"""\x1b(?:
        \[ (?:
            [=>]? 0? c                          # device attributes
          | \?? \d{1,5} (?:;\d{1,5})? n         # status, and the cursor's position
          | \?? \d{1,5} \$p                     # a mode
          | > 0? q                              # name and version
          | \? u                                # the keyboard protocol
          | \? \d{1,5} m                        # key modifiers
          | (?:1[1345689]|2[01]) (?:;\d)? t     # the window's size, place or title
          | \? [\d;]{1,16} S                    # graphics
          | [01]? x                             # terminal parameters
        )
      | \] \d{1,4} (?:;[^;\x07\x1b]{0,24}){0,8} ;\? (?:\x07|\x1b\\)     # a colour, or the clipboard
      | P [$+]q [^\x1b]{0,256} \x1b\\           # a setting, or a capability
      | Z                                       # identity
    )""",
    re.VERBOSE,
)
_UNFINISHED = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*|[\]P][^\x07\x1b]*\x1b?)?\Z")
_LONGEST_BYTES = 300


def without_queries(output: bytes) -> bytes:
    return _QUERY.sub(b"", output)


def split_unfinished(output: bytes) -> tuple[bytes, bytes]:
    """`output` up to an escape sequence that its end cuts short, and that sequence, which may turn out a query."""
    found = _UNFINISHED.search(output, max(0, len(output) - _LONGEST_BYTES))
    return (output[: found.start()], found[0]) if found else (output, b"")
