from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hosts import run

from hutch.contract import TRUNCATION_MARKER_PATTERN, InvalidRequestError, mint_request_id


def peak_mib(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def test_a_gigabyte_of_output_is_counted_and_not_kept(own_host):
    computer = own_host.client.computer("dev")
    run(computer, "true")
    before = peak_mib(own_host.process.pid)
    with ThreadPoolExecutor() as pool:
        flood = pool.submit(computer.bash, "head -c 1000000000 /dev/zero; echo end", timeout_ms=150_000)
        assert run(computer, "echo meanwhile") == "meanwhile\n"
    output = flood.result().output
    assert output.truncated[0].total_bytes == 1_000_000_004
    path = TRUNCATION_MARKER_PATTERN.search(output.stdout)["path"]
    assert run(computer, f"tail -c 4 {path}") == "end\n" and int(run(computer, f"wc -c < {path}")) < 9 * 2**20
    assert peak_mib(own_host.process.pid) - before < 20 and peak_mib(own_host.guest_pids("dev")[0]) < 40


def test_ripgrep_with_no_path_searches_the_folder(computer):
    assert run(computer, "echo word > a.txt; rg word") == "a.txt:word\n"


def test_a_second_viewer_follows_and_runs_nothing(computer):
    request_id = mint_request_id()
    assert [event.result.status for event in computer.commands.follow(request_id)] == ["unknown"]
    first = computer.commands.stream("echo a; until [ -e go ]; do sleep 0.02; done; echo b", request_id=request_id)
    next(first)
    second = computer.commands.follow(request_id)
    assert next(second).chunk.data == b"a\n"
    run(computer, "touch go")
    assert list(second) == list(first)


def test_history_pages(computer):
    for n in range(5):
        computer.exec(f"exit {n}")
    first = computer.commands.list(limit=3)
    second = computer.commands.list(limit=3, before=first.next_before)
    assert [record.exit_code for record in first.commands + second.commands] == [4, 3, 2, 1, 0]
    assert (second.next_before, second.commands[0].backend) == (None, "container")


def test_budgets(host, computer):
    assert computer.exec("true", timeout_ms=86_400_000).status == "succeeded"
    with pytest.raises(InvalidRequestError, match="timeoutMs"):
        computer.exec("true", timeout_ms=86_400_001)
    for timeout, status in ((120_000, 200), (120_001, 400)):
        assert (
            host.http("POST", f"/v1/computers/{computer.name}/exec", {"command": "true", "timeoutMs": timeout})[0]
            == status
        )
