"""Every row of the table of operations, against the real dispatcher with a handler that only notes that it ran."""

import contextlib
import errno

import msgspec
import pytest

from hutch.contract import DiskFullError, ForbiddenError, HutchError, mint_request_id
from hutch.contract.table import OPERATIONS
from hutch.host import wiring
from hutch.host.core.clock import Clock
from hutch.host.core.request import OWNER, Principal, Request

# Each operation's retry rule and then what is unusual in its policy. Think about each word before you add a line.
POLICY = """
computers.create     repeatable
computers.list       reads
computers.get        reads watches
computers.delete     repeatable
sleep                repeatable
wake                 repeatable
pause                repeatable
resume               repeatable
labels.set           repeatable unlimited watches
host.get             reads
host.check           reads owner
host.backup          reads owner
host.stop            repeatable unlimited
bash                 repeatable
exec                 repeatable
commands.stream      repeatable
commands.follow      reads watches
commands.input       repeatable carriage
commands.status      reads watches
commands.cancel      repeatable
commands.list        reads watches
code.run             repeatable
code.stream          repeatable
code.status          reads watches
code.interrupt       once
code.reset           once
files.read           reads
files.readBytes      reads
files.readLines      reads
files.write          repeatable adds
files.writeBytes     repeatable adds
files.replace        once adds
files.list           reads
files.glob           reads
files.grep           reads
files.edit           once adds
files.patch          once adds
mkdir                once adds
files.stat           reads
files.move           once
files.remove         repeatable
files.watch          reads
files.upload         repeatable adds
files.download       reads
processes.start      repeatable
processes.list       reads watches
processes.scopes     reads watches
processes.get        reads watches
processes.kill       repeatable
processes.write      once
processes.logs       reads watches
processes.follow     reads watches
processes.wait       reads watches
ports.expose         repeatable
ports.remove         repeatable
ports.list           reads watches
ports.preview        repeatable
ports.previews       reads watches
ports.revoke         repeatable watches
ports.connect        repeatable
terminals.open       once
terminals.list       reads watches
terminals.attach     repeatable
terminals.close      repeatable
snapshots.create     once adds
snapshots.restore    once
snapshots.changes    reads
snapshots.patch      reads
snapshots.list       reads
snapshots.get        reads
snapshots.delete     once
snapshots.export     reads
snapshots.import     repeatable unlimited adds
images.pull          repeatable unlimited adds
images.import        repeatable unlimited adds
images.list          reads
images.get           reads
images.delete        once unlimited
images.export        reads unlimited
images.build         repeatable unlimited adds
images.build.upload  repeatable unlimited adds
images.builds        reads unlimited
images.build.log     reads unlimited
images.commit        once unlimited adds
images.prune         once unlimited
volumes.create       repeatable unlimited adds
volumes.list         reads unlimited
volumes.delete       once unlimited
projects.create      repeatable unlimited adds
projects.get         reads unlimited
projects.list        reads unlimited
projects.delete      repeatable unlimited
limits.usage         reads watches
network.get          reads watches
network.update       repeatable unlimited
network.set_rules    repeatable unlimited
network.log          reads watches
secrets.set          repeatable owner
secrets.list         reads owner
secrets.delete       repeatable owner
backends.list        reads watches
backends.attach      repeatable
backends.detach      repeatable
vms.build            repeatable unlimited adds
vms.list             reads
vms.delete           once unlimited
tokens.create        once owner
tokens.list          reads owner
tokens.revoke        repeatable owner
shells.describe      repeatable
requests.identify    repeatable
steps.list           reads watches
steps.get            reads watches
steps.follow         reads watches
steps.changes        reads watches
steps.patch          reads watches
steps.read           reads watches
steps.rewind         once adds
steps.revert         once adds
steps.snapshot       once adds
steps.export         reads watches
history.list         reads watches
deadline.set         repeatable unlimited watches
deadline.get         reads watches
running.list         reads watches
files.describe       reads
files.setAttributes  repeatable
e2b.serve            repeatable owner
losses.count         reads watches
leases.renew         repeatable
leases.hold          reads
leases.end           repeatable
leases.detach        repeatable watches
"""
POLICY = {name: set(words) for name, *words in map(str.split, POLICY.strip().splitlines())}


