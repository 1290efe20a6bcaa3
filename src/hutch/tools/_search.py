"""The tools that find files and lines."""

import re
from typing import Annotated, Any

from hutch import contract
from hutch.contract import GrepMatches, GrepOutput, InvalidRequestError
from hutch.tools._call import Call
from hutch.tools._results import TEXT_CHARACTERS, ToolResult, lines, result
from hutch.tools._tool import Arguments, Positive, about, tool

_NOT_THE_PROJECTS = (".venv", "venv", "node_modules", "__pycache__", ".tox", ".mypy_cache")
"""Left out even where no .gitignore names them."""
_WILDCARD = re.compile(r"[*?\[{\\]")
_SPECIAL = re.compile(r"[*?\[{},\\]")

_Where = Annotated[str | None, about("Default: the project.")]
_Ignored = Annotated[bool, about("Also search what git ignores, .venv and node_modules.")]


def _filters(ignored: bool, exclude: list[str], named: str) -> dict[str, Any]:
    """A search that names one of the folders that are left out is asking for ignored files."""
    if ignored or set(named.split("/")) & set(_NOT_THE_PROJECTS):
        return {"gitignore": False, "exclude": exclude}
    return {"gitignore": True, "exclude": [*exclude, *(f"{name}/" for name in _NOT_THE_PROJECTS)]}


def _found(call: Call, rows: list[str], reply: Any, filters: dict[str, Any]) -> ToolResult:
    text = lines(*rows)
    if reply.truncated or len(text) > TEXT_CHARACTERS:
        call.notes.append("There may be more. Narrow the search.")
    elif not rows and filters["gitignore"]:
        call.notes.append("Ignored files were left out. Set ignored to search them too.")
    if len(text) > TEXT_CHARACTERS:
        text = text[:TEXT_CHARACTERS].rpartition("\n")[0]
    return result(text or "No matches.", reply)


async def _also_from_the_shell(call: Call, glob: str) -> str:
    """A glob that starts at the project, widened to start at the shell's folder too if that is in the project."""
    state = await call.state()
    project = state.start_cwd.rstrip("/") + "/"
    if "/" not in glob.rstrip("/") or glob.startswith(("/", "**/")) or not state.cwd.startswith(project):
        return glob
    folder = _SPECIAL.sub(r"\\\g<0>", state.cwd.removeprefix(project))
    return f"{{{folder}/,}}{glob.removeprefix('./')}"


class Glob(Arguments):
    pattern: Annotated[str, about("Such as src/**/*.py. With no slash, it matches names at any depth.")]
    path: _Where = None
    ignored: _Ignored = False


@tool("glob", Glob, "reads")
async def glob(call: Call, it: Glob) -> ToolResult:
    """Find files by name."""
    names, given = it.pattern.rstrip("/").split("/"), it.path
    if len(names) == 1:
        pattern = f"**/{it.pattern}"
    elif given is None or names[0] in ("", "~"):  # Its start is a path like any other.
        plain = next((n for n, name in enumerate(names) if _WILDCARD.search(name)), len(names) - 1)
        given = "/".join(names[:plain]) + "/" if plain else None
        pattern = it.pattern.removeprefix(given or "")
    else:
        pattern = it.pattern
    path = await call.existing_path(given)
    filters = _filters(it.ignored, [], f"{given}/{pattern}")
    if given is None:
        pattern = await _also_from_the_shell(call, pattern)
    found = await call.computer.files.glob(path, pattern, **filters)
    return _found(call, [await call.shown(match) for match in found.matches], found, filters)


class Grep(Arguments):
    pattern: Annotated[str, about("A regular expression, as ripgrep reads it.")]
    path: _Where = None
    include: Annotated[str | None, about("A glob such as *.py, or !tests/** to leave files out.")] = None
    regex: Annotated[bool | None, about("False for literal text.")] = None
    ignore_case: bool = False
    context: Annotated[int, about("Lines around each match.")] = 0
    output: GrepOutput = "lines"
    limit: Positive = contract.MAX_ENTRIES
    ignored: _Ignored = False


@tool("grep", Grep, "reads")
async def grep(call: Call, it: Grep) -> ToolResult:
    """Search files' text. Gives the matching lines, or only files or counts."""
    path, written = await call.existing_path(it.path), it.include or ""
    glob = written.removeprefix("!")
    if it.path is None:
        glob = await _also_from_the_shell(call, glob)
    include, exclude = (None, [glob]) if written.startswith("!") else (glob or None, [])
    filters = _filters(it.ignored, exclude, f"{it.path}/{written if include else ''}")

    async def search(regex: bool) -> GrepMatches:
        return await call.computer.files.grep(
            path, it.pattern, regex=regex, ignore_case=it.ignore_case, include=include, context=it.context,
            output=it.output, limit=min(it.limit, contract.MAX_ENTRIES), **filters,
        )  # fmt: skip

    found, refusal = GrepMatches(path, [], False), None
    try:
        found = await search(it.regex is not False)
    except InvalidRequestError as error:
        refusal = error
    may_be_literal = it.regex is None and not set(it.pattern).isdisjoint("()[]{}*+?$^\\")
    if may_be_literal and not _has_any(found) and _has_any(literal := await search(False)):
        call.notes.append("As a regular expression it finds nothing, so it was taken as literal text.")
        found = literal
    elif refusal:
        raise refusal
    if it.path and "/" in (include or "") and not _has_any(found):
        call.notes.append(f"The glob in include starts at {path}.")
    return _found(call, await _rows(call, found, it.context), found, filters)


def _has_any(found: GrepMatches) -> bool:
    return bool(found.matches or found.files or found.counts)


async def _rows(call: Call, found: GrepMatches, context: int) -> list[str]:
    """As grep prints them."""
    rows = [await call.shown(path) for path in found.files]
    rows += [f"{await call.shown(path)}:{count}" for path, count in found.counts.items()]
    following = None
    for match in found.matches:
        path, first = await call.shown(match.path), match.line - len(match.before)
        if context and following not in (None, (path, first)):
            rows.append("--")
        for number, text in enumerate([*match.before, match.text, *match.after], first):
            mark = ":" if number == match.line else "-"
            rows.append(f"{path}{mark}{number}{mark}{text}")
        following = path, match.line + len(match.after) + 1
    return rows
