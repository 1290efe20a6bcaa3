"""What a command does, wherever it runs."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hosts import eventually, run

from hutch.contract import (
    MAX_OUTPUT_BYTES,
    TRUNCATION_MARKER_BYTES,
    TRUNCATION_MARKER_PATTERN,
    RequestConflictError,
    Truncation,
    mint_request_id,
)

SLEEPERS = "grep -als '^sleep.31[0-9][0-9]' /proc/[0-9]*/cmdline | wc -l"


def outcome(result):
    return result.status, result.output.status, result.output.exit_code, result.output.stdout, result.output.stderr


def test_exit_codes_and_streams_and_no_call_affects_the_next(computer):
    assert outcome(computer.bash("set -eu; cd /; export A=1; false")) == ("failed", "failed", 1, "", "")
    assert outcome(computer.bash("echo out; echo err >&2; exit 5")) == ("failed", "failed", 5, "out\n", "err\n")
    assert outcome(computer.bash('echo fine $A "$PWD"')) == ("succeeded", "completed", 0, "fine /workspace\n", "")
    assert computer.bash("kill -TERM $$").output.exit_code == 143
    assert computer.exec("echo ${BASH_VERSINFO:+bash}sh").output.stdout in ("sh\n", "bashsh\n")
    assert run(computer, "wc -l; locale charmap; touch ~/a && echo home") == "0\nUTF-8\nhome\n"
    assert int(run(computer, "grep SigIgn /proc/self/status").split()[1], 16) % 2**31 == 0  # Higher ones are libc's.
    assert run(computer, "pwd", cwd="/tmp") == "/tmp\n"
    missing = computer.bash("pwd", cwd="no where").output
    assert missing.exit_code == 126 and "/workspace/no where: No such file" in missing.stderr


def test_background_children_outlive_a_prompt_reply(computer):
    for child in (
        "sleep 3100",
        "setsid sleep 3101",
        "(while :; do echo more >&2; echo >> /tmp/beats; sleep 0.05; done)",
    ):
        result = computer.bash(f"{child} & echo up")
        assert (result.output.stdout, result.output.exit_code) == ("up\n", 0)
    eventually(lambda: run(computer, SLEEPERS) == "2\n")
    eventually(lambda: int(run(computer, "cat /tmp/beats | wc -l")) > 5)


def test_a_timeout_keeps_the_output_and_ends_every_descendant(computer):
    run(computer, "sleep 3199 &")
    result = computer.bash("echo out; echo err >&2; (setsid sleep 3100 &); sleep 3101 & sleep 3102", timeout_ms=6000)
    assert outcome(result) == ("failed", "cancelled", 124, "out\n", "err\n[hutch: timed out after 6000 ms]\n")
    assert run(computer, SLEEPERS) == "1\n"
    assert [record.reason for record in computer.commands.list().commands] == ["exit", "timeout", "exit"]


def test_cancel(computer):
    request_id, printed = mint_request_id(), threading.Event()
    with ThreadPoolExecutor() as pool:
        command = "setsid sleep 3100 & printf begun; sleep 3101"
        options = {"request_id": request_id, "timeout_ms": 60_000, "on_output": lambda _: printed.set()}
        waiting = pool.submit(computer.bash, command, **options)
        assert printed.wait(60)
        assert computer.commands.status(request_id).status == "running"
        cancelled = computer.commands.cancel(request_id)
    assert outcome(cancelled) == ("failed", "cancelled", 130, "begun", "[hutch: cancelled]\n")
    assert waiting.result() == cancelled == computer.commands.cancel(request_id)
    assert run(computer, SLEEPERS) == "0\n"


def test_every_byte_value(computer):
    data = bytes(range(256))
    result = computer.bash("cat; exit 3", stdin=data)
    assert (result.output.stdout, result.output.exit_code) == (data.decode(errors="replace"), 3)


def test_a_long_stream_is_cut_between_characters_and_its_end_is_in_a_file(computer):
    output = computer.bash("printf x; yes é | head -n 100000 | tr -d '\\n'; echo END; echo short >&2").output
    text, _, marker = output.stdout.rpartition("\n")
    kept = MAX_OUTPUT_BYTES - TRUNCATION_MARKER_BYTES - 1
    assert (text, output.stderr) == ("x" + "é" * (kept // 2), "short\n")
    assert output.truncated == [Truncation("stdout", kept, 200_005)]
    found = TRUNCATION_MARKER_PATTERN.fullmatch(marker)
    assert (found["kept"], found["total"]) == (str(kept), "200005")
    assert run(computer, f"wc -c < {found['path']}; tail -c 4 {found['path']}") == "200005\nEND\n"


def test_twenty_retries_at_once_run_once(computer):
    request_id, command = mint_request_id(), "echo line >> log; sleep 0.2; cat log"
    with ThreadPoolExecutor(20) as pool:
        results = list(pool.map(lambda _: computer.bash(command, request_id=request_id), range(20)))
    assert [result.output.stdout for result in results] == ["line\n"] * 20
    assert computer.bash(command, request_id=request_id.upper()) == results[0]
    for other in ({"cwd": "/tmp"}, {"timeout_ms": 5}):
        with pytest.raises(RequestConflictError):
            computer.bash(command, request_id=request_id, **other)
    with pytest.raises(RequestConflictError):
        computer.exec(command, request_id=request_id)
    assert run(computer, "cat log") == "line\n"


def test_env_and_stdin_are_for_one_command(computer):
    assert run(computer, 'echo "$A"; cat', env={"A": "é $b\nc"}, stdin="text") == "é $b\nc\ntext"
    assert run(computer, 'echo "[$A]"') == "[]\n"
    assert run(computer, "wc -c", stdin=bytes(700_000)) == "700000\n"
    assert run(computer, "wc -c", stdin=io.BytesIO(bytes(1_200_000))) == "1200000\n"
    assert run(computer, "head -c 2", stdin=io.BytesIO(b"a" * 9_000_000)) == "aa"


def test_live_output_is_whole(computer):
    chunks = []
    result = computer.bash("seq 300000; echo done >&2", on_output=chunks.append, timeout_ms=60_000)
    printed = {name: b"".join(c.data for c in chunks if c.stream == name) for name in ("stdout", "stderr")}
    assert printed == {"stdout": "".join(f"{n}\n" for n in range(1, 300_001)).encode(), "stderr": b"done\n"}
    assert result.output.truncated[0].total_bytes == len(printed["stdout"])


def test_a_clean_up_by_name_spares_the_guest_and_the_shell(computer):
    names = "cat /proc/[0-9]*/comm /proc/[0-9]*/cmdline | grep -ac -e 'pytho[n]' -e 'zebr[a]' || : zebra python"
    assert run(computer, names) == "0\n"
    run(computer, "sleep 3100 &")
    eventually(lambda: run(computer, SLEEPERS) == "1\n")
    computer.bash("for signal in TERM INT HUP QUIT USR1 STOP KILL; do kill -$signal 1; done")
    assert run(computer, SLEEPERS) == "1\n"


def test_the_plan_puts_a_tool_first_on_path(place):
    with place.computer(env={"PATH": "/workspace/bin:/usr/bin:/bin"}) as computer:
        run(computer, "mkdir bin; printf '#!/bin/sh\\necho mine\\n' > bin/ls; chmod +x bin/ls")
        assert run(computer, "ls") == "mine\n"


@pytest.mark.places("container", "vm")
def test_sleep_keeps_files_and_ends_the_rest(computer):
    run(computer, "echo 1 > a; echo 2 > ~/b; touch /tmp/c /run/d; sleep 3100 &")
    assert computer.info().state == "awake"
    assert computer.sleep().state == "asleep"
    assert run(computer, f"cat a ~/b; ls /tmp/c /run/d 2>/dev/null; {SLEEPERS}") == "1\n2\n0\n"
