"""Working out what taking back one step does to the newest files: a three-way merge, path by path. It blocks."""

import hashlib
import stat

from hutch._merge import MergeConflict, Version, merge
from hutch.channel.steps import CHUNK_BYTES, ancestors
from hutch.contract.errors import ComputerFileConflict, InvalidRequestError
from hutch.contract.limits import MAX_EDIT_FILE_BYTES
from hutch.host.steps.entries import Difference, Entry, alike, shown
from hutch.host.steps.ignoring import Folding
from hutch.host.steps.log import Log
from hutch.host.steps.marks import marks_for
from hutch.host.steps.orders import Work

_NAMED = 20
_WHOLE_FIELDS = ("user", "group", "attributes")
"""Each goes back unless a later step has changed it."""


def _repository(path: bytes) -> bytes | None:
    before, found, _ = (path + b"/").partition(b"/.git/")
    return before + b"/.git" if found else None


class _Revert:
    def __init__(self, log: Log, number: int) -> None:
        self._log, self._number = log, number
        self._folding = Folding(log, number - 1, number)
        self.wanted: dict[bytes, Entry | None] = {}
        self.chunks: dict[bytes, bytes] = {}
        self.skipped: set[bytes] = set()
        self.conflicts: dict[bytes, str] = {}
        self._moved_on: dict[bytes, bool] = {}

    def now(self, path: bytes) -> Entry | None:
        return self._log.entry(path, self._log.newest)

    def take_back(self, difference: Difference) -> None:
        """Call this for what is in a folder before the folder itself."""
        path, before, after = difference
        if (repository := _repository(path)) and self._has_moved_on(repository):
            self.skipped.add(repository)
        elif not alike(now := self.now(path), before):
            try:
                if not (difference.is_recorded and Difference(path, now, None).is_recorded):
                    raise MergeConflict("could not be recorded")
                self._place(path, now, before if alike(now, after) else self._merged(after, now, before))
            except MergeConflict as conflict:
                if self._folding.folds(difference):
                    self.skipped.add(path)
                else:
                    self.conflicts[path] = str(conflict)

    def _has_moved_on(self, repository: bytes) -> bool:
        """Later commits may need the objects that this step made, so a `.git` goes back whole or not at all."""
        if repository not in self._moved_on:
            later = self._log.differences(self._number, self._log.newest, repository)
            self._moved_on[repository] = any(difference.is_shown for difference in later)
        return self._moved_on[repository]

    def _merged(self, base: Entry | None, now: Entry | None, before: Entry | None) -> Entry | None:
        sides = [entry for entry in (now, before, base) if entry]
        if any(entry.size > MAX_EDIT_FILE_BYTES for entry in sides):
            raise MergeConflict("has changed since, and is too large to merge")
        versions = [entry and Version(entry.mode, b"".join(self._log.content(entry))) for entry in (base, now, before)]
        if (merged := merge(*versions)) is None:
            return None
        content = merged.content
        if stat.S_ISREG(merged.mode):
            chunks = [content[at : at + CHUNK_BYTES] for at in range(0, len(content), CHUNK_BYTES)]
            digests = [hashlib.sha256(chunk).digest() for chunk in chunks]
            self.chunks.update(zip(digests, chunks, strict=True))
            content = b"".join(digests)
        entry = sides[0]._replace(mode=merged.mode, size=len(merged.content), content=content)
        if not (base and before):
            return entry
        unchanged_since = [name for name in _WHOLE_FIELDS if getattr(entry, name) == getattr(base, name)]
        return entry._replace(**{name: getattr(before, name) for name in unchanged_since})

    def _place(self, path: bytes, now: Entry | None, wanted: Entry | None) -> None:
        folder_goes = now and now.is_folder and not (wanted and wanted.is_folder)
        if folder_goes and any(self.wanted.get(each, True) for each in self._log.stamps(path) if each != path):
            if wanted:
                raise MergeConflict("is a folder in which files have been made since")
            return
        missing = {}
        for folder in ancestors(path) if wanted else ():
            if (present := self.now(folder)) and present.is_folder:
                break
            if present and not alike(present, self._log.entry(folder, self._number)):
                raise MergeConflict("is in a folder that a file has replaced since")
            if before := self._log.entry(folder, self._number - 1):
                missing[folder] = before
        self.wanted |= {**missing, path: wanted}


def reverting(log: Log, number: int, now_ms: int) -> Work:
    """What it changes gets the time of now, as from any edit."""
    if number == 0:
        raise InvalidRequestError("Step 0 is the start, and changed nothing. To go back to it, rewind.")
    revert = _Revert(log, number)
    for difference in reversed(log.differences(number - 1, number)):
        if difference.is_shown:
            revert.take_back(difference)
    if conflicts := sorted(revert.conflicts.items()):
        named = "; ".join(f"{shown(path)[:300]} {why}" for path, why in conflicts[:_NAMED])
        more = f"; and {len(conflicts) - _NAMED} more" if len(conflicts) > _NAMED else ""
        raise ComputerFileConflict(
            f"Step {number} cannot be taken back alone, so nothing was changed: {named}{more}. Rewind, or edit them.",
            paths=[shown(path) for path, _ in conflicts[:100]],
        )
    differences = [
        Difference(path, revert.now(path), entry and entry._replace(link=b"", modified=now_ms * 10**6))
        for path, entry in sorted(revert.wanted.items())
    ]
    changing = [difference for difference in differences if difference.is_shown]
    marks = marks_for(log, "revert", number)
    return Work(changing, [shown(path) for path in sorted(revert.skipped)], marks, revert.chunks)
