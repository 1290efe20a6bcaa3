"""A VM when its host or its QEMU is killed."""

import concurrent.futures
import os
import socket
import sqlite3

from hosts import eventually, run

from hutch._home import socket_address
from hutch.contract import mint_request_id


def connect(host, port):
    """As a host would, to the one VM of a host that has been killed."""
    (path,) = (host.home / "store/run").glob(f"*.{port}")
    stream = socket.socket(socket.AF_UNIX)
    stream.settimeout(60)
    with socket_address(path) as address:
        stream.connect(address)
    return stream


def test_the_next_host_adopts_a_vm_whatever_was_half_sent(own_host, own_vm):
    own_vm.wake()
    (pid,) = own_host.guest_pids("vm")
    request_id = mint_request_id()
    command = "echo once >> runs; until [ -e go ]; do sleep 0.1; done; cat runs"
    flood = own_vm.processes.start("yes")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        result = pool.submit(own_vm.bash, command, request_id=request_id, timeout_ms=120_000)
        eventually(lambda: own_vm.bash("test -e runs").status == "succeeded")
        following = own_vm.processes.follow(flood.id)
        next(following)
        own_host.kill()
        following.close()
        for half in (b'{"schema":"sensorium-virt-gu', b"\0001798227304.1 se"):
            with connect(own_host, "channel") as stream:
                stream.sendall(half)
        with connect(own_host, "control") as stream:  # It died in the middle of a snapshot, too.
            stream.sendall(b"\nfreeze token\n")
            assert stream.recv(100) == b"token\n"
        own_host.start()
        assert own_vm.processes.kill(flood.id).signalled
        own_vm.files.write("go", "")
        assert result.result().output.stdout == "once\n"
    assert own_host.guest_pids("vm") == [pid]


def test_a_qemu_that_no_host_recorded_gives_way(own_host, own_vm):
    own_vm.files.write("a", "kept")
    (pid,) = own_host.guest_pids("vm")
    own_host.kill()
    with sqlite3.connect(own_host.home / "ledger.db") as ledger:
        ledger.execute("DELETE FROM guests")
    ledger.close()
    own_host.start()
    assert run(own_vm, "cat a") == "kept"
    eventually(lambda: not os.path.exists(f"/proc/{pid}/fd/0"))


def test_acknowledged_writes_survive_the_killing_of_qemu(host, vm):
    written = {}
    for life in range(3):
        for number in range(4):
            path = f"deep/{life}/{number}"
            written[path] = os.urandom(1 + 20_000 * number).hex()
            vm.files.write(path, written[path])
        host.kill_guest(vm.name)
        eventually(lambda: vm.info().state == "asleep")
    assert {path: vm.files.read(path).content for path in written} == written


def test_a_command_whose_vm_is_lost_is_unknown(vm):
    assert vm.bash("echo b > /proc/sysrq-trigger; sleep 100", timeout_ms=60_000).status == "unknown"
    assert run(vm, "echo again") == "again\n"
