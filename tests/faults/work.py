"""The kinds of work in a storm. Each takes one step, and notes what it was told."""

import contextlib

from hutch.contract import BackendUnavailableError, OutcomeUnknownError, mint_request_id

PATCHED = ("patched/a", "patched/deep/b", "patched/c", "elsewhere/d")
UNSURE = (OutcomeUnknownError, BackendUnavailableError)


def prepare(computer):
    for path in PATCHED:
        computer.files.write(path, "END\n")
    for path in ("commands", "processes", "edited"):
        computer.files.write(path, "END\n" if path == "edited" else "")


def command_text(request_id, step):
    return f"echo {request_id} >> commands; sleep 0.0{step % 10}; echo {request_id}; exit {step % 3}"


def command(computer, record, step, chance):
    request_id = mint_request_id()
    streamed = {"on_output": lambda _: None} if chance.random() < 0.3 else {}
    try:
        result = computer.bash(command_text(request_id, step), request_id=request_id, timeout_ms=100_000, **streamed)
    except BackendUnavailableError:
        result = None
    record.commands[request_id] = step, result


def process_text(step):
    return f"echo {step} >> processes; sleep 0.0{step % 10}; echo {step}; exit {step % 3}"


def process(computer, record, step, chance):
    record.processes[step] = None
    with contextlib.suppress(BackendUnavailableError):
        started = computer.processes.start(process_text(step), request_id=str(step))
        record.processes[step] = started
        record.processes[step] = computer.processes.wait(started.id, timeout_ms=100_000).process


def edit(computer, record, step, chance):
    """Its old text is still there afterwards, so an edit that was applied twice would show twice."""
    record.edits[step] = False
    with contextlib.suppress(*UNSURE):
        computer.files.edit("edited", "END\n", f"{step}\nEND\n")
        record.edits[step] = True


def patch(computer, record, step, chance):
    hunks = "".join(f"*** Update File: {path}\n@@\n+{step}\n END\n" for path in PATCHED)
    record.patches[step] = False
    with contextlib.suppress(*UNSURE):
        output = computer.files.patch(f"*** Begin Patch\n{hunks}*** End Patch\n")
        assert output.status == "completed", output
        record.patches[step] = True
    with contextlib.suppress(*UNSURE):  # Only this worker patches, so the files are at rest now.
        assert len({computer.files.read(path).content for path in PATCHED}) == 1 or not record.patches[step]


def write(computer, record, step, chance):
    path, content = f"written/{step % 50}", f"{step}\n" * 500
    record.writes.setdefault(path, {None}).add(content)
    with contextlib.suppress(*UNSURE):
        computer.files.write(path, content)
        record.writes[path] = {content}


def snapshot(computer, record, step, chance):
    if step % 20 == 1:
        acknowledged = {edit for edit, done in list(record.edits.items()) if done}
        with contextlib.suppress(*UNSURE):
            record.snapshots[computer.snapshots.create().id] = acknowledged


KINDS = (command, process, edit, patch, write, snapshot)
