"""Steps in Harbor's Agent Trajectory Interchange Format. It refuses unknown keys, so Hutch's own go in `extra`."""

import datetime
from typing import Any, NamedTuple

import msgspec

from hutch.contract.code import CodeError
from hutch.contract.commands import CommandOutput
from hutch.contract.steps import Step

_UNASKED = {"start": "The Computer started.", "background": "Processes or terminals changed files."}
_ARGUMENT = {
    "command": "command", "cell": "code", "patch": "patch", "restore": "snapshot", "rewind": "step", "revert": "step",
}  # fmt: skip
"""What `Step.asked` is, where it is no path."""


class Shown(msgspec.Struct):
    results: list[dict[str, Any]] = []
    error: CodeError | None = None


class Ran(NamedTuple):
    """What the history has of a command or a cell."""

    text: str
    output: CommandOutput | None
    shown: Shown


def head(session_id: str, version: str, oldest: int) -> dict[str, Any]:
    """All but the steps."""
    notes = "The requests that a Computer got, without those that only read. Hutch does not see a model's messages."
    if oldest > 0:
        notes += f" Steps 0 to {oldest - 1} are not kept."
    return {
        "schema_version": "ATIF-v1.8", "session_id": session_id, "agent": {"name": "hutch", "version": version},
        "notes": notes,
    }  # fmt: skip


def _content(step: Step, ran: Ran | None) -> str:
    if step.kind not in ("command", "cell") or step.status == "unknown":
        return step.error or step.status
    if not (ran and ran.output):
        return "[hutch: its output is no longer kept]"
    results = [str(forms.get("text/plain", f"[{', '.join(forms)}]")) for forms in ran.shown.results]
    failure = (error := ran.shown.error) and (error.traceback or f"{error.name}: {error.value}")
    parts = [part for part in (ran.output.stdout, *results, ran.output.stderr, failure) if part]
    return "".join(part.removesuffix("\n") + "\n" for part in parts[:-1]) + "".join(parts[-1:])


def entry(step_id: int, step: Step, ran: Ran | None) -> dict[str, Any]:
    started = datetime.datetime.fromtimestamp(step.started_at / 1000, datetime.UTC)
    own = {key: value for key, value in msgspec.to_builtins(step).items() if key not in ("asked", "input")}
    told = {"step_id": step_id, "timestamp": started.isoformat(timespec="milliseconds"), "extra": {"hutch": own}}
    if step.kind in _UNASKED:
        return told | {"source": "system", "message": _UNASKED[step.kind]}
    arguments = {_ARGUMENT.get(step.kind, "path"): ran.text if ran else step.asked, **step.input}
    call_id = f"step-{step.number}"
    return told | {
        "source": "agent", "message": "",
        "tool_calls": [{"tool_call_id": call_id, "function_name": step.kind, "arguments": arguments}],
        "observation": {"results": [{"source_call_id": call_id, "content": _content(step, ran)}]},
    }  # fmt: skip
