"""Making a VM's disk from an image's layers. A program of its own, which the host runs in a sandbox.

mke2fs copies the unpacked files, which all belong to the sandbox's root, into a new file system. debugfs then gives
each the owner, mode and extended attributes that its layer named. So none of this takes a second user id.
"""

from __future__ import annotations

import os
import stat
import sys
import tarfile

from hutch.guest.vm.image_tree import Inode, Tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_EXT4 = (
    "-q", "-t", "ext4", "-b", "4096", "-I", "256", "-m", "0", "-J", "size=64",
    "-E", "lazy_itable_init=1,lazy_journal_init=1,root_owner=0:0,no_copy_xattrs",
)  # fmt: skip
_MAX_LINE_BYTES = 4000


def _start(argv: list[str], stream: int) -> tuple[int, int]:
    """A program's pid, and a pipe from its stdout (1) or its stderr (2)."""
    reader, writer = os.pipe()
    pid = os.posix_spawnp(argv[0], argv, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, writer, stream)])
    os.close(writer)
    return pid, reader


def _run(*argv: str, highest_success: int = 0) -> None:
    pid, reader = _start([*argv], 2)
    with open(reader, errors="replace") as stderr:
        # debugfs says its version, and exits with 0 whatever else it says.
        said = [line.strip() for line in stderr if not line.startswith("debugfs 1.")]
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if not 0 <= code <= highest_success or (said and argv[0] == "debugfs"):
        raise SystemExit(f"{argv[0]} failed: {' '.join(said[:2])}")


def _unpack(layers: list[str], working_dir: str) -> list[tuple[str, int, Inode]]:
    tree = Tree(os.path.abspath("tree"))
    for layer in layers:
        pid, reader = _start(["gzip", "-dcf", layer], 1)
        with open(reader, "rb") as stream:
            if stream.peek(1):
                tree.add_layer(stream)
            while stream.read(1 << 20):
                pass
        if os.waitpid(pid, 0)[1]:
            raise SystemExit("a layer is damaged")
    return [*tree.finish(working_dir)]


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _corrections(files: list[tuple[str, int, Inode]]) -> Iterator[str]:
    """Commands for debugfs."""
    os.mkdir("values")
    values: dict[bytes, str] = {}
    for path, mode, inode in files:
        fields = {"uid": inode.uid, "gid": inode.gid, "mode": 0 if inode.mode == mode else inode.mode}
        if stat.S_ISCHR(inode.mode) or stat.S_ISBLK(inode.mode):
            fields["block[1]"] = inode.device
        yield from (f"set_inode_field {_quoted(path)} {field} {value}" for field, value in fields.items() if value)
        for name, content in inode.xattrs:
            if content not in values:
                with open(values.setdefault(content, f"values/{len(values)}"), "wb") as file:
                    file.write(content)
            yield f"ea_set -f {values[content]} {_quoted(path)} {_quoted(name)}"


def _correct(files: list[tuple[str, int, Inode]]) -> None:
    with open("commands", "wb") as script:
        for command in _corrections(files):
            if command.isprintable() and len(line := os.fsencode(command)) < _MAX_LINE_BYTES:
                script.write(line + b"\n")
            else:  # It would not be read as one line.
                _run("debugfs", "-w", "-R", command, "disk.raw")
    _run("debugfs", "-w", "-f", "commands", "disk.raw")
    if any(stat.S_IFMT(mode) != stat.S_IFMT(inode.mode) for _, mode, inode in files):
        _run("e2fsck", "-fy", "disk.raw", highest_success=1)  # A device's folder still lists it as a FIFO.


def main() -> None:
    folder, disk, size, working_dir, *layers = sys.argv[1:]
    os.umask(0o022)
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    try:
        files = _unpack(layers, working_dir)
    except (OSError, tarfile.TarError, ValueError, OverflowError) as error:
        raise SystemExit(f"a layer cannot be unpacked: {error}") from None
    _run("mke2fs", *_EXT4, "-d", "tree", "disk.raw", f"{int(size) // 1024}k")
    _run("rm", "-rf", "tree")
    _correct(files)
    _run("qemu-img", "convert", "-f", "raw", "-O", "qcow2", "disk.raw", disk)
