"""Whole folders, in and out, as tar archives."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import tarfile

from hutch.channel import tar
from hutch.channel.payloads import PIECE_BYTES
from hutch.guest import scan
from hutch.guest.calls import Refused
from hutch.guest.files.commit import Incoming, Scratch, Step, rename_all, renaming
from hutch.guest.files.ignoring import Filter
from hutch.guest.files.paths import check_folder, on_path, open_regular, refusal, shown, staging_folder, sync_folder
from hutch.guest.files.reading import send_content
from hutch.guest.files.staging import fill
from hutch.guest.libc import libc
from hutch.guest.users import acting

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from hutch.channel import headers
    from hutch.guest.calls import Call, Reply

_FEW_ENTRIES = 128
"""Up to here each is flushed by itself: flushing a whole file system waits for everyone else's writes too."""


def _sync_all(folder: str) -> None:
    """Flush the file system that holds `folder`. For many files that is far cheaper than a flush for each."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if libc("syncfs", fd):
            raise RuntimeError("the files could not be flushed to disk")
    finally:
        os.close(fd)


def copy(path: str, to: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        try:
            shutil.copytree(path, to, symlinks=True)
        except shutil.Error as error:
            source, _, reason = error.args[0][0]
            code = "disk_full" if f"[Errno {errno.ENOSPC}]" in reason else "invalid_request"
            raise Refused(code, f"{shown(source)} cannot be copied, so nothing was moved: {shown(reason)}") from None
    else:
        shutil.copy2(path, to, follow_symlinks=False)
    _sync_all(os.path.dirname(to))


def _walk(root: str, asked: headers.Download) -> Iterator[tuple[str, str, os.stat_result]]:
    """The folder itself as `.`, then all that is in it, each with a path that opens it. What vanishes is left out."""
    filters = [Filter.above(root, asked.get("gitignore", False), asked.get("exclude", []))]  # By depth.
    for entry in scan.walk(f"{root}/."):
        try:
            is_folder = stat.S_ISDIR((status := entry.status()).st_mode)
            if entry.depth and filters[entry.depth].leaves_out(entry.name, is_folder):
                continue
            scan.check_length(path := root + entry.path)
            if is_folder:
                filters[entry.depth + 1 :] = [filters[entry.depth].inside(entry)]
                entry.enter(entry.names())
            elif scan.is_too_long(path):
                path = f"/proc/self/fd/{entry.parent_fd()}/{entry.name}"
        except FileNotFoundError:
            continue
        except OSError as error:
            raise refusal(error, os.path.normpath(root + entry.path)[: scan.PATH_MAX]) from None
        yield f".{entry.path}", path, status


def _header(name: str, status: os.stat_result, target: str = "") -> bytes:
    return tar.header(name, status, stat.S_IMODE(status.st_mode), target)


def _send_file(call: Call[headers.Download], path: str, name: str, unsent: bytearray) -> None:
    fd, status = open_regular(path)
    try:
        unsent += _header(name, status)
        # Small files share a piece, because each piece has a fixed cost at both ends.
        start = os.read(fd, min(status.st_size, PIECE_BYTES))
        unsent += start
        if len(start) < status.st_size:
            call.write(bytes(unsent))
            left = status.st_size - len(start)
            del unsent[:], start
            send_content(call, fd, left, path)
        unsent += bytes(tar.padding(status.st_size))
    finally:
        os.close(fd)


def _check_packable(call: Call[headers.Download], root: str) -> None:
    """Find what would stop the archive before any of it is sent: later, an error can only cut the stream."""
    size = 0
    for entries, (name, path, status) in enumerate(_walk(root, call.header)):
        if stat.S_ISREG(status.st_mode):
            size += status.st_size
            if not status.st_mode & stat.S_IRUSR and not os.access(path, os.R_OK):
                raise refusal(OSError(errno.EACCES, ""), root + name[1:])
        if size > call.header["limit"] or entries > call.header["entries"]:
            limits = f"{call.header['limit']} bytes or {call.header['entries']} entries"
            raise Refused("file_too_large", f"{shown(root)} holds more than {limits}. Download it in parts.")


@on_path
def pack(call: Call[headers.Download], root: str) -> Reply:
    """Stream a folder. Sockets, FIFOs and devices hold no data, and are left out."""
    check_folder(root)
    _check_packable(call, root)
    unsent = bytearray()
    for walked, path, status in _walk(root, call.header):
        name = call.header.get("top", ".") + walked[1:]
        try:
            if stat.S_ISDIR(status.st_mode):
                unsent += _header(name, status)
            elif stat.S_ISLNK(status.st_mode):
                unsent += _header(name, status, os.readlink(path))
            elif stat.S_ISREG(status.st_mode):
                _send_file(call, path, name, unsent)
        except FileNotFoundError:
            continue
        except OSError as error:
            raise refusal(error, root + walked[1:]) from None
        while len(unsent) >= PIECE_BYTES:
            call.write(bytes(unsent[:PIECE_BYTES]))
            del unsent[:PIECE_BYTES]
    call.write(bytes(unsent) + tar.END)
    return {}


def _next_entry(incoming: Incoming) -> tarfile.TarInfo | None:
    reading = tar.read_header(pax=True)
    wanted = next(reading)
    try:
        while True:
            wanted = reading.send(next(incoming.exactly(wanted)))
    except StopIteration as done:
        entry: tarfile.TarInfo | None = done.value
        return entry


def _inside(tree: str, name: str) -> str:
    return "/".join([tree, *tar.split_name(name)])


def _extract(call: Call[headers.Unpack], tree: str) -> tuple[dict[str, tarfile.TarInfo], Reply]:
    """Fill the new folder `tree`. Returns its folders' entries, whose modes may forbid moving them, and the counts."""
    incoming = Incoming(call)
    folders: dict[str, tarfile.TarInfo] = {}
    links: dict[str, str] = {}
    made = {tree}
    acting.claim(tree)
    entries = size = 0
    while entry := _next_entry(incoming):
        path = _inside(tree, entry.name)
        entries += path != tree
        if entries > call.header["entries"]:
            raise Refused("file_too_large", f"An upload holds {call.header['entries']} entries. Send it in parts.")
        if entry.issparse() or not (entry.isreg() or entry.isdir() or entry.issym() or entry.islnk()):
            raise tar.Malformed(f"holds {shown(entry.name[:200])!r}, which is not a plain file, a folder or a link")
        try:
            if (folder := path if entry.isdir() else os.path.dirname(path)) not in made:
                os.makedirs(folder, exist_ok=True)
                while folder not in made:
                    made.add(folder)
                    acting.claim(folder)
                    folder = os.path.dirname(folder)
            if entry.isdir():
                folders[path] = entry
            elif entry.issym():
                links[path] = entry.linkname
            elif entry.islnk():
                os.link(_inside(tree, entry.linkname), path)
            else:
                size += _extract_file(entry, path, incoming, entries <= _FEW_ENTRIES)
        except (FileExistsError, NotADirectoryError, FileNotFoundError):
            raise tar.Malformed(f"holds {shown(entry.name[:200])!r} twice, or in a wrong place") from None
    while incoming.some(PIECE_BYTES):  # Only a stream that has ended is known to be whole.
        pass
    for path, target in links.items():  # Last, so that nothing is written through one.
        try:
            os.symlink(target, path)
        except (FileExistsError, FileNotFoundError, ValueError):
            raise tar.Malformed(f"holds a symlink {shown(path[len(tree) + 1 :])!r} that cannot be made") from None
    if entries > _FEW_ENTRIES:
        _sync_all(tree)
    else:
        for folder in made:
            sync_folder(folder)
    return folders, {"path": call.header["path"], "entries": entries, "bytes": size}


