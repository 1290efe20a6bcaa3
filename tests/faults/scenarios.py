"""What errors are injected into: a scenario for each operation that has an effect, or a reason why there is none.

A scenario sets the stage, on which there is an awake Computer. It returns the operation's input, and a function that
counts how often the operation has taken effect.
"""

from collections.abc import Callable
from typing import NamedTuple

from hosts import eventually, run
from images import samples

from hutch.contract import mint_request_id

LEFT_OUT = {
    "exec": "it is `bash` with another shell",
    "host.stop": "it is `sleep` for every Computer",
    "terminals.attach": "it makes no ledger or file-system call",
    "ports.connect": "it makes no ledger or file-system call",
    "commands.input": "it makes no ledger or file-system call",
    "code.stream": "it is `code.run`, streamed as in `commands.stream`",
    "code.interrupt": "only the guest acts, under a receipt as in `files.move`",
    "code.reset": "only the guest acts, under a receipt as in `files.move`",
    "processes.write": "only the guest acts, under a receipt as in `files.move`",
    "shells.describe": "it makes no ledger or file-system call",
    "leases.renew": "it is one write of a time",
    "images.pull": "after the download, which is skopeo's, it is `images.import`",
    "images.build.upload": "it only fills a scratch folder, for a build that is waiting",
    "vms.build": "it takes minutes, and needs a mirror",
    "backends.attach": "it needs a second program; tests/local/test_cuts.py breaks it off",
    "backends.detach": "it needs an attached machine",
}


class Scenario(NamedTuple):
    operation: str
    set_stage: Callable


SCENARIOS = {}


def scenario(operation):
    def register(function):
        SCENARIOS[function.__name__] = Scenario(operation, function)
        return function

    return register


def _marks(stage, path="marks"):
    return lambda: int(run(stage.computer, f"cat {path} 2>/dev/null | grep -c mark; true"))


def _exists(stage, path):
    return lambda: int(run(stage.computer, f"test -e {path}; echo $?") == "0\n")


def _not(count):
    return lambda: 1 - count()


def _named(listed, name):
    return sum(item.name == name for item in listed)


@scenario("computers.create")
def create(stage):
    stage.name = "new"
    return {}, lambda: _named(stage.host.computers(), "new")


@scenario("computers.create")
def fork(stage):
    stage.computer.files.write("marks", "mark\n")
    snapshot, stage.name = stage.computer.snapshots.create(), "new"
    return {"snapshot": snapshot.id}, lambda: _named(stage.host.computers(), "new") and _marks(stage)()


@scenario("computers.delete")
def delete(stage):
    return {}, lambda: 1 - len(stage.host.computers())


@scenario("computers.delete")
def delete_a_fork(stage):
    stage.computer.snapshots.fork("new").wake()
    stage.name = "new"
    return {}, lambda: 1 - _named(stage.host.computers(), "new")


@scenario("sleep")
def sleep(stage):
    stage.computer.processes.start("sleep 1000")
    return {}, lambda: int(stage.computer.info().state == "asleep")


@scenario("wake")
def wake(stage):
    stage.computer.sleep()
    return {}, lambda: int(stage.computer.info().state == "awake")


@scenario("pause")
def pause(stage):
    return {}, lambda: int(stage.computer.info().state == "paused")


@scenario("resume")
def resume(stage):
    stage.computer.sleep()
    return {}, lambda: int(stage.computer.info().state == "awake")


@scenario("bash")
def command(stage):
    return {"command": "echo mark >> marks", "requestId": stage.key, "timeoutMs": 60_000}, _marks(stage)


@scenario("bash")
def first_command(stage):
    """It takes the spare guest."""
    stage.name = stage.host.computer("new").name
    return command(stage)


@scenario("bash")
def first_command_of_a_fork(stage):
    stage.name = stage.computer.snapshots.fork("new").name
    return command(stage)


@scenario("commands.stream")
def stream(stage):
    return command(stage)


@scenario("code.run")
def cell(stage):
    return {"code": "echo mark >> marks", "language": "bash", "requestId": stage.key}, _marks(stage)


