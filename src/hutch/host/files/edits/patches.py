"""From a patch's text to the final state of every file that it changes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .changes import WORKSPACE, Change, File
from .envelope import BEGIN, parse_envelope
from .errors import BadInput, Exists, Mismatch, Missing
from .hunks import apply_hunks
from .lines import BOM, encode, ends_lines_with_cr
from .search import Budget
from .unified import GIT, parse_unified

_LETTERS = {"add": "A", "delete": "D", "update": "M", "move": "R", "copy": "C"}
_MAX_LINES = 500_000
"""Each costs a hundred times its shortest spelling in memory."""
_MAX_WORK_BYTES = 256 * 1024 * 1024
"""Of files, counting each once for every change to it: a short patch can copy or change a large file many times."""


class Patched(NamedTuple):
    files: dict[str, File | None]
    """What to write, or None to delete. A file that ends as it began is left out."""
    summary: list[str]
    """`A path`, `M path`, `D path`, `R path -> path` or `C path -> path`, in the patch's order."""


def parse(patch: str | bytes, cwd: str = WORKSPACE) -> list[Change]:
    """Read an envelope or a unified diff. Raises only `BadInput`."""
    text = (encode(patch) if isinstance(patch, str) else patch).removeprefix(BOM)
    if ends_lines_with_cr(text):
        text = text.replace(b"\r", b"\n")
    if text.count(b"\n") > _MAX_LINES:
        raise BadInput(f"The patch has more than {_MAX_LINES} lines. Send it in parts, or upload the files.")
    lines = text.removesuffix(b"\n").split(b"\n")
    first = next((line for line in lines if line.strip() == BEGIN or line.startswith((GIT, b"+++ "))), b"")
    # A CR on a header came from how the patch was saved. Any other is part of a file's line.
    if first.endswith(b"\r"):
        lines = [line.removesuffix(b"\r") for line in lines]
    changes = parse_envelope(lines, cwd) if first.strip() == BEGIN else parse_unified(lines, cwd)
    if not changes:
        raise BadInput(
            "The patch has no hunks. Send a unified diff ('--- a/PATH', '+++ b/PATH', '@@' and the changed lines), "
            "or '*** Begin Patch', '*** Update File: PATH', the changed lines and '*** End Patch'."
        )
    return changes


def paths(changes: Sequence[Change]) -> list[str]:
    """Every path whose state `apply` needs, once each. Some may not exist."""
    named = (path for change in changes for path in (change.path, *change.fallbacks, change.target))
    return list(dict.fromkeys(path for path in named if path))


def apply(changes: Sequence[Change], files: Mapping[str, File | None]) -> Patched:
    """Make the changes in order. `files` has each of their `paths`, with None for one that does not exist."""
    state = dict(files)
    budget = Budget(
        sum((file.content.count(b"\n") or file.content.count(b"\r")) + 1 for file in files.values() if file)
    )
    summary = []
    commit = work = 0
    before_commit: dict[str, File | None] = {}
    for change in changes:
        if change.commit != commit:
            commit, before_commit = change.commit, {}
        path = next((path for path in (change.path, *change.fallbacks) if state[path]), change.path)
        target = change.target or path
        old = (before_commit.get(path) if change.kind == "copy" else None) or state[path]
        kind = "add" if old is None and _fills_empty_file(change) else change.kind
        if state[target] and (kind == "add" or target != path):
            raise Exists(f"{target} already exists. Update it, or delete it earlier in the patch.", path=target)
        if old is None and kind != "add":
            raise Missing(f"{path} does not exist. Check the path, or add the file instead.", path=path)
        content, mode = old or File(b"")
        if (work := work + len(content)) > _MAX_WORK_BYTES:
            raise BadInput("The patch changes or copies large files too many times. Send it in parts.", path=path)
        content = apply_hunks(content, change, path, budget)
        if kind == "delete" and change.hunks and content.removeprefix(BOM):
            message = f"{path} has lines that the patch does not remove, so it was not deleted. No file was changed."
            raise Mismatch(f"{message} Read it and send the patch again.", path=path, hunk=len(change.hunks))
        for touched in (path, target):
            before_commit.setdefault(touched, state[touched])
        if kind in ("delete", "move"):
            state[path] = None
        if kind != "delete":
            state[target] = File(content, _mode(mode, change.executable))
        summary.append(f"{_LETTERS[kind]} {path}" + (f" -> {target}" if target != path else ""))
    changed = {path: file for path, file in state.items() if file != files[path]}
    return Patched(changed, [line.encode(errors="replace").decode() for line in dict.fromkeys(summary)])


def _fills_empty_file(change: Change) -> bool:
    """Some tools write a new file as `@@ -0,0` under its own name, with no /dev/null."""
    return change.kind == "update" and [(hunk.position, hunk.old) for hunk in change.hunks] == [(0, [])]


def _mode(mode: int, executable: bool | None) -> int:
    """Git records only whether a file is executable, so a private file stays private."""
    if executable is None:
        return mode
    return mode | 0o100 | (mode & 0o044) >> 2 if executable else mode & ~0o111
