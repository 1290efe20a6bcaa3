"""Cut connections, and the death of either end."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from hosts import Host, eventually, free_port, run
from local.attached import Attached

from hutch.contract import BackendUnavailableError, mint_request_id

WAITS = "echo ran >> runs; echo begun; until [ -e go ]; do sleep 0.02; done; rm go; echo done | tee product; exit 7"


def across(attached, interruption):
    """Run a command that ends during `interruption`, and check that its true result comes from one run."""
    computer = attached.computer
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(attached.bash, WAITS)
        eventually((attached.folder / "runs").exists)

        def finish():
            (attached.folder / "go").touch()
            eventually((attached.folder / "product").exists)

        interruption(finish)
        output = waiting.result().output
    assert (output.exit_code, output.stdout, output.stderr) == (7, "begun\ndone\n", "")
    assert run(computer, "ls; cat runs product") == "product\nruns\nran\ndone\n"


def test_a_cut_in_the_middle_of_a_command_gives_the_true_result_from_one_run(remote, line):
    def cut(finish):
        with line.broken(remote):
            finish()

    across(remote, cut)


def test_a_killed_attach_is_started_again_and_finds_its_guest(attached):
    def kill(finish):
        before = attached.id
        attached.stop(signal.SIGKILL)
        finish()
        attached.start()
        assert attached.id == before

    across(attached, kill)


def test_a_killed_host_is_started_again_and_the_machine_dials_it():
    with Host("--listen", f"127.0.0.1:{free_port()}") as host, host.client.computer() as computer:
        run(computer, "touch deleted-meanwhile")
        with Attached(host, computer, env={"HUTCH_URL": host.url, "HUTCH_TOKEN": host.token}) as attached:

            def kill(finish):
                host.kill()
                (attached.folder / "deleted-meanwhile").unlink()
                finish()
                host.start()

            across(attached, kill)


def test_while_it_is_away_a_process_is_uncertain_and_nothing_new_is_run(computer, remote, line):
    process, request_id = computer.processes.start("sleep 600", backend=remote.id), mint_request_id()
    with line.broken(remote):
        with pytest.raises(BackendUnavailableError, match=f"{remote.id} is not connected, so nothing was run"):
            remote.bash("echo ran >> runs", request_id=request_id)
        assert computer.processes.get(process.id).state == "uncertain"
        assert run(computer, "echo still here") == "still here\n"
    assert computer.processes.get(process.id).state == "running"
    assert remote.run("echo ran >> runs; cat runs", request_id=request_id) == "ran\n"


def test_a_guest_whose_computer_slept_meanwhile_is_ended_on_its_return(computer, remote, line):
    computer.processes.start("sleep 600", backend=remote.id)
    record = remote.host.home / "attached" / f"{remote.id}.json"
    assert '"guest":null' not in record.read_text()
    with line.broken(remote):
        computer.sleep()
    eventually(lambda: '"guest":null' in record.read_text())


def test_a_machine_that_was_detached_while_it_was_away_does_not_come_back(computer, remote, line):
    line.down = True
    line.cut()
    assert computer.backends.detach(remote.id).detached
    line.down = False
    assert remote.process.wait(30) == 1 and "was detached" in remote.said()


@pytest.mark.parametrize("homeward", [False, True])
def test_a_sync_that_is_cut_goes_on_from_where_it_was(computer, remote, line, homeward):
    size = 24_000_000
    make = f"head -c {size} /dev/urandom > large; for n in $(seq 100); do echo $n > $n; done; rm old"
    check = "cksum * | cksum; ls -A | wc -l"
    remote.run("touch old")
    whole = size * 4 // 3  # In base64.
    line.cut_at = line.carried + whole * 3 // 4
    there, here = remote.run, lambda command: run(computer, command)
    made = (there if homeward else here)(f"{make}; {check}")
    assert (here if homeward else there)(check) == made and made.endswith("\n101\n")
    assert line.cut_at is None and line.carried < whole * 1.3