@scenario("commands.cancel")
def cancel(stage):
    running = mint_request_id()
    events = stage.computer.commands.stream("echo; sleep 1000", request_id=running, timeout_ms=100_000)
    next(events)
    events.close()
    stage.may_answer_early = True
    return {"requestId": running}, lambda: int(stage.computer.commands.status(running).status == "failed")


@scenario("files.write")
def write(stage):
    return {"path": "/workspace/marks", "content": "mark\n"}, _marks(stage)


@scenario("files.writeBytes")
def write_bytes(stage):
    return upload(stage)


@scenario("files.replace")
def replace(stage):
    stage.computer.files.write("marks", "END\n")
    return {"path": "/workspace/marks", "expectedContent": "END\n", "content": "mark\n"}, _marks(stage)


@scenario("files.edit")
def edit(stage):
    stage.computer.files.write("marks", "END\n")
    return {"path": "/workspace/marks", "oldText": "END\n", "newText": "mark\nEND\n"}, _marks(stage)


@scenario("files.patch")
def patch(stage):
    run(stage.computer, "echo END | tee a b")
    hunks = "".join(f"*** Update File: {path}\n@@\n+mark\n END\n" for path in "ab")
    return {"patch": f"*** Begin Patch\n{hunks}*** End Patch\n"}, lambda: _marks(stage, "a b")() / 2


@scenario("mkdir")
def mkdir(stage):
    return {"path": "/workspace/made", "recursive": False}, _exists(stage, "made")


@scenario("files.move")
def move(stage):
    stage.computer.files.write("from", "mark\n")
    return {"path": "/workspace/from", "to": "/workspace/marks"}, _marks(stage)


@scenario("files.remove")
def remove(stage):
    stage.computer.files.write("doomed", "")
    return {"path": "/workspace/doomed"}, _not(_exists(stage, "doomed"))


@scenario("files.upload")
def upload(stage):
    stage.body = b"mark\n"
    return {"path": "/workspace/marks"}, _marks(stage)


@scenario("processes.start")
def start_a_process(stage):
    def count():
        for process in stage.computer.processes.list().processes:
            assert stage.computer.processes.wait(process.id, timeout_ms=30_000).process.exit_code == 3
        return _marks(stage)()

    return {"command": "echo mark >> marks; exit 3", "requestId": "one"}, count


@scenario("processes.kill")
def kill_a_process(stage):
    started = stage.computer.processes.start("sleep 1000")
    stage.may_answer_early = True
    return {"id": started.id}, lambda: int(stage.computer.processes.get(started.id).state == "exited")


@scenario("terminals.open")
def open_a_terminal(stage):
    return {"command": "sleep 1000"}, lambda: len(stage.computer.terminals.list().terminals)


@scenario("terminals.close")
def close_a_terminal(stage):
    opened = stage.computer.terminals.open("sleep 1000")
    return {"id": opened.id}, lambda: 1 - sum(t.state == "running" for t in stage.computer.terminals.list().terminals)


@scenario("ports.expose")
def expose(stage):
    return {"port": 3000}, lambda: len(stage.computer.ports.list().ports)


@scenario("ports.remove")
def remove_a_port(stage):
    stage.computer.ports.expose(3000)
    return {"port": 3000}, lambda: 1 - len(stage.computer.ports.list().ports)


@scenario("labels.set")
def set_labels(stage):
    return {"labels": {"new": ""}}, lambda: len(stage.computer.info().labels)


@scenario("ports.revoke")
def revoke_a_preview(stage):
    stage.restart(listen="auto")
    stage.computer.ports.expose(3000)
    stage.computer.ports.preview(3000)
    (preview,) = stage.computer.ports.previews().previews
    return {"id": preview.id}, lambda: 1 - len(stage.computer.ports.previews().previews)


@scenario("ports.preview")
def preview(stage):
    stage.restart(listen="auto")
    stage.computer.ports.expose(3000)
    return {"port": 3000}, lambda: min(len(stage.query("SELECT * FROM previews")), 1)


@scenario("network.update")
def allow(stage):
    return {"add": ["example.com"]}, lambda: len(stage.computer.network.get().allow)


