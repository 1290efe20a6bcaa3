"""The check of what a storm's workers were told against what is in the Computer."""

import collections

from faults.record import PATCHED, Span, process_text, run_command

from hutch.contract import ComputerFileNotFoundError, ComputerProcessNotFoundError


def _lines(computer, path):
    # After a power cut, ext4 can keep the length of an append that was not synced, with zeros for its content.
    lines = collections.Counter(computer.files.read_all(path).decode().replace("\0", " ").split())
    twice = [line for line, count in lines.items() if count > 1]
    assert not twice, f"ran twice, in {path}: {twice}"
    return lines.keys() - {"END"}


def check(computer, record):
    """Returns counts of what was checked."""
    counts = collections.Counter(forks=record.forks, sleeps=len(record.sleeps), restores=len(record.undone))
    counts.update(forwarded=record.forwarded, kept=len(record.kept))
    if computer.info().plan.steps:
        _check_steps(computer, record, counts)
    _check_commands(computer, record, counts)
    _check_processes(computer, record, counts)
    _lines(computer, "cells")
    check_results(record)
    for name, told, found in (
        ("edits", record.edits, _lines(computer, "edited")),
        ("patches", record.patches, _whole_patches(computer)),
    ):
        assert record.lasting(told) <= found <= told.keys(), f"{name} were lost: {record.lasting(told) - found}"
        assert not any(record.was_undone(told[line]) for line in found), f"{name} outlasted a restore"
        counts[name] += len(told)
    for path, writes in record.writes.items():
        _check_writes(computer, record, path, writes)
        counts["writes"] += len(writes)
    for asked in record.snapshots.values():
        if asked.reply:
            with computer.snapshots.fork(snapshot=asked.reply.id) as fork:
                check_copy(fork, record, asked.began)
            counts["snapshots"] += 1
    left = computer.exec("find . -name '.hutch*'", timeout_ms=100_000).output.stdout
    assert not left, f"staged files were left: {left}"
    return counts


def check_copy(fork, record, began):
    """`fork` is of a snapshot that was asked for at `began`."""
    assert record.lasting(record.patches, began) <= _whole_patches(fork), "a snapshot lacks an acknowledged patch"
    assert record.lasting(record.edits, began) <= _lines(fork, "edited"), "a snapshot lacks an acknowledged edit"


def _check_steps(computer, record, counts):
    """Each command that ran is one step, and the newest step has the files as they are."""
    computer.files.write("last", "")
    steps = computer.steps.list().steps
    assert [step.number for step in steps] == list(range(len(steps))), "a step is missing"
    assert all(steps[told.number] == told for told in record.undo_steps), "a step changed"
    tries = collections.defaultdict(list)
    for step in filter(lambda step: step.request_id, steps):
        # A change to files that a crash cut short is a step, and so is its retry.
        earlier = [each for each in tries[step.request_id] if each.status == "succeeded" or each.kind == "command"]
        assert not earlier, f"one request is two steps: {earlier} {step}"
        tries[step.request_id].append(step)
    exit_codes = {step.request_id: step.exit_code for step in steps}
    for request_id, asked in record.commands.items():
        if asked.reply and asked.reply.output and asked.reply.output.stdout:
            is_excused = record.power_cuts and request_id not in exit_codes
            assert is_excused or exit_codes.get(request_id, "none") == asked.reply.output.exit_code, f"no step: {asked}"
    files = [each.path for each in computer.steps.changes(-1, since=-1) if each.type == "file"]
    assert sorted(files) == sorted(computer.files.glob(".", "**").matches), "the steps lack a file, or have one more"
    for path in files:
        assert computer.steps.read(-1, path) == computer.files.read_all(path), f"the steps lack a change to {path}"
    counts.update(steps=len(steps), undos=len(record.undo_steps))


def _whole_patches(computer):
    first, *others = [_lines(computer, path) for path in PATCHED]
    assert all(other == first for other in others), "a patch is half applied"
    return first


def _check_writes(computer, record, path, writes):
    possible, lasting = {None}, record.lasting(writes)
    for content in writes:
        possible = {content} if content in lasting else possible | {content}
    try:
        assert computer.files.read(path).content in possible, f"a write to {path} was lost or torn"
    except ComputerFileNotFoundError:
        assert None in possible, f"{path} was lost"


def check_results(record):
    """Each result is the command's own, or has a cause."""
    ended = [asked for asked in record.commands.values() if asked.reply and asked.reply.output]
    proofs_of_life = [asked for asked in ended if asked.reply.output.status != "cancelled"]
    broken_sleeps = [span for span in record.sleeps if span.meets(record.host_kills)]
    for request_id, asked in record.commands.items():
        if not (result := asked.reply):
            continue
        if result.status == "unknown":  # The host may learn of a guest's death only from the next command.
            since = max((proof.began for proof in proofs_of_life if proof.ended < asked.began), default=0)
            assert Span(since, asked.ended).meets(record.losses + broken_sleeps), f"unknown with no loss: {result}"
        elif result.output.status == "cancelled":
            assert request_id in record.cancelled or asked.meets(record.sleeps), f"nobody cancelled {result}"
        else:
            assert result.status == ("failed" if asked.step % 3 else "succeeded"), result
            assert (result.output.stdout, result.output.exit_code) == (f"{request_id}\n", asked.step % 3), result
    for asked in record.processes.values():
        if asked.reply and asked.reply.exit_code not in (None, asked.step % 3):
            ended = asked.reply.exit_code > 128
            assert ended and asked.meets(record.sleeps), f"nobody killed {asked.reply}"


def _check_commands(computer, record, counts):
    ran = _lines(computer, "commands")
    for request_id, asked in record.commands.items():
        if not (result := asked.reply):
            counts["commands refused"] += 1
            assert request_id not in ran, "a command ran that was refused"
            continue
        output = result.output
        counts[f"commands {'cancelled' if output and output.status == 'cancelled' else result.status}"] += 1
        assert request_id in ran or not (output and output.stdout) or record.may_be_undone(asked), f"no mark: {result}"
        again = run_command(computer, request_id, asked.step)
        assert again.status == result.status and again.output in (output, None), f"a result changed: {result} {again}"
    assert _lines(computer, "commands") == ran, "a replay ran"


def _check_processes(computer, record, counts):
    ran = _lines(computer, "processes")
    for line, asked in record.processes.items():
        counts["processes"] += 1
        if not (process := asked.reply):
            assert line not in ran, "a process ran that was refused"
            continue
        finished = process.exit_code == asked.step % 3
        assert line in ran or not finished or record.may_be_undone(asked), f"no mark: {process}"
        try:
            again = computer.processes.start(process_text(asked.step), request_id=line)
        except ComputerProcessNotFoundError:
            continue
        assert (again.id, again.state) == (process.id, "exited"), f"a result changed: {process} {again}"
        assert process.exit_code in (None, again.exit_code), f"a result changed: {process} {again}"
        if finished and again.sync == "synced":
            logs = computer.processes.logs(again.id)
            assert logs.text == f"{line}\n", f"output was lost on {computer.name}: {process} {again} {logs}"
    assert _lines(computer, "processes") == ran, "a replay ran"
