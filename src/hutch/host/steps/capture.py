"""Asking a guest what has changed, and fetching it. Nothing that the guest says is trusted."""

import hashlib
import stat
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Annotated

from msgspec import Meta

from hutch.channel import actions, headers, steps
from hutch.channel.steps import CHUNK_BYTES, DIGEST_BYTES
from hutch.contract.errors import ConflictError
from hutch.contract.shape import Reply
from hutch.host.computers.exchange import Exchange
from hutch.host.computers.link import Done, Link
from hutch.host.steps.entries import ZEROS, Entry
from hutch.host.steps.log import Log, Present
from hutch.host.steps.recording import Recording

PATIENCE = 600
_PATHS_AT_ONCE = 4096
_IN_BODY_BYTES = 256 * 1024
_UNSTORED_BYTES = 8 * 1024 * 1024
_MOST_BYTES = 1024**3
"""Of the names, digests and attributes that one capture holds in memory."""
_LONGEST_PATH = steps.MAX_PATH_BYTES + 256
"""A name in the deepest folder that is listed."""
_KINDS = (0, stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO)


class _Looked(Reply, frozen=True):
    token: Annotated[str, Meta(max_length=64)]


async def _pieces(exchange: Exchange) -> AsyncIterator[bytes]:
    async for piece in exchange:
        yield piece
    yield (await exchange.result(Done))[1]