@scenario("network.set_rules")
def set_rules(stage):
    return {"rules": {"example.com": {"X-One": "1"}}}, lambda: len(stage.computer.network.get().rules)


@scenario("secrets.set")
def change_a_secret(stage):
    def count():
        (secret,) = stage.host.secrets.list()
        assert secret.has_value
        return secret.version - 1

    stage.host.secrets.set("ONE", "old", hosts=["example.com"])
    return {"name": "ONE", "value": "new", "hosts": ["example.com"]}, count


@scenario("secrets.delete")
def delete_a_secret(stage):
    stage.host.secrets.set("ONE", "old", hosts=["example.com"])
    return {"name": "ONE"}, lambda: 1 - len(stage.host.secrets.list())


@scenario("deadline.set")
def set_a_deadline(stage):
    return {"afterMs": 3_600_000}, lambda: int(stage.computer.call("deadline.get").at is not None)


@scenario("files.setAttributes")
def set_attributes(stage):
    stage.computer.files.write("private", "")
    return {"path": "/workspace/private", "mode": 0o600}, lambda: int(
        stage.computer.files.stat("private").mode == 0o600
    )


@scenario("e2b.serve")
def serve_e2b(stage):
    stage.restart(listen="auto")
    allow = [f"{stage.key}.example.com"]  # The home keeps an earlier trial's.
    return {"allow": allow}, lambda: int(stage.host.serve_e2b().allow == allow)


@scenario("requests.identify")
def identify(stage):
    return {"key": "one"}, lambda: len(stage.query("SELECT * FROM request_keys"))


@scenario("snapshots.create")
def snapshot(stage):
    def count():
        for taken in (listed := stage.host.snapshots.list()):
            with stage.host.computer(snapshot=taken.id) as copy:
                assert copy.files.read("marks").content == "mark\n"
        return len(listed)

    stage.computer.files.write("marks", "mark\n")
    return {}, count


@scenario("snapshots.restore")
def restore(stage):
    stage.computer.files.write("marks", "mark\n")
    saved = stage.computer.snapshots.create()
    stage.computer.files.write("marks", "")
    return {"snapshot": saved.id}, _marks(stage)


@scenario("snapshots.delete")
def delete_a_snapshot(stage):
    return {"snapshot": stage.computer.snapshots.create().id}, lambda: 1 - len(stage.host.snapshots.list())


@scenario("snapshots.import")
def import_a_snapshot(stage):
    stage.host.snapshots.export(saved := stage.computer.snapshots.create(), stage.folder / "exported")
    stage.host.snapshots.delete(saved)
    stage.body = (stage.folder / "exported").read_bytes()
    return {}, lambda: len(stage.host.snapshots.list())


def _record_steps(stage, *commands):
    stage.name = stage.host.computer("recorded", steps=True).name
    for text in commands:
        run(stage.computer, text)
    stage.computer.steps.list()


def _steps_of(stage, kind):
    return sum(step.kind == kind and step.status == "succeeded" for step in stage.computer.steps.list().steps)


@scenario("bash")
def command_that_is_a_step(stage):
    def unnoted():
        return stage.restarts and any(place.startswith("open < recording.py") for place in stage.calls.failed)

    def its_steps():
        own = [step for step in stage.computer.steps.list().steps if step.request_id == stage.key]
        # If the first host could not note the request, the next records its change as that of no request.
        return own or [step for step in stage.computer.steps.list(path="marks").steps if unnoted() and step.number]

    def count():
        marked = marks()
        steps = eventually(its_steps) if marked else its_steps()  # It ends once the ledger has taken its result.
        assert len(steps) == marked, steps
        assert not marked or stage.computer.steps.read(steps[0], "marks") == b"mark\n"
        return marked

    _record_steps(stage)
    values, marks = command(stage)
    return values, count


@scenario("files.edit")
def edit_that_is_a_step(stage):
    def count():
        assert stage.computer.steps.read(-1, "marks") == stage.computer.files.read_all("marks")
        marked = marks()
        assert _steps_of(stage, "edit") <= marked
        return marked

    _record_steps(stage)
    values, marks = edit(stage)
    return values, count


