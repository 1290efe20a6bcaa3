"""Archives in the kernel's `newc` format. An initramfs is any number of them, one after another."""

import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from hutch.backends import runtime
from hutch.backends.vm import images


def archive(entries: Iterable[tuple[str, bytes | None]]) -> bytes:
    """Each entry is a path and a file's content, or None for a folder."""
    parts = []
    for inode, (name, content) in enumerate([*entries, ("TRAILER!!!", b"")], 1):
        mode, data = (stat.S_IFDIR, b"") if content is None else (stat.S_IFREG, content)
        fields = (inode, mode | 0o755, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name.encode()) + 1, 0)
        header = b"070701" + b"%08x" * len(fields) % fields + name.encode() + b"\0"
        parts += [header, bytes(-len(header) % 4), data, bytes(-len(data) % 4)]
    return b"".join(parts)


def assemble(image: images.Image, guest: Path) -> bytes:
    """The image's kernel modules with this installation's guest. So an upgrade of Hutch needs no new image."""

    def entries() -> Iterator[tuple[str, bytes | None]]:
        yield "image", image.digest.encode()
        for path in (guest, *sorted(guest.rglob("*"))):
            yield str(Path(runtime.MOUNT[1:], path.relative_to(guest))), None if path.is_dir() else path.read_bytes()

    return (image.folder / images.MODULES).read_bytes() + archive(entries())
