"""The kinds of work in a storm. Each takes one step on a Computer, and notes in its record what it was told.

To add an operation, write a function with `@kind`, and check what it noted in `history.py`.
"""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

from faults import history
from faults.record import PATCHED, Record, process_text, run_command

from hutch.client.secrets import AsyncSecrets, Secrets
from hutch.client.transport import drive
from hutch.contract import (
    BackendUnavailableError,
    BuildFailedError,
    ComputerNotFoundError,
    ComputerProcessNotFoundError,
    ConflictError,
    HostUnavailableError,
    NotFoundError,
    OutcomeUnknownError,
    mint_request_id,
)

UNSURE = (OutcomeUnknownError, BackendUnavailableError)
_PORT, _FORWARDED_PORT = 8123, 8124
_NUMBERS = 200_000
_SERVED = str(list(range(_NUMBERS))).encode()
_SERVER = f"""
import contextlib, socket
listener = socket.create_server(("127.0.0.1", {_FORWARDED_PORT}))
while True:
    with listener.accept()[0] as peer, contextlib.suppress(OSError):
        peer.sendall(str(list(range({_NUMBERS}))).encode())
"""
KINDS = {}
"""Each function, with how many steps of other work it waits for between its own, on average."""


def kind(every):
    def register(function):
        KINDS[function] = every
        return function

    return register


def prepare(computer):
    for path in (*PATCHED, "edited"):
        computer.files.write(path, "END\n")
    for path in ("commands", "processes", "cells"):
        computer.files.write(path, "")


@kind(every=0.5)
def command(computer, record, step, chance, request_id=None):
    request_id = request_id or mint_request_id()
    streamed = {"on_output": lambda _: None} if chance.random() < 0.3 else {}
    with record.asking(record.commands, request_id, step) as asked, contextlib.suppress(BackendUnavailableError):
        asked.reply = run_command(computer, request_id, step, **streamed)
    return asked.reply


@kind(every=15)
def process(computer, record, step, chance):
    with record.asking(record.processes, str(step), step) as asked, contextlib.suppress(BackendUnavailableError):
        asked.reply = computer.processes.start(process_text(step), request_id=str(step))
        asked.reply = computer.processes.wait(asked.reply.id, timeout_ms=100_000).process


@kind(every=100)
def typing(computer, record, step, chance):
    """What is written to a process reaches it once."""
    processes, lines = computer.processes, (f"{step}\n", "last\n")
    with contextlib.suppress(*UNSURE, ConflictError, ComputerProcessNotFoundError):
        cat = processes.start("cat", open_stdin=True).id
        try:
            for line in lines:
                processes.write(cat, line, end=line == lines[-1])
            ended = processes.wait(cat, timeout_ms=100_000).process
            if (ended.exit_code, ended.sync) == (0, "synced"):
                assert (text := processes.logs(cat).text) == "".join(lines), f"input was lost or repeated: {text!r}"
        finally:
            processes.kill(cat)


@kind(every=10)
def edit(computer, record, step, chance):
    """Its old text is still there afterwards, so an edit that was applied twice would show twice."""
    with record.asking(record.edits, str(step), step) as asked, contextlib.suppress(*UNSURE):
        asked.reply = computer.files.edit("edited", "END\n", f"{step}\nEND\n")


@kind(every=20)
def patch(computer, record, step, chance):
    hunks = "".join(f"*** Update File: {path}\n@@\n+{step}\n END\n" for path in PATCHED)
    with record.asking(record.patches, str(step), step) as asked, contextlib.suppress(*UNSURE):
        asked.reply = computer.files.patch(f"*** Begin Patch\n{hunks}*** End Patch\n")
        assert asked.reply.status == "completed", asked.reply
        contents = {computer.files.read(path).content for path in PATCHED}  # Only this worker patches.
        assert len(contents) == 1 or record.may_be_undone(asked), "a patch is half applied"


@kind(every=10)
def write(computer, record, step, chance):
    writes = record.writes.setdefault(path := f"written/{step % 10}", {})
    with record.asking(writes, content := f"{step}\n" * 500, step) as asked, contextlib.suppress(*UNSURE):
        asked.reply = computer.files.write(path, content)


@kind(every=100)
def details(computer, record, step, chance):
    with contextlib.suppress(*UNSURE):
        computer.call("deadline.set", {"afterMs": 86_400_000, "action": "sleep"})
        assert computer.call("deadline.get").action == "sleep"
        computer.call("files.setAttributes", {"path": "/workspace/cells", "mode": 0o644})
        assert computer.set_labels({**computer.info().labels, "step": str(step)}).labels["step"] == str(step)
        assert all(each.pid for each in computer.call("running.list").running)
        shell = computer.call("shells.describe", {"shell": "storm"})
        assert shell.cwd == shell.start_cwd, shell
        computer.ports.expose(_PORT)
        computer.ports.preview(_PORT)
        for preview in computer.ports.previews().previews:
            computer.ports.revoke(preview.id)
        assert not computer.ports.previews().previews, "a preview outlasted its revocation"