class Rig:
    def __init__(self, host, operation):
        self.operation, self.runs = operation, 0
        self.computer, self._dispatcher = host.computers.by_name["dev"], host.dispatcher
        self.handler = host.dispatcher.handlers[operation.name]

        async def call(request, *_):
            await request.accept()
            self.runs += 1
            return {}

        async def stream(request, *_):
            yield await call(request)

        function = stream if operation.mode in ("events", "download") else call
        host.dispatcher.handlers = {operation.name: self.handler._replace(function=function)}

    async def runs_for(self, principal, key=None):
        before, request = self.runs, Request(principal, "dev", key)
        with contextlib.suppress(ForbiddenError, DiskFullError):
            if self.operation.mode in ("events", "download"):
                [_ async for _ in self._dispatcher.stream(self.operation, request, {})]
            else:
                await self._dispatcher.call(msgspec.structs.replace(self.operation, output=dict), request, {})
        return self.runs > before


@pytest.fixture
async def host(folder):
    host = wiring.Host(folder, wiring.Settings(), Clock())
    await host.computers.add("dev", OPERATIONS["computers.create"].input(), "disk", None, None)
    yield host
    await host.close()


async def test_every_operation_has_a_handler_and_a_line_above(host):
    assert host.dispatcher.handlers.keys() == OPERATIONS.keys() == POLICY.keys()


@pytest.mark.parametrize("name", OPERATIONS)
async def test_dispatch_holds_an_operation_to_its_policy(host, name, monkeypatch):
    operation, words = OPERATIONS[name], POLICY[name]
    rig, touches = Rig(host, operation), []
    monkeypatch.setattr(rig.computer, "touch", lambda: touches.append(1))

    assert await rig.runs_for(OWNER)
    assert bool(touches) == (operation.subject == "computer" and "watches" not in words)

    assert await rig.runs_for(Principal(token="any")) == ("owner" not in words)
    assert await rig.runs_for(Principal(computers={"dev"}, token="t")) == words.isdisjoint({"owner", "unlimited"})
    assert await rig.runs_for(Principal(carriage=False)) == ("carriage" not in words)

    assert operation.effect in words
    key = mint_request_id()
    assert await rig.runs_for(OWNER, key)
    if operation.effect == "once" and not rig.handler.accepts_itself:  # The others' own tests replay them.
        assert not await rig.runs_for(OWNER, key)

    monkeypatch.setattr("hutch.host.storage.free_space.FreeSpace._measure", lambda _: (0, 1))
    assert await rig.runs_for(OWNER) == ("adds" not in words)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (OSError(errno.EMFILE, ""), "descriptors"),
        (OSError(errno.ENFILE, ""), "descriptors"),
        (OSError(errno.ENOMEM, ""), "memory"),
        (MemoryError(), "memory"),
        (OSError(errno.EAGAIN, ""), "threads"),
        (RuntimeError("can't start new thread"), "threads"),
        (OSError(errno.EIO, ""), "I/O error"),
    ],
)
async def test_a_fault_of_the_machine_is_named_and_invites_no_second_run(host, fault, cause):
    async def codes(name):
        runs, key, answers = [], mint_request_id(), []

        async def fail(*_):
            runs.append(1)
            raise fault

        host.dispatcher.handlers[name] = host.dispatcher.handlers[name]._replace(function=fail)
        for _ in range(2):
            with pytest.raises(HutchError) as raised:
                await host.dispatcher.call(OPERATIONS[name], Request(OWNER, "dev", key), {})
            answers.append(raised.value)
        assert cause in answers[0].message
        return {answer.code for answer in answers}, len(runs)

    assert await codes("files.read") == ({"host_unavailable"}, 2)
    assert await codes("files.move") == ({"outcome_unknown"}, 1)
    assert (await codes("wake"))[0] == {"outcome_unknown" if cause == "I/O error" else "host_unavailable"}


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_a_row_does_not_contradict_itself(operation):
    if operation.effect == "reads":
        assert not (operation.destructive or operation.adds_to_disk or operation.carries)
    if operation.effect == "once":
        assert operation.mode == "call", "only a call has a receipt"
    if operation.mode == "upload":
        assert operation.adds_to_disk
    if operation.tool:
        assert operation.subject == "computer" and operation.access == "any" and not operation.needs_carriage
