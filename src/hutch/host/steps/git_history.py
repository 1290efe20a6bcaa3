"""Steps as commits, in the language of git-fast-import(1). It blocks.

Each commit has what `git add -A` would have found after its step: a file that is in one stays until it is deleted, even
if a later rule ignores it.
"""

import stat
from collections.abc import Iterator

from hutch.contract.steps import Step
from hutch.host.steps.entries import Entry
from hutch.host.steps.ignoring import Ignoring
from hutch.host.steps.log import Log

BRANCH = "main"
_SUBJECT_WIDTH = 72
_RULES = (b"/.gitignore", b"/.git/info/exclude")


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
        self._log, self._top = log, top
        self._prefix = top.rstrip(b"/") + b"/"
        self._number = -1
        self._tracked: set[bytes] = set()
        self._ignored: dict[bytes, Entry] = {}

    def _fits_git(self, path: bytes, entry: Entry) -> bool:
        is_inside = path.startswith(self._prefix) and b"/.git/" not in path.lower() + b"/"
        return is_inside and (entry.is_file or entry.type == "symlink")

    def move_to(self, number: int) -> Iterator[bytes]:
        """Deletions come first, since a folder may have become a file."""
        differences = self._log.differences(self._number, number, self._top)
        self._number, changed = number, dict[bytes, Entry]()
        for difference in differences:
            path, _, new = difference
            if difference.is_shown:
                self._ignored.pop(path, None)
                if new and self._fits_git(path, new):
                    changed[path] = new
                elif path in self._tracked:
                    self._tracked.remove(path)
                    yield b"D %s\n" % _quoted(path.removeprefix(self._prefix))
        if any(difference.path.endswith(_RULES) for difference in differences):
            changed, self._ignored = changed | self._ignored, {}
        ignoring = Ignoring(self._log, number)
        for path, entry in changed.items():
            if path not in self._tracked and ignoring.has(path, False):
                self._ignored[path] = entry
            else:
                self._tracked.add(path)
                yield from self._file(path, entry)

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
    """With names relative to the folder `top`, and a tag for each step."""
    tree, oldest = _Tree(log, top), log.oldest()
    for step in log.steps(-1):
        if step.number == oldest > 0:
            yield from _commit(tree, oldest - 1, f"Steps 0 to {oldest - 1}, which are not kept\n", step.started_at)
        yield from _commit(tree, step.number, _message(step), step.ended_at)
    yield b"done\n"
