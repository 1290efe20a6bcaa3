"""The tool that runs cells of code."""

import base64
import binascii
from typing import Annotated, Any, Literal

import msgspec

from hutch.contract import InvalidRequestError
from hutch.tools import _pictures
from hutch.tools._call import Call
from hutch.tools._commands import Timeout, fit_streams
from hutch.tools._results import TEXT_CHARACTERS, Picture, ToolResult, fitted, lines, result, without_output
from hutch.tools._tool import Arguments, about, tool

_MAX_PICTURES = 8
_TEXT_FORMS = ("text/markdown", "text/plain", "text/html", "text/latex")


class Cell(Arguments):
    code: str
    language: Annotated[Literal["python", "javascript"], about("Default: python.")] = "python"
    timeout_ms: Timeout = None


@tool("run_code", Cell, "changes")
async def run_code(call: Call, it: Cell) -> ToolResult:
    """Run a notebook cell in the shell's folder, with the system's Python or Node. Variables last between calls. Shows
    what it prints, its last expression and its charts."""
    reply = await call.computer.code.run(
        it.code, it.language, call.conversation.name, cwd=await call.folder(), timeout_ms=call.timeout(it.timeout_ms),
        request_id=call.command_id(),
    )  # fmt: skip
    data = msgspec.structs.asdict(reply)
    del data["request_id"]
    if reply.status in ("unknown", "expired"):
        return without_output(reply.status, data)
    pictures: list[Picture] = []
    shown = [await _show(call, forms, pictures) for forms in reply.results]
    if error := reply.error:
        shown.append(error.traceback or f"{error.name}: {error.value}")
        if error.name == "Timeout":
            call.notes.append(f"It timed out. Raise timeoutMs, up to {call.conversation.budget.maximum_time_ms}.")
    values = fitted(lines(*shown), max(TEXT_CHARACTERS // 2, TEXT_CHARACTERS - len(reply.stdout + reply.stderr)))
    stdout, stderr = await fit_streams(call, reply.stdout, reply.stderr, max(TEXT_CHARACTERS - len(values), 1000))
    text = lines(stdout, values, stderr and f"[stderr]\n{stderr}") or "[No output.]"
    return result(text, data, pictures=tuple(pictures))


async def _show(call: Call, forms: dict[str, Any], pictures: list[Picture]) -> str:
    """The text for one thing that a cell has shown. If it is a picture, that joins `pictures`."""
    encoded = forms.get("image/png") or forms.get("image/jpeg")
    if not isinstance(encoded, str):
        return next((str(forms[kind]) for kind in _TEXT_FORMS if kind in forms), f"[{', '.join(forms)}]")
    if len(pictures) == _MAX_PICTURES:
        return f"[A picture is left out: a call shows {_MAX_PICTURES}.]"
    try:
        picture, size = await call.conversation.offload(_pictures.fit, base64.b64decode(encoded.encode()))
    except (InvalidRequestError, binascii.Error) as error:
        return f"[{error}]"
    pictures.append(picture)
    return f"[Picture {len(pictures)}: {size}]"
