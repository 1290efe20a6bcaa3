"""What `files.edit` and `files.patch` do to bytes, with no I/O.

Everything here splices: what a change does not name stays byte for byte as it was. To patch, `parse` the text, read
the `paths` that it needs, `apply` it, and commit the outcome.
"""

from .changes import Change, File
from .diffs import Side, diff, git_diff
from .errors import Ambiguous, BadInput, EditError, Exists, Mismatch, Missing, NoMatch, TooLarge
from .patches import Patched, apply, parse, paths
from .text import Edited, edit

__all__ = [
    "Ambiguous",
    "BadInput",
    "Change",
    "EditError",
    "Edited",
    "Exists",
    "File",
    "Mismatch",
    "Missing",
    "NoMatch",
    "Patched",
    "Side",
    "TooLarge",
    "apply",
    "diff",
    "edit",
    "git_diff",
    "parse",
    "paths",
]
