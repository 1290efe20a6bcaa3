import pytest
from hosts import eventually, run

from hutch.contract import BackendUnavailableError

pytestmark = pytest.mark.places("container", "vm")


def test_usage_is_read_and_a_runaway_command_harms_only_itself(place):
    with place.computer(limits={"memory_mib": 64, "processes": 20}) as computer:
        asleep = computer.limits.usage()
        assert (asleep.state, asleep.memory_bytes, computer.info().state) == ("asleep", None, "asleep")
        computer.wake()
        before, limits = computer.limits.usage(), asleep.limits
        assert (before.state, before.processes, before.limits) == ("awake", 0, limits)
        assert (limits.memory_mib.value, limits.processes.value) == (64, 20)
        run(computer, "{ head -c 20M /dev/zero; sleep 600; } | tail -c 20M > /dev/null &")
        eventually(lambda: computer.limits.usage().memory_bytes > before.memory_bytes + 14 * 2**20)
        assert 2 <= computer.limits.usage().processes <= 4
        run(computer, "kill -9 -1")

        hog = computer.bash("head -c 1G /dev/zero | tail -c 1G > /dev/null", timeout_ms=120_000)
        assert hog.status == "failed"
        assert "ran out of memory" in hog.output.stderr
        assert computer.commands.list().commands[0].reason == "out_of_memory"

        folder, mib = ("/tmp", limits.tmp_mib.value) if limits.tmp_mib.value else ("/run", limits.memory_mib.value / 4)
        full = computer.bash(f"cat /dev/zero > {folder}/all", timeout_ms=120_000)
        assert "No space left" in full.output.stderr
        assert int(run(computer, f"stat -c %s {folder}/all; rm {folder}/all")) <= mib * 2**20

        forks = computer.exec("for n in $(seq 100); do sleep 600 & echo $n; done", timeout_ms=120_000)
        assert forks.status == "failed" and 15 <= int(forks.output.stdout.split()[-1]) <= 20
        last = computer.processes.start("exec sleep 600")
        assert computer.limits.usage().processes >= 15  # Though the guest can start no thread to count them.
        computer.processes.kill(last.id)
        run(computer, "kill -9 -1")
        eventually(lambda: computer.limits.usage().processes == 0)
        assert computer.bash("f() { f | f & }; f; while :; do :; done", timeout_ms=1000).output.exit_code == 124
        eventually(lambda: computer.limits.usage().processes == 0)
        assert run(computer, "echo fine") == "fine\n"
        assert computer.limits.usage().cpu_ms > before.cpu_ms


def test_a_cpu_limit_holds_or_is_refused(place):
    try:
        computer = place.computer(limits={"cpus": 0.2})
    except BackendUnavailableError as error:
        refusal = error.message
    else:
        with computer:
            spin = "TIMEFORMAT='%R %U %S'; time { while ((SECONDS < 3)); do :; done; }"
            real, user, system = map(float, computer.bash(spin, timeout_ms=60_000).output.stderr.split())
            assert user + system < 0.2 * real + 0.15
        return
    assert "`limits.cpus` cannot be enforced" in refusal
