"""Steps as commits, in the language of git-fast-import(1). It blocks."""

import stat
from collections.abc import Iterable, Iterator

from hutch.contract.steps import Step
from hutch.host.steps.entries import Difference, Entry
from hutch.host.steps.ignoring import MAX_INDEX_BYTES, Ignoring, tracked_paths
from hutch.host.steps.log import Log

BRANCH = "main"
_SUBJECT_WIDTH = 72
_RULES = (b"/.gitignore", b"/.git/info/exclude", b"/.git")


def _message(step: Step) -> str:
    whole = f"Step {step.number}: {step.kind} {step.asked}".strip()
    subject = whole.splitlines()[0][:_SUBJECT_WIDTH]
    facts = {"Status": step.status, "Exit-Code": step.exit_code, "By": step.by, "Overlaps": step.overlaps or None}
    trailers = "\n".join(f"{key}: {value}" for key, value in facts.items() if value is not None)
    return "\n\n".join([subject, *[step.asked.strip()] * (subject != whole), trailers]).replace("\0", "\ufffd") + "\n"


def _quoted(name: bytes) -> bytes:
    return b'"%s"' % name.replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\n", b"\\n")


class _Tree:
    def __init__(self, log: Log, top: bytes) -> None:
        self._log, self._prefix = log, top.rstrip(b"/") + b"/"
        self._number = -1
        self._files: dict[bytes, Entry] = {}
        """Ignored ones too."""
        self._committed: set[bytes] = set()

    def _fits_git(self, path: bytes, entry: Entry) -> bool:
        is_inside = path.startswith(self._prefix) and b"/.git/" not in path.lower() + b"/"
        return is_inside and (entry.is_file or entry.type == "symlink")

    def _perhaps_otherwise_ignored(self, differences: list[Difference]) -> Iterable[bytes]:
        if any(difference.path.endswith(_RULES) for difference in differences):
            return self._files
        found: list[bytes] = []
        for path, *sides in differences:
            if path.endswith(b"/.git/index"):
                old, new = (self._in_index(side) for side in sides)
                found += [path.removesuffix(b".git/index") + name for name in old ^ new]
        return self._files.keys() & found

    def _in_index(self, index: Entry | None) -> set[bytes]:
        is_read = index and index.is_file and index.size <= MAX_INDEX_BYTES
        return tracked_paths(b"".join(self._log.content(index))) if index and is_read else set()

    def move_to(self, number: int) -> Iterator[bytes]:
        """Deletions come first, since a folder may have become a file."""
        differences = [each for each in self._log.differences(self._number, number) if each.is_shown]
        self._number, changed = number, {difference.path for difference in differences}
        for path, _, new in differences:
            self._files.pop(path, None)
            if new and self._fits_git(path, new):
                self._files[path] = new
        judged, ignoring = changed.union(self._perhaps_otherwise_ignored(differences)), Ignoring(self._log, number)
        wanted = {path for path in judged if path in self._files and not ignoring.has(path, False)}
        for path in sorted(self._committed & (judged - wanted)):
            self._committed.remove(path)
            yield b"D %s\n" % _quoted(path.removeprefix(self._prefix))
        for path in sorted(wanted):
            if path in changed or path not in self._committed:
                self._committed.add(path)
                yield from self._file(path, self._files[path])

    def _file(self, path: bytes, entry: Entry) -> Iterator[bytes]:
        mode = b"120000" if not entry.is_file else b"100755" if entry.mode & stat.S_IXUSR else b"100644"
        yield b"M %s inline %s\n" % (mode, _quoted(path.removeprefix(self._prefix)))
        yield b"data %d\n" % (entry.size if entry.is_file else len(entry.content))
        yield from self._log.content(entry)


def _commit(tree: _Tree, number: int, message: str, time_ms: int) -> Iterator[bytes]:
    text = message.encode()
    yield f"commit refs/heads/{BRANCH}\ncommitter Hutch <> {time_ms // 1000} +0000\ndata {len(text)}\n".encode() + text
    yield from tree.move_to(number)
    yield f"\nreset refs/tags/step-{number}\nfrom refs/heads/{BRANCH}\n\n".encode()


def commits(log: Log, top: bytes) -> Iterator[bytes]:
    """Each has a tag, and those files in the folder `top` that git did not ignore after its step."""
    tree, oldest = _Tree(log, top), log.oldest()
    for step in log.steps(-1):
        if step.number == oldest > 0:
            yield from _commit(tree, oldest - 1, f"Steps 0 to {oldest - 1}, which are not kept\n", step.started_at)
        yield from _commit(tree, step.number, _message(step), step.ended_at)
    yield b"done\n"
