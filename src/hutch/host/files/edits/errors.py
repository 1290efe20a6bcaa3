"""Why an edit or a patch was refused. Every message is valid UTF-8, bounded, and says what to do next."""

from collections.abc import Sequence


class EditError(Exception):
    """`line_numbers` count from 1 and point into the file at `path`; `hunk` counts from 1 within its change."""

    def __init__(
        self, message: str, *, path: str | None = None, hunk: int | None = None, line_numbers: Sequence[int] = ()
    ) -> None:
        self.message = message.encode(errors="replace").decode()
        self.path = path
        self.hunk = hunk
        self.line_numbers = list(line_numbers)
        super().__init__(self.message)


class BadInput(EditError):
    """The request is malformed, or asks for what a text patch cannot do."""


class NoMatch(EditError):
    """An edit's old text is not in the file. `line_numbers` are those of the nearest candidate."""


class Ambiguous(EditError):
    """An edit's old text occurs more than once. `line_numbers` are where the first few occurrences start."""


class TooLarge(EditError):
    """An edit's result would be too large to build."""


class Mismatch(EditError):
    """A hunk does not fit the file. `line_numbers` are those of the nearest candidate."""


class Missing(EditError):
    """A patch changes a file that is not there."""


class Exists(EditError):
    """A patch would add, move or copy over a file that is there."""
