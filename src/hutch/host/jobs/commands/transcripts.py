"""What the ledger keeps of a command's output beyond its reply: each long stream's end, and the order of the two."""

import contextlib

import msgspec

from hutch.contract.commands import CommandOutput, OutputChunk, StreamName
from hutch.contract.errors import HutchError
from hutch.contract.limits import MAX_OUTPUT_BYTES
from hutch.host.computers.guest import Guest
from hutch.host.core.errors import GuestLost
from hutch.host.jobs import runner
from hutch.host.jobs.runner import Report

STREAMS: tuple[StreamName, StreamName] = ("stdout", "stderr")


class Transcript(msgspec.Struct, array_like=True):
    ends: tuple[bytes, bytes] = (b"", b"")
    """The last bytes of each stream that the reply cuts."""
    turns: list[tuple[int, int]] = []
    """Each time that the other stream took over: the index of the one before, and the offset that it had come to."""


def _cuts(output: CommandOutput) -> dict[int, tuple[int, int]]:
    """By the stream's index: the bytes that the reply keeps, and those that there were."""
    cuts = output.truncated if isinstance(output.truncated, list) else []
    return {STREAMS.index(cut.stream): (cut.kept_bytes, cut.total_bytes) for cut in cuts}


async def fetch(guest: Guest, key: str, report: Report, output: CommandOutput) -> bytes:
    """The transcript, encoded. It is empty if it would add nothing. A guest that is lost now costs only the ends."""
    if not (output.truncated or report.turns):
        return b""
    cuts, ends = _cuts(output), [b"", b""]
    offsets = list(report.totals[:2])
    for index, (kept, total) in cuts.items():
        offsets[index] = max(kept, total - MAX_OUTPUT_BYTES)
    wanted = [total - offset for total, offset in zip(report.totals, offsets, strict=False)]
    if any(wanted):
        with contextlib.suppress(GuestLost, HutchError):
            async with contextlib.aclosing(runner.follow(guest, key, offsets, False)) as pieces:
                async for index, _, data in pieces:
                    ends[index] += data
                    if len(ends[index]) > wanted[index]:
                        break
    stdout, stderr = (end if len(end) == size else b"" for end, size in zip(ends, wanted, strict=True))
    return msgspec.msgpack.encode(Transcript((stdout, stderr), [*report.turns]))


def chunks(output: CommandOutput, encoded: bytes | None, offsets: list[int]) -> list[OutputChunk]:
    """What the record holds beyond `offsets`: all of it for a replay, and the host's own last lines otherwise."""
    transcript = msgspec.msgpack.decode(encoded, type=Transcript) if encoded else Transcript()
    cuts, unsent = _cuts(output), []
    for index, text in enumerate((output.stdout, output.stderr)):
        name, offset, (kept, total) = STREAMS[index], offsets[index], cuts.get(index, (None, 0))
        head, end, parts = text.encode()[:kept], transcript.ends[index], []
        # Offsets count the command's own bytes, so they cannot be used past one that was replaced.
        if head[offset:] and "\ufffd".encode() not in head[: offset + 2 if offset else 0]:
            parts.append(OutputChunk(name, offset, head[offset:]))
        if offset < total:
            start = max(offset, total - len(end))
            parts.append(OutputChunk(name, start, end[len(end) - (total - start) :]))
        unsent.append(parts)
    return _in_turns(unsent, transcript.turns)


def _in_turns(unsent: list[list[OutputChunk]], turns: list[tuple[int, int]]) -> list[OutputChunk]:
    ordered = []
    for index, until in turns:
        parts = unsent[index]
        while parts and (size := until - parts[0].offset) > 0:
            part = parts.pop(0)
            ordered.append(OutputChunk(part.stream, part.offset, part.data[:size]))
            if size < len(part.data):
                parts.insert(0, OutputChunk(part.stream, until, part.data[size:]))
    last = 1 - turns[-1][0] if turns else 0
    return [*ordered, *unsent[last], *unsent[1 - last]]
