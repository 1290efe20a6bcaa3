"""What a storm's workers were told, and the check of that against what is in the Computer."""

import collections

from faults import work

from hutch.contract import ComputerFileNotFoundError, ComputerProcessNotFoundError


class Record:
    def __init__(self):
        self.commands = {}
        """By request id: its step, and its result or None if it was refused."""
        self.processes = {}
        self.edits, self.patches = {}, {}
        """By step: whether it was acknowledged."""
        self.writes = {}
        """By path: what the file may hold."""
        self.snapshots = {}
        """By id: the edits that were acknowledged before it was asked for."""


def _lines(computer, path):
    chunks = []
    computer.bash(f"cat {path}", on_output=chunks.append, timeout_ms=100_000)
    lines = collections.Counter(b"".join(chunk.data for chunk in chunks).decode().split())
    twice = [line for line, count in lines.items() if count > 1]
    assert not twice, f"ran twice, in {path}: {twice}"
    return lines.keys() - {"END"}


def check(client, computer, record):
    """Returns counts of what was checked."""
    counts = collections.Counter()
    _check_commands(computer, record, counts)
    _check_processes(computer, record, counts)
    for name, told, found in (
        ("edits", record.edits, _lines(computer, "edited")),
        ("patches", record.patches, _whole_patches(computer)),
    ):
        assert {str(step) for step, done in told.items() if done} <= found <= set(map(str, told)), f"{name} were lost"
        counts[name] += len(told)
    for path, possible in record.writes.items():
        try:
            assert computer.files.read(path).content in possible, f"a write to {path} was lost or torn"
        except ComputerFileNotFoundError:
            assert None in possible, f"{path} was lost"
    for snapshot, edits in record.snapshots.items():
        with client.computer(snapshot=snapshot) as fork:
            _whole_patches(fork)
            assert set(map(str, edits)) <= _lines(fork, "edited"), "a snapshot lacks an acknowledged edit"
        counts["snapshots"] += 1
    left = computer.bash("find . -name '.hutch*'").output.stdout
    assert not left, f"staged files were left: {left}"
    return counts


def _whole_patches(computer):
    first, *others = [_lines(computer, path) for path in work.PATCHED]
    assert all(other == first for other in others), "a patch is half applied"
    return first


def _check_commands(computer, record, counts):
    ran = _lines(computer, "commands")
    for request_id, (step, result) in record.commands.items():
        counts[f"commands {result.status if result else 'refused'}"] += 1
        if result is None:
            assert request_id not in ran, "a command ran that was refused"
            continue
        assert result.status in ("unknown", "failed" if step % 3 else "succeeded"), result
        if result.output:
            assert request_id in ran and (result.output.stdout, result.output.exit_code) == (
                f"{request_id}\n",
                step % 3,
            )
        again = computer.bash(work.command_text(request_id, step), request_id=request_id, timeout_ms=100_000)
        assert again.status == result.status and again.output in (result.output, None), f"a result changed: {again}"
    assert _lines(computer, "commands") == ran, "a replay ran"


def _check_processes(computer, record, counts):
    ran = _lines(computer, "processes")
    for step, process in record.processes.items():
        counts["processes"] += 1
        if process is None:
            assert str(step) not in ran, "a process ran that was refused"
            continue
        assert process.exit_code in (None, step % 3), process
        assert process.exit_code is None or str(step) in ran
        try:
            again = computer.processes.start(work.process_text(step), request_id=str(step))
        except ComputerProcessNotFoundError:
            continue
        assert (again.id, again.state) == (process.id, "exited") and process.exit_code in (None, again.exit_code)
        assert again.sync != "synced" or computer.processes.logs(again.id).text == f"{step}\n"
    assert _lines(computer, "processes") == ran, "a replay ran"
