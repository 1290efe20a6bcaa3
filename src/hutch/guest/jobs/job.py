"""A job: one command, process or terminal, from its start until the host lets it be forgotten."""

from __future__ import annotations

import os
import time

from hutch.channel.payloads import PIECE_BYTES
from hutch.guest import threads
from hutch.guest.calls import Refused
from hutch.guest.children import kill_tree, reread_proc, terminate_tree
from hutch.guest.jobs.output import TAIL_BYTES, Capture, Log
from hutch.guest.loop import READ
from hutch.guest.stdlib import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from hutch.guest.calls import Call, Reply, Result
    from hutch.guest.jobs.stdin import Stdin
    from hutch.guest.loop import Timer
    from hutch.guest.state import Guest
    from hutch.guest.users.launch import Launch

_HOLD_SECONDS = 5
_PIPE_BYTES = 1024 * 1024
_KEPT_TURNS = 1000

JOBS: dict[str, Job] = {}
"""By key."""
FORGOTTEN: list[Job] = []
"""The last few, of which the host may still ask what they left running."""


class Job:
    def __init__(self, guest: Guest, key: str, kind: str) -> None:
        self.guest, self.key, self.kind = guest, key, kind
        self.logs: list[Log] = [Capture(f"{key}.stdout"), Capture(f"{key}.stderr")] if kind == "command" else [Log()]
        self.turns: list[tuple[int, int]] = []
        """The first and the latest times that one of stdout and stderr gave way to the other: its index and size."""
        self._printing: Log | None = None
        self.tag = guest.children.new_tag()
        self.pid: int | None = None
        """Its first process, until that is reaped."""
        self.last_pid: int | None = None
        """What `pid` was then."""
        self.exit_code: int | None = None
        self.reason = "exit"
        """Or `timeout`, `cancelled`, `out_of_memory`, or `refused` if it could not start."""
        self.ended = False
        """Its first process has exited and, if the job was being ended, all of its others."""
        self.stop_signal = "SIGTERM"
        """What a sleep sends to its processes."""
        self.hints: dict[int, str] = {}
        """What to add to its stderr, by exit code."""
        self._timeout: Timer | None = None
        self.stdin: Stdin | None = None
        self.launch: Launch
        self.writes: dict[str, Reply] | None = None
        """If callers may write to it: the answers to their latest writes, by id."""
        self._watchers: list[Callable[[], bool]] = []
        self._pipes: dict[int, Log] = {}
        self._followers: dict[Call, list[int]] = {}
        self._pacers: set[Call] = set()
        """The followers that must miss nothing. The job's output is not read further ahead than they have come."""
        self._hold: Timer | None = None
        self._held_at: list[int] = []
        self._listening = True
        self._endings = 0
        """How many calls of `end` are still waiting for its processes to go."""
        self._kills_before = self._memory_kills()
        if guest.memory_watch:
            guest.memory_watch.wake()
        threads.end_waiting()

    @property
    def drained(self) -> bool:
        """Nothing more will be added to its logs."""
        return self.ended and (self.kind != "process" or not self._pipes)

    def report(self) -> Reply:
        return {
            "ended": self.ended,
            "drained": self.drained,
            "exitCode": self.exit_code if self.ended else None,
            "reason": self.reason,
            "totals": [log.total for log in self.logs],
        }

    def processes(self) -> set[int]:
        """All that it has started and that live."""
        return self.guest.children.tree(self.tag, self.pid)

    def set_launch(self, launch: Launch) -> None:
        """Its user is to own the files of its output too."""
        self.launch = launch
        for log in self.logs:
            if isinstance(log, Capture):
                log.hand_over = launch.hand_over

    def read_from(self, fd: int, log: Log) -> None:
        """Take ownership of a descriptor that the job prints to."""
        os.set_blocking(fd, False)
        self._pipes[fd] = log
        self._pace()

    def _read(self, fd: int) -> int:
        try:
            data = os.read(fd, 65_536)
        except BlockingIOError:
            return 0
        except OSError:  # A terminal's way of saying that its last writer has gone.
            data = b""
        log = self._pipes[fd]
        if not data:
            del self._pipes[fd]
            self.guest.loop.forget(fd)
            os.close(fd)
        elif (
            self._listening and not self.drained
        ):  # Children of a finished command may go on printing, which is dropped.
            self._note_turn(log)
            log.append(data, self._keep_from(log))
        return len(data)

    def _note_turn(self, log: Log) -> None:
        if log is not (before := self._printing) and log in self.logs[:2]:
            self._printing = log
            if before:
                self.turns.append((self.logs.index(before), before.total))
            if len(self.turns) > _KEPT_TURNS:
                del self.turns[_KEPT_TURNS // 2]

    def _read_what_is_there(self) -> None:
        for fd in list(self._pipes):
            room = _PIPE_BYTES  # No pipe holds more, so a child that keeps printing cannot delay the result.
            while room > 0 and (size := self._read(fd)):
                room -= size

    def stop_listening(self, close: bool = False) -> None:
        """Take what it has printed so far, and drop all that comes later."""
        self._read_what_is_there()
        self._listening = False
        while close and self._pipes:
            self.guest.loop.forget(fd := self._pipes.popitem()[0])
            os.close(fd)

    def _keep_from(self, log: Log) -> int:
        """The offset from which bytes may not be dropped yet. The fastest pacing follower sets it."""
        index = self.logs.index(log)
        held = self._held_at[index] if self._hold else 2**63
        return max([self._followers[call][index] for call in self._pacers], default=held)

    def _pace(self) -> None:
        for fd, log in self._pipes.items():
            behind = log.total >= TAIL_BYTES and not self.ended and log.total - self._keep_from(log) >= TAIL_BYTES
            self.guest.loop.watch(fd, 0 if behind else READ, self._reader(fd))

    def _reader(self, fd: int) -> Callable[[], None]:
        def printed() -> None:
            if self._read(fd) or self.ended:  # The end of a pipe is no news before the end of the job.
                self._changed()

        return printed

    def hold(self, offsets: list[int]) -> None:
        """Drop nothing from `offsets` on for a few seconds, in which a pacing follower is expected."""

        def release() -> None:
            self._hold = None
            self._pace()

        if self._hold:
            self._hold.cancel()
        self._hold, self._held_at = self.guest.loop.later(_HOLD_SECONDS, release), offsets

    def follow(self, call: Call, offsets: list[int], paces: bool) -> None:
        """Stream the logs to `call`, then answer it. A job waits for a follower that paces; others may miss bytes."""
        self._followers[call] = offsets = offsets + [2**62] * (len(self.logs) - len(offsets))  # It skips the rest.
        if paces:
            self._pacers.add(call)
            if self._hold:
                self._hold.cancel()
                self._hold = None
        call.on_change = self._changed
        self._changed()

    def _unsent(self, offsets: list[int]) -> list[tuple[int, int]]:
        """How far to send each log, in the order in which they were printed to."""
        behind = [(index, log.total) for index, log in enumerate(self.logs) if offsets[index] < log.total]
        return self.turns + behind if len(behind) > 1 else behind

    def _changed(self) -> None:
        for call, offsets in list(self._followers.items()):
            for index, until in self._unsent(offsets):
                log = self.logs[index]
                while (start := max(offsets[index], log.start)) < until and call.credit > 0 and not call.closed:
                    offset, data = log.read(start, min(until - start, PIECE_BYTES - 9))
                    call.send(bytes([index]) + offset.to_bytes(8) + data)
                    offsets[index] = offset + len(data)
            if self.drained and all(offset >= log.total for offset, log in zip(offsets, self.logs, strict=True)):
                call.finish(self.report())
            if call.closed:
                del self._followers[call]
                if call in self._pacers and self.kind == "command" and not self.ended:
                    self.hold(offsets)
                self._pacers.discard(call)
        self._watchers = [watcher for watcher in self._watchers if not watcher()]
        self._pace()

    def time_out_at(self, running_seconds: float) -> None:
        """By the guest's clock that stands still in a pause."""
        if (left := running_seconds - self.guest.running_seconds()) > 0:
            self._timeout = self.guest.loop.later(max(left, 0.01), lambda: self.time_out_at(running_seconds))
        else:
            self.end("timeout", 0)

    def exited(self, code: int) -> None:
        self.pid, self.last_pid, self.exit_code = None, self.pid, code
        if self.reason == "exit" and code and self._memory_kills() > self._kills_before:
            self.reason = "out_of_memory"
        if hint := self.hints.get(code):
            self.remark(hint)
        self._end_if_over()

    def _memory_kills(self) -> int:
        """How often a process was killed for memory: by the watch, or by the counter that the backend named."""
        if self.guest.memory_watch:
            return self.guest.memory_watch.kills
        counter = self.guest.settings.get("memoryEvents")
        words = reread_proc(counter).split() if counter else []
        return int(words[words.index(b"oom_kill") + 1]) if b"oom_kill" in words else 0

    def _end_if_over(self) -> None:
        if self.exit_code is None or self._endings or self.ended:
            return
        self._read_what_is_there()
        self.ended = True
        for timer in (self._timeout, self._hold):
            if timer:
                timer.cancel()
        if self.stdin:
            self.stdin.close()
        for log in self.logs:
            if isinstance(log, Capture):
                log.close()
        self._changed()

    def mark_ending(self, reason: str) -> None:
        """Say why it is about to be ended, unless it has exited or has a reason already."""
        if self.exit_code is None and self.reason == "exit":
            self.reason = reason

    def remark(self, line: str) -> None:
        """Add a line of Hutch's own to its stderr, after what it has printed."""
        self._read_what_is_there()
        log = self.logs[:2][-1]
        log.append(f"[hutch: {line}]\n".encode(errors="replace"), self._keep_from(log))
        self._changed()

    def refuse(self, error: Exception) -> None:
        """It cannot start, so it ends as a shell would end it: with 126 or 127 and a line."""
        cause = f"{error.filename or 'its shell'}: {error.strerror}" if isinstance(error, OSError) else error
        if isinstance(error, BlockingIOError):
            cause = "the Computer is at its process limit. Kill a process, or put it to sleep to end them all"
        self.remark(f"cannot start the command: {cause}")
        if self.guest.terminating:  # As if the sleep's TERM had come a moment later.
            self.reason, code = "cancelled", 128 + signal.SIGTERM
        else:
            self.reason, code = "refused", 127 if isinstance(error, Refused) and error.code == "no_shell" else 126
        self.exited(code)

    def end(self, reason: str, grace: float, call: Call | None = None) -> None:
        """End every process of the job: TERM if there is a `grace` in seconds, then KILL. Then answer `call`."""
        self.mark_ending(reason)
        self._endings += 1
        grace_ends = time.monotonic() + grace  # By the clock: on a busy Computer each look takes long.

        def look(waited: float, pause: float) -> None:
            left = self.processes() if time.monotonic() < grace_ends else kill_tree(self.processes)
            if left and waited < grace + 5:  # Past that it is stuck in the kernel, and will never run again.
                self.guest.loop.later(pause, lambda: look(waited + pause, min(pause * 2, 0.05)))
                return
            self._endings -= 1
            self._end_if_over()
            if call:
                self.answer(call, lambda: self.ended, self.report)

        if grace:
            terminate_tree(self.processes())
        look(0, 0.002)

    def forget(self) -> None:
        """Free its output. The job itself stays in memory for as long as some child holds its pipes open."""
        FORGOTTEN[:] = [*FORGOTTEN[-7:], self]
        if not self._followers:
            for log in self.logs:
                log.tail.clear()

    def answer(self, call: Call, when: Callable[[], bool], result: Callable[[], Result]) -> None:
        """Answer `call` as soon as `when` holds."""

        def watcher() -> bool:
            if when() and not call.closed:
                call.answer(result())
            return call.closed

        self._watchers.append(watcher)
        call.on_change = self._changed
        self._changed()