@kind(every=200)
def forward(computer, record, step, chance):
    """A forwarded connection, long enough for a lane, may be cut. What it delivers is in order, and comes once."""
    if computer.name != "plain":
        return
    processes, received = computer.processes, b""
    with contextlib.suppress(*UNSURE, ConflictError, NotFoundError, ComputerProcessNotFoundError):
        server = processes.start(f"exec python3 -c '{_SERVER}'").id
        try:
            processes.wait(server, port=_FORWARDED_PORT, timeout_ms=100_000)
            stream = drive(computer.ports._inner._connect(_FORWARDED_PORT))
            with contextlib.closing(stream), contextlib.suppress(HostUnavailableError):
                while piece := drive(stream.receive()):
                    received += piece
        finally:
            processes.kill(server)
    assert _SERVED.startswith(received), "a forwarded connection lost or repeated bytes"
    record.forwarded += received == _SERVED


@kind(every=200)
def serve_e2b(computer, record, step, chance):
    if computer.name == "plain":
        client, allow = record.client, [f"{step}.example.com"]
        key = client.serve_e2b(allow=allow).env["E2B_API_KEY"]
        again = client.serve_e2b()
        assert (again.env["E2B_API_KEY"], again.allow) == (key, allow), "E2B's settings were lost"


@kind(every=400)
def keep(computer, record, step, chance):
    if computer.name == "plain":
        with contextlib.suppress(*UNSURE), record.client.computer() as kept:
            kept.keep()
            record.kept.append(kept.name)


@kind(every=500)
def snapshot(computer, record, step, chance):
    with record.asking(record.snapshots, step, step) as asked, contextlib.suppress(*UNSURE, ConflictError):
        asked.reply = computer.snapshots.create()


@kind(every=30)
def cancel(computer, record, step, chance):
    """The cancel comes before its command, during it or after it."""
    record.cancelled.add(request_id := mint_request_id())
    lead = chance.uniform(-0.01, 0.05)

    def run():
        time.sleep(max(-lead, 0))
        return command(computer, record, step, chance, request_id)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        time.sleep(max(lead, 0))
        told = computer.commands.cancel(request_id)
    assert running.result() in (told, None) or not told.output, f"{told} became {running.result()}"


@kind(every=200)
def cell(computer, record, step, chance):
    """An image with no Python refuses it, which is a result too."""
    code, request_id = f"print({step}, file=open('/workspace/cells', 'a')); {step}", mint_request_id()
    with contextlib.suppress(*UNSURE):
        chance.choice([computer.code.interrupt, computer.code.reset])()
    with contextlib.suppress(BackendUnavailableError):
        first, again = [computer.code.run(code, request_id=request_id, timeout_ms=100_000) for _ in range(2)]
        assert first == again, f"a result changed: {first} {again}"
        assert first.status != "succeeded" or first.results == [{"text/plain": str(step)}], first


@kind(every=150)
def secret(computer, record, step, chance):
    """Each Computer's worker has a secret of its own. A rule that names it goes with every fork."""
    secrets, name, header = Secrets(AsyncSecrets(computer._inner._transport)), computer.name, f"X-{step}"
    made = secrets.set(name, f"value {step}", hosts=["example.com"])
    assert made.version == 1, "a request that was sent again counted twice"
    with contextlib.suppress(*UNSURE):
        computer.network.set_rules({"example.com": {header: f"${{secrets.{name}}}"}})
        assert computer.network.get().rules == {"example.com": [header]}
    assert made in secrets.list(), "a secret or its value was lost"
    secrets.delete(name)
    assert name not in [info.name for info in secrets.list()]


@kind(every=150)
def pause(computer, record, step, chance):
    with contextlib.suppress(*UNSURE, ConflictError):
        computer.pause()
    while True:  # A command that is paused has no timeout.
        with contextlib.suppress(*UNSURE):
            return computer.resume()


@kind(every=150)
def sleep(computer, record, step, chance):
    with record.during(record.sleeps):
        computer.sleep()


@kind(every=400)
def restore(computer, record, step, chance):
    """Go back by a moment, so that most of the work is still there to be checked."""
    with record.going_back, record.during(record.rewinds), contextlib.suppress(*UNSURE, ConflictError):
        saved = computer.snapshots.create()
        with record.during(lost_time := []):
            time.sleep(chance.uniform(0, 0.3))
        with record.during(record.sleeps):
            computer.snapshots.restore(saved)
        record.undone += lost_time
        with contextlib.suppress(*UNSURE):
            computer.snapshots.delete(saved)