def _undoing(stage, kind, step):
    def count():
        marked = _marks(stage, "a d/b")() / 2
        assert marked == _steps_of(stage, kind)
        return marked

    _record_steps(stage, "mkdir d; echo mark | tee a d/b", "rm -r d; echo > a")
    return {"step": step}, count


@scenario("steps.rewind")
def rewind(stage):
    return _undoing(stage, "rewind", 1)


@scenario("steps.revert")
def revert(stage):
    return _undoing(stage, "revert", 2)


@scenario("steps.snapshot")
def snapshot_of_a_step(stage):
    _record_steps(stage)
    _, count = snapshot(stage)
    run(stage.computer, "rm marks")
    return {"step": 1}, count


@scenario("images.import")
def import_an_image(stage):
    stage.body = samples.archive(samples.tar(samples.entry("file", b"content")))
    return {"name": "small"}, lambda: len(stage.host.images.list())


@scenario("images.delete")
def delete_an_image(stage):
    _import_small(stage)
    return {"image": "small"}, lambda: 1 - len(stage.host.images.list())


def _import_small(stage, *entries):
    (stage.folder / "image").write_bytes(samples.archive(samples.tar(samples.entry("file", b"content"), *entries)))
    return stage.host.images.import_(stage.folder / "image", name="small")


@scenario("images.build")
def build_an_image(stage):
    _import_small(stage, *samples.busybox())
    asked = {"dockerfile": "FROM small\nWORKDIR /app\nRUN touch made", "name": "built", "allow": []}
    return asked, lambda: len(stage.host.images.list()) - 1


@scenario("images.commit")
def commit_a_computer(stage):
    stage.host.computer("source", image=_import_small(stage, *samples.busybox()).digest)
    return {"computer": "source", "name": "made"}, lambda: len(stage.host.images.list()) - 1


@scenario("images.prune")
def prune_images(stage):
    _import_small(stage)
    return {"all": True}, lambda: 1 - len(stage.host.images.list())


@scenario("vms.delete")
def delete_a_vm_image(stage):
    """An unreadable one, which is removed like any other."""
    (folder := stage.home / "store/vm-images/broken").mkdir(parents=True, exist_ok=True)
    (folder / "manifest.json").write_text("")
    return {"name": "broken"}, lambda: int(not folder.exists())


@scenario("volumes.create")
def create_a_volume(stage):
    return {"name": "one"}, lambda: len(stage.host.volumes.list())


@scenario("volumes.delete")
def delete_a_volume(stage):
    stage.host.volumes.create("one")
    return {"name": "one"}, lambda: 1 - len(stage.host.volumes.list())


@scenario("projects.create")
def create_a_project(stage):
    return {"name": "one", "volumes": ["data"]}, lambda: min(
        len(stage.host.compose.list()), len(stage.host.volumes.list())
    )


@scenario("projects.delete")
def delete_a_project(stage):
    service = {"image": "host", "network_mode": "none", "volumes": [{"type": "volume", "target": "/data"}]}
    stage.host.compose.up({"services": {"web": service}}, name="one")
    return {"name": "one", "volumes": True}, lambda: int(not (stage.host.compose.list() or stage.host.volumes.list()))


@scenario("leases.end")
def end_a_lease(stage):
    name = stage.unnamed_computer()
    ((lease,),) = stage.query("SELECT lease FROM owned")
    stage.may_answer_early = True
    return {"id": lease}, lambda: 1 - _named(stage.host.computers(), name)


@scenario("leases.detach")
def detach_from_a_lease(stage):
    stage.name = stage.unnamed_computer()
    return {}, lambda: 1 - len(stage.query("SELECT * FROM owned"))


@scenario("tokens.create")
def create_a_token(stage):
    return {"name": "one", "computers": None}, lambda: len(stage.host.tokens.list().tokens)


@scenario("tokens.revoke")
def revoke_a_token(stage):
    stage.host.tokens.create("one", computers=None)
    return {"name": "one"}, lambda: 1 - len(stage.host.tokens.list().tokens)
