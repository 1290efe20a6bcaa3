"""What a tool gives back, and how text is cut to fit a model."""

import base64
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from hutch.contract import HutchError, RequestConflictError

TEXT_CHARACTERS = 30_000
REPLACED = "Bytes that are not UTF-8 text are shown as \ufffd."

WITHOUT_OUTPUT = {
    "unknown": "The Computer was lost while the command ran. It may have taken effect: check before you repeat it.",
    "expired": "This call was first made more than a day ago, so it was not run again. Check what took effect.",
}
_CALLERS_TO_MEND = ("host_unavailable", "ledger_damaged", "unauthorized", "computer_not_found")
"""Nothing that a model could do would help, so these are raised."""


class Picture(NamedTuple):
    media_type: str
    data: bytes

    @property
    def base64(self) -> str:
        return base64.b64encode(self.data).decode()


@dataclass(frozen=True)
class ToolResult:
    text: str
    """What to show the model."""
    data: dict[str, Any]
    """For your program: the host's reply as JSON, or `{"error": {"code", "message"}}`."""
    is_error: bool
    """The tool did not do what was asked. A command that ran is no error, whatever its exit code."""
    pictures: tuple[Picture, ...] = ()
    """What to show the model after the text, scaled to fit."""


def result(text: str, reply: Any, *, is_error: bool = False, pictures: tuple[Picture, ...] = ()) -> ToolResult:
    return ToolResult(text, msgspec.json.decode(msgspec.json.encode(reply)), is_error, pictures)


def without_output(status: str, reply: Any) -> ToolResult:
    text = WITHOUT_OUTPUT.get(status, f"The command {status} earlier. Its output is no longer kept.")
    return result(text, reply, is_error=status in WITHOUT_OUTPUT)


def failure(error: HutchError, message: str) -> ToolResult:
    if error.code in _CALLERS_TO_MEND:
        raise error
    if isinstance(error, RequestConflictError):  # Its own message names ids, which a model never sees.
        message = "An earlier call had this call's id and other arguments, so nothing was done. Make the call again."
    return ToolResult(f"Error ({error.code}): {message}", {"error": error.to_json() | {"message": message}}, True)


def lines(*parts: str | None) -> str:
    """Each part that is not empty, on lines of its own."""
    return "\n".join(part.removesuffix("\n") for part in parts if part)


def both_ends(start: str, end: str, room: int, gap: str) -> str:
    """About `room` characters, from the start of one text and the end of another, in whole lines if they are short."""
    start, end = start[: room // 2], end[max(len(end) - room // 2, 0) :]
    if (cut := start.rfind("\n")) > len(start) * 0.9:
        start = start[:cut]
    if 0 <= (cut := end.find("\n")) < len(end) * 0.1:
        end = end[cut + 1 :]
    return f"{start}\n[{gap}]\n{end}"


def fitted(text: str, room: int = TEXT_CHARACTERS) -> str:
    if len(text) <= room:
        return text
    return both_ends(text, text, room, f"The middle of {len(text)} characters is left out.")
