"""Which files processes may be writing through `mmap`, of which inotify says nothing.

The first write to a mapped page is a fault, and sets the file's change time. Later ones leave no trace until the page
has been flushed.
"""

from __future__ import annotations

import os
import stat

from hutch.channel.steps import is_under
from hutch.guest import syscalls
from hutch.guest.children import read_proc

_KERNEL_THREAD = 0x200000


class Mappings:
    def __init__(self, roots: list[bytes]) -> None:
        self._roots = roots
        self.mapped: set[bytes] = set()
        """Files that are mapped for writing now."""
        self.held: set[bytes] = set()
        """Files that may have been so since the last look, although nobody has closed them."""
        self.hidden = False
        """A process does not let the guest see its mappings, as after it has changed its user."""
        self._harmless: dict[str, list[bytes] | None] = {}
        """Processes that had no such mapping, with their start and their counts of faults then."""

    def look(self) -> None:
        self.mapped, self.held, self.hidden = set(), set(), False
        before, self._harmless, own = self._harmless, {}, str(os.getpid())
        for pid in os.listdir("/proc"):
            if not pid.isdigit() or pid == own:
                continue
            if before.get(pid, ()) is None:
                self._harmless[pid] = None
            elif fields := read_proc(f"/proc/{pid}/stat").rpartition(b")")[2].split():
                marks = None if int(fields[6]) & _KERNEL_THREAD else [fields[19], fields[7], fields[9]]
                if marks is None or marks == before.get(pid) or not self._may_write(pid):
                    self._harmless[pid] = marks

    def _may_write(self, pid: str) -> bool:
        try:
            try:
                return self._read(pid)
            except PermissionError:
                return self._read_as_owner(pid)
        except PermissionError:
            state = read_proc(f"/proc/{pid}/stat").rpartition(b") ")[2][:1]
            self.hidden = self.hidden or (state not in b"ZX" and bool(read_proc(f"/proc/{pid}/cmdline")))
            return True
        except OSError:  # It has ended.
            return False

    def _read_as_owner(self, pid: str) -> bool:
        """These ids are the thread's own."""
        owner = os.stat(f"/proc/{pid}")
        syscalls.set_file_ids(owner.st_uid, owner.st_gid)
        try:
            return self._read(pid)
        finally:
            syscalls.set_file_ids(os.geteuid(), os.getegid())

    def _covered(self, path: bytes) -> list[bytes]:
        """The path by way of each root that it is in. The kernel gives it with no symlink."""
        found = []
        for root in self._roots:
            real = os.path.realpath(root) if root.count(b"/") > 1 else root
            if is_under(path, real):
                found.append(root + path[len(real) :])
        return found

    def _read(self, pid: str) -> bool:
        with open(f"/proc/{pid}/maps", "rb", buffering=0) as file:
            rows = [line.split(None, 5) for line in file.readall().split(b"\n") if b"s " in line]
        mapped = False
        for row in rows:
            if len(row) == 6 and row[1].endswith(b"s") and (paths := self._covered(row[5].replace(b"\\012", b"\n"))):
                is_writable = b"w" in row[1]
                (self.mapped if is_writable else self.held).update(paths)
                mapped = mapped or is_writable
        for number in os.listdir(folder := f"/proc/{pid}/fd".encode()):
            try:
                paths = self._covered(os.readlink(link := folder + b"/" + number))
                if paths and stat.S_IMODE(os.lstat(link).st_mode) == 0o700:  # It is open to read and to write.
                    self.held.update(paths)
            except FileNotFoundError:
                continue
        return mapped