def _add_files(computer, folder):
    """Returns the step that added them, unless that has others' changes too, or not all of its own."""
    paths = [f"/workspace/{folder}/{name}" for name in PATCHED]
    hunks = "".join(f"*** Add File: {path}\n+new\n" for path in paths)
    computer.files.patch(f"*** Begin Patch\n{hunks}*** End Patch\n")
    last = computer.steps.list(folder).steps[-1:]
    return next((step for step in last if (step.added, step.changed, step.deleted) == (sorted(paths), [], [])), None)


def _undo(computer, record, folder, undo, step):
    """The files that `_add_files` made are then all gone, or all there. Returns whether it was acknowledged."""
    done = None
    with contextlib.suppress(*UNSURE, ConflictError):
        record.undo_steps.append(done := undo(step))
    left = computer.files.glob(".", f"{folder}/**").matches
    assert len(left) in ((0,) if done else (0, len(PATCHED))), f"half a rewind or a revert: {left} after {done}"
    return bool(done)


@kind(every=60)
def rewind(computer, record, step, chance):
    if not computer.info().plan.steps:
        return
    with record.going_back, record.during(record.rewinds), contextlib.suppress(*UNSURE):
        computer.files.write("before-a-rewind", str(step))
        saved = computer.steps.get(-1)
        if len({computer.steps.read(saved, path) for path in PATCHED}) == 1:  # Or it overlapped a patch.
            with record.during(lost_time := []):
                _add_files(computer, folder := f"rewound/{step}")
            if _undo(computer, record, folder, computer.steps.rewind, saved):
                record.undone += lost_time


@kind(every=60)
def revert_and_fork(computer, record, step, chance):
    if not computer.info().plan.steps:
        return
    with record.going_back, contextlib.suppress(*UNSURE, ConflictError):
        if added := _add_files(computer, folder := f"reverted/{step}"):
            _undo(computer, record, folder, computer.steps.revert, added)
            if chance.random() < 0.3:
                with computer.steps.fork(added) as fork:
                    assert len(fork.files.glob(".", f"{folder}/**").matches) == len(PATCHED), "a fork lacks its step"
                record.forks += 1


@kind(every=400)
def build_and_commit(computer, record, step, chance):
    """An image has all of its steps, whatever befell its build, and whenever the cache was pruned."""
    if computer.name != "image":
        return
    client, text = record.client, f"FROM busybox\nRUN echo one > /built\nRUN echo {step} >> /built"
    with contextlib.suppress(*UNSURE, BuildFailedError, ConflictError):
        client.images.build(text=text, name="built", allow=[])
        client.images.commit(computer.name)
        client.images.prune()
        with client.computer(image="built") as made:
            result = made.exec("cat /built", timeout_ms=100_000)
        assert result.status != "succeeded" or result.output.stdout == f"one\n{step}\n", result
        assert result.status != "failed", result


@kind(every=400)
def project(computer, record, step, chance):
    """Its services share a volume, and all of it goes with `down`, however far `up` came."""
    if computer.name != "image":
        return
    client, service = record.client, {"image": "busybox", "command": "sleep 1000", "stop_grace_period": "0s"}
    services = dict.fromkeys("ab", service | {"volumes": ["data:/data"]})
    with contextlib.suppress(*UNSURE, ConflictError):
        up = client.compose.up({"services": services, "volumes": {"data": {}}}, name="storm")
        up.services["a"].files.write("/data/step", str(step))
        assert up.services["b"].files.read("/data/step").content == str(step), "a write to a volume was lost"
    client.compose.down("storm", volumes=True)
    client.volumes.create("alone")
    assert [volume.name for volume in client.volumes.list()] == ["alone"], "a volume was lost or left"
    with contextlib.suppress(OutcomeUnknownError):
        client.volumes.delete("alone")
    assert not client.compose.list(), "a project outlasted its `down`"


@kind(every=400)
def fork_and_delete(computer, record, step, chance):
    """A fork has what its parent had. It is then deleted under work of its own."""
    began, own = time.monotonic(), Record()
    with contextlib.suppress(*UNSURE, ConflictError), ThreadPoolExecutor(3) as pool:
        with computer.snapshots.fork() as fork:
            history.check_copy(fork, record, began)
            racing = [pool.submit(work, fork, own, 1_000_000 + step, chance) for work in (command, process, write)]
            time.sleep(chance.uniform(0, 0.03))
            with own.during(own.sleeps):
                fork.delete()
        for work in racing:
            with contextlib.suppress(ComputerNotFoundError, ComputerProcessNotFoundError):
                work.result()
        own.host_kills, own.losses = record.host_kills, record.losses
        history.check_results(own)
        record.forks += 1