def _extract_file(entry: tarfile.TarInfo, path: str, incoming: Incoming, flush: bool) -> int:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        size = fill(fd, incoming.exactly(entry.size))
        acting.claim(fd)
        _set_mode_and_time(fd, entry, flush)
    finally:
        os.close(fd)
    list(incoming.exactly(tar.padding(size)))
    return size


def _set_mode_and_time(fd: int, entry: tarfile.TarInfo, flush: bool) -> None:
    os.fchmod(fd, entry.mode & 0o777)
    if 0 <= entry.mtime < 2**40:
        os.utime(fd, (entry.mtime, entry.mtime))
    if flush:
        os.fsync(fd)


def _merge(staging: str, root: str) -> tuple[list[Step], set[str]]:
    """The steps that put the staged tree at `root`, and those of its folders that are already there."""
    steps: list[Step] = []
    shared = set()
    pending = [(f"{staging}/tree", root)]
    while pending:
        staged, path = pending.pop()
        is_folder = stat.S_ISDIR(os.lstat(staged).st_mode)
        if is_folder and os.path.isdir(path):
            shared.add(staged)
            pending += [(f"{staged}/{name}", os.path.join(path, name)) for name in os.listdir(staged)]
        elif os.path.lexists(path) and (is_folder or stat.S_ISDIR(os.lstat(path).st_mode)):
            there, sent = ("file", "folder") if is_folder else ("folder", "file")
            message = f"{shown(path)} is a {there} and the upload has a {sent} there, so nothing was changed."
            raise Refused("file_conflict", f"{message} Move or remove it first.")
        else:
            steps.append(Step(path, staged, f"{staging}/{len(steps)}"))
    return steps, shared


@on_path
def unpack(call: Call[headers.Unpack], root: str) -> Reply:
    """Nothing changes until the whole archive is on disk. What the folder has and the archive lacks stays."""
    root = os.path.realpath(root)
    if os.path.lexists(root) and not os.path.isdir(root):
        raise Refused("file_conflict", f"{shown(root)} is not a folder. Remove it first, or choose another path.")
    folder = staging_folder(os.path.join(root, "."))
    with Scratch(call, folder, call.header["streamed"]) as staging:
        os.mkdir(staging, 0o700)
        os.mkdir(tree := f"{staging}/tree")
        try:
            folders, counts = _extract(call, tree)
        except tar.Malformed as error:
            message = f"The archive {error}, so nothing was changed. Send a whole, uncompressed tar."
            raise Refused("invalid_request", message) from None
        with renaming:
            steps, shared = _merge(staging, root)
            changed = rename_all(steps)
    few = counts["entries"] <= _FEW_ENTRIES
    try:
        for path in sorted(folders.keys() - shared, reverse=True):
            fd = os.open(root + path.removeprefix(tree), os.O_RDONLY | os.O_DIRECTORY)
            try:
                _set_mode_and_time(fd, folders[path], few)
            finally:
                os.close(fd)
        for path in changed if few else [folder]:
            (sync_folder if few else _sync_all)(path)
    except OSError as error:
        raise RuntimeError(f"the files are in place, but not all modes are: {error.strerror}") from None
    return counts