class Capture:
    """After `run`, `found` has each path that may have changed, and `chunks` the contents that are not stored yet."""

    def __init__(self, recording: Recording, link: Link, require_free_space: Callable[[], None]) -> None:
        self._recording, self._link, self._require_free_space = recording, link, require_free_space
        self._roots = [root.encode() for root in recording.roots]
        self.found: dict[bytes, Present | None] = {}
        self.chunks: dict[bytes, bytes] = {}
        self._files: dict[tuple[int, int], list[bytes]] = {}
        """The names of each file that has several, by device and inode."""
        self._inodes: set[int] = set()
        """Those whose other names may have changed too."""
        self._held_bytes = 0

    async def run(self, token: str) -> str:
        """Returns the token for the next one."""
        try:
            token, trees, seen = await self._look(token)
            wanted = await self._recording.use(lambda log: self._compare(log, trees, seen)) if trees or seen else []
            while wanted:
                for start in range(0, len(wanted), _PATHS_AT_ONCE):
                    await self._read(wanted[start : start + _PATHS_AT_ONCE])
                wanted = await self._recording.use(self._other_names) if self._inodes else []
        except (ValueError, IndexError) as error:
            raise self._link.drop(f"a malformed record of a step: {str(error)[:100]}") from None
        if self.chunks:
            self._require_free_space()
        return token

    def _hold(self, size: int, paths: int) -> None:
        self._held_bytes += size
        if self._held_bytes > _MOST_BYTES or paths > steps.MAX_PATHS:
            raise ConflictError(
                f"Steps cover up to {steps.MAX_PATHS} paths, and this Computer has more, or too long ones. "
                "Remove some, and steps are recorded again."
            )

    def _checked(self, path: bytes) -> bytes:
        is_plain = path == b"/" or not any(odd in path + b"/" for odd in (b"//", b"/./", b"/../", b"\0"))
        if not (is_plain and len(path) <= _LONGEST_PATH and any(steps.is_under(path, root) for root in self._roots)):
            raise ValueError("a path that is not covered")
        return path

    async def _look(self, token: str) -> tuple[str, set[bytes], dict[bytes, bytes]]:
        header, reader = headers.LookForSteps(roots=self._recording.roots, token=token), steps.Reader()
        trees: set[bytes] = set()
        seen: dict[bytes, bytes] = {}
        with self._link.open(actions.STEPS_LOOK, header, patience=PATIENCE) as exchange:
            async for piece in _pieces(exchange):
                for record in reader.feed(piece):
                    if record[0] == steps.TREE:
                        trees.add(record[1])
                    else:
                        seen[record[1]] = record[2]
                self._hold(len(piece), max(len(trees), len(seen)))
            return (await exchange.result(_Looked))[0].token, trees, seen

    def _compare(self, log: Log, trees: set[bytes], seen: dict[bytes, bytes]) -> list[tuple[bytes, bytes]]:
        """Returns what must be read."""
        stamps: dict[bytes, bytes] = {}
        for top in trees:
            if trees.isdisjoint(steps.ancestors(self._checked(top))):
                stamps |= log.stamps(top)
        for path in stamps.keys() - seen.keys():
            self.found[path] = None
            self._before(log, path)
        wanted = []
        for path, stamp in seen.items():
            if not stamp or stamp != stamps.get(path):
                before = self._before(log, self._checked(path))
                if not (stamp and before and before.stamp == stamp):
                    wanted.append((path, before.entry.content if before and before.entry.is_file else b""))
        return sorted(wanted)

    def _before(self, log: Log, path: bytes) -> Present | None:
        if (before := log.present(path) if log.newest >= 0 else None) and before.entry.is_file:
            self._inodes.add(before.inode)
        return before

    def _other_names(self, log: Log) -> list[tuple[bytes, bytes]]:
        """A change to a file is reported for only one of its names."""
        inodes, self._inodes = self._inodes, set()
        paths = {path for inode in inodes for path in log.names_of(inode)} - self.found.keys()
        known = ((path, log.present(path)) for path in sorted(paths))
        return [(path, before.entry.content) for path, before in known if before and before.entry.is_file]

    async def _read(self, wanted: list[tuple[bytes, bytes]]) -> None:
        request = b"".join([steps.pack(steps.WANTED, path, known) for path, known in wanted])
        header, body = headers.StepRoots(roots=self._recording.roots), request * (len(request) <= _IN_BODY_BYTES)
        reader, digests, unstored, due = steps.Reader(), bytearray(), 0, wanted[::-1]
        with self._link.open(actions.STEPS_READ, header, body, patience=PATIENCE) as exchange:
            if not body:
                await exchange.send(request)
                exchange.end()
            async for piece in _pieces(exchange):
                for record in reader.feed(piece):
                    path, known = due[-1]
                    if record[0] in (steps.FOUND, steps.GONE):
                        self.found[path] = self._present(path, record, bytes(digests))
                        self._hold(len(digests) + sum(map(len, record)), len(self.found) // 2)
                        digests.clear()
                        due.pop()
                    else:
                        digests += self._digest(record, known[len(digests) : len(digests) + DIGEST_BYTES])
                        if len(digests) // DIGEST_BYTES * CHUNK_BYTES > steps.MAX_FILE_BYTES:
                            raise ValueError("a file with no end")
                if (unstored := unstored + len(piece)) > _UNSTORED_BYTES:
                    await self._store()
                    unstored = 0
        if due:
            raise ValueError("fewer paths than were asked for")
        if sum(map(len, self.chunks.values())) > _UNSTORED_BYTES:
            await self._store()

    async def _store(self) -> None:
        def store(log: Log) -> None:
            with log.transaction():
                log.store(chunks)

        chunks, self.chunks = self.chunks, {}
        if chunks:
            self._require_free_space()
            await self._recording.use(store)

    def _digest(self, record: list[bytes], known: bytes) -> bytes:
        if record[0] == steps.HOLE:
            return ZEROS
        if record[0] == steps.KNOWN and known:
            return known
        if record[0] != steps.DATA or len(record[1]) > CHUNK_BYTES:
            raise ValueError("no chunk")
        self.chunks[digest := hashlib.sha256(record[1]).digest()] = record[1]
        return digest

    def _present(self, path: bytes, record: list[bytes], digests: bytes) -> Present | None:
        if record[1] != path:
            raise ValueError("another path than was asked for")
        if record[0] == steps.GONE:
            return None
        _, _, stamp, numbers, target, attributes = record
        mode, user, group, size, modified, device, inode, links = map(int, numbers.split())
        if not (0 <= mode < 2**16 and stat.S_IFMT(mode) in _KINDS and 0 <= user | group < 2**32 and size >= 0):
            raise ValueError("a status that no file has")
        if (is_file := stat.S_ISREG(mode)) and len(digests) != -(-size // CHUNK_BYTES) * DIGEST_BYTES:
            raise ValueError("a size that is not that of the content")
        inode &= 2**63 - 1
        if is_file and links > 1:
            self._files.setdefault((device, inode), []).append(path)
            self._inodes.add(inode)
        content, size = (digests, size) if is_file else (target, len(target))
        return Present(Entry(mode, user, group, size, content, attributes, modified), stamp, inode)

    def tidied(self, log: Log) -> dict[bytes, Present | None]:
        """`found`, with its hard links marked, and as a tree: a folder may have gone while the guest looked into it."""
        found = self.found
        for path, now in sorted(found.items()):
            above = steps.parent(path)
            if now and path not in self._roots:
                folder = found[above] if above in found else log.present(above)
                found[path] = now if folder and folder.entry.is_folder else None
            if log.newest >= 0 and not (found[path] and now and now.entry.is_folder):
                before = log.present(path)
                inside: Iterable[bytes] = log.stamps(path) if before and before.entry.is_folder else ()
                found.update({each: None for each in inside if each != path})
        for names in self._files.values():
            first, *others = sorted(path for path in names if found[path]) or [b""]
            for path in others:
                if (now := found[path]) and (leader := found[first]):
                    found[path] = now._replace(entry=leader.entry._replace(link=first))
        return found
