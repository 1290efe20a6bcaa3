"""Snapshots and forks of a VM's disk."""

import pytest
from hosts import eventually, run
from vm import cached

from hutch.backends.vm import layers


def depth(host, computer):
    ((disk,),) = host.query("SELECT disk FROM computers WHERE name = ?", computer.name)
    return len(layers.numbers(host.home / "store/disks" / disk / cached.BACKEND))


def test_a_snapshot_is_of_one_moment_while_commands_run_on(new_vm, vm):
    writer = vm.processes.start("for ((n = 1; ; n++)); do echo $n >> first; echo $n >> second; done")
    eventually(lambda: vm.bash("test -s second").status == "succeeded")
    snapshot = vm.snapshots.create()
    assert vm.processes.kill(writer.id).signalled
    run(vm, "touch later")
    with new_vm(snapshot=snapshot.id) as fork:
        first, second, *names = run(fork, "tail -qn 1 first second; ls; touch forked").split()
        assert int(first) - int(second) in (0, 1) and names == ["first", "second"]
    assert run(vm, "ls").split() == ["first", "later", "second"]
    vm.snapshots.restore(snapshot)
    assert run(vm, "ls").split() == ["first", "second"]


@pytest.mark.parametrize("asleep", [False, True])
def test_a_chain_has_any_depth_and_each_snapshot_is_whole_by_itself(host, new_vm, vm, asleep):
    run(vm, "echo 0 > 0; echo old > gone; rm /usr/bin/git")
    snapshots = [vm.snapshots.create()]
    vm.files.remove("gone")
    for number in range(1, (1 if asleep else 2) * layers.MAX_DEPTH + 3):
        if not asleep or number % 10 == 0:
            vm.files.write(str(number), f"{number}\n")
        if asleep:
            vm.sleep()
        snapshots.append(vm.snapshots.create())
        assert depth(host, vm) <= layers.MAX_DEPTH + 1
    listing = "ls -v; cat $(ls -v); ls /usr/bin/git; true"
    expected = run(vm, listing)
    assert expected.split() == 2 * [str(n) for n in range(len(snapshots)) if not asleep or n % 10 == 0]
    vm.delete()
    for snapshot in snapshots[1:-1]:
        host.client.snapshots.delete(snapshot)
    elsewhere = ["vm-with-no-image"]
    with new_vm(snapshot=snapshots[-1].id, backends=elsewhere) as last, new_vm(snapshot=snapshots[0].id) as first:
        for snapshot in (snapshots[0], snapshots[-1]):
            host.client.snapshots.delete(snapshot)
        assert run(last, listing) == expected
        assert run(first, "cat 0 gone") == "0\nold\n"
