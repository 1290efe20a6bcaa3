"""Named shells."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from hosts import eventually, run

from hutch.contract import InvalidRequestError, RequestConflictError, mint_request_id

AFRESH = "was started afresh"


@pytest.fixture
def sh(computer):
    return lambda command, **options: (
        computer.bash(command, **{"shell": "main", "timeout_ms": 60_000, **options}).output
    )


def test_it_keeps_its_state_and_each_command_its_own_result(computer, sh):
    first = sh("mkdir d; cd d; a=1; export B=2; declare -A m=([k]=3); f() { echo 4; }; alias g='echo 5'; sleep 999 &")
    assert (first.exit_code, first.stdout, first.stderr) == (0, "", "")
    second = sh("echo ${PWD##*/} $a $(printenv B) ${m[k]} $(f); g; jobs -r | wc -l; echo err >&2; (exit 7)")
    assert (second.exit_code, second.stdout, second.stderr) == (7, "d 1 2 3 4\n5\n1\n", "err\n")
    assert sh("echo $?").stdout == "7\n"
    assert run(computer, "echo ${a-none}", shell="other") == run(computer, "echo ${a-none}") == "none\n"
    assert [record.session for record in computer.commands.list().commands[:3]] == [None, "shell:other", "shell:main"]

    request_id = mint_request_id()
    assert sh("echo $((a += 1))", request_id=request_id) == sh("echo $((a += 1))", request_id=request_id)
    with pytest.raises(RequestConflictError):
        sh("echo $((a += 1))", request_id=request_id, shell="other")
    with pytest.raises(InvalidRequestError, match="cannot be called"):
        sh("true", shell="bash")


def test_an_earlier_command_s_child_does_not_print_into_a_later_one(sh):
    sh("while :; do echo noise; sleep 0.01; done &")
    assert sh("sleep 0.1; echo mine; kill -0 $!").stdout == "mine\n"


def test_variables_input_and_a_folder_for_one_command(sh):
    assert (
        sh("printenv S; printenv S; cat", env={"S": "it's\nsecret"}, stdin="in").stdout == "it's\nsecret\n" * 2 + "in"
    )
    assert sh("wc -c", stdin=io.BytesIO(bytes(3_000_000))).stdout == "3000000\n"
    assert sh("echo ${S-gone} $PWD", cwd="/tmp").stdout == sh("echo ${S-gone} $PWD").stdout == "gone /tmp\n"
    assert sh("echo ran", cwd="/absent").stdout == ""


def test_a_timeout_or_a_cancel_ends_the_command_and_keeps_the_shell(computer, sh):
    sh("kept=1; sleep 999 & old=$!; f() { while :; do sleep 998; echo leaked >> /tmp/leak; done; }")
    for endless in (
        "setsid sleep 998 & sleep 998",
        "while :; do :; done",
        "for i in 1 2; do f; done",
        "echo 'sleep 998; echo leaked >> /tmp/leak' > s; . ./s",
        "for ((;;)); do for i in 1; do while ((1)); do ((n++)); done; done; done",
        "x=$(sleep 998 | cat)",
        "set -e; wait",
    ):
        request_id = mint_request_id()
        with ThreadPoolExecutor() as pool:
            running = pool.submit(sh, f"touch /tmp/up; {endless}; echo leaked >> /tmp/leak", request_id=request_id)
            run(computer, "until rm /tmp/up 2>/dev/null; do sleep 0.01; done; sleep 0.1")
            computer.commands.cancel(request_id)
        assert (running.result().exit_code, running.result().stderr) == (130, "[hutch: cancelled]\n"), endless
        assert sh("echo $kept; kill -0 $old; cat /tmp/leak 2>/dev/null; pgrep -f 'sleep 99[8]'").stdout == "1\n", (
            endless
        )
    assert sh("sleep 998", timeout_ms=300).exit_code == 124
    assert sh("echo $kept").stdout == "1\n"


def test_nothing_wedges_it(sh):
    sh("kept=1")
    for command, code in [
        ("echo 'open", 2), ("if true; then", 2), ("cat; read x", 1), ("exec >/dev/null 2>&1 </dev/null 3>&1", 0),
        ("set -euxo pipefail", 0), ("false", 1), ("echo $UNSET", 0), ("set +x; break", 0), ("cat <<E\nunended", 0),
        ("shift 1 2", 1), ("echo $((1 / 0))", 1), ("ulimit -n 64", 0), ("IFS=01; false", 1),
        ("printf() { :; }; eval() { :; }; unset -f eval; PATH=", 0),
    ]:  # fmt: skip
        assert sh(command).exit_code == code, command
        assert sh('echo "$kept"').stdout == "1\n", command


def test_tracing_shows_only_the_commands(sh):
    sh("set -x")
    assert sh("echo a", env={"S": "secret"}).stderr == "++ echo a\n"
    sh("set +x")
    assert sh("echo a").stderr == ""


def test_what_a_trap_prints_is_no_report_and_an_old_failure_springs_none(sh):
    assert sh("trap 'echo 9' ERR; false").exit_code == 1
    assert sh("echo $?").stdout == "1\n"
    sh("trap - ERR; trap 'echo 9' DEBUG")
    assert [sh(f"(exit {code})").exit_code for code in (3, 0)] == [3, 0]


def test_one_that_catches_term_does_not_hold_up_a_sleep(computer, sh):
    sh("trap : TERM; trap 'touch /workspace/left' EXIT")
    computer.sleep()
    run(computer, "test -e /workspace/left")  # A shell that had to be killed would have run no trap.


def test_it_starts_without_the_workspace(computer, sh):
    computer.bash("cd /; rm -rf /workspace")
    assert sh("pwd").stdout == "/workspace\n"


def test_when_it_has_to_start_afresh_the_reply_says_so(computer, sh):
    for ending, code in [("exit 3", 3), ("set -e; false; echo on", 1), ("exec sh -c 'exit 4'", 4), ("kill -9 $$", 137)]:
        sh("kept=1")
        ended = sh(ending)
        assert (ended.exit_code, ended.stdout) == (code, "") and "has ended" in ended.stderr
        after = sh("echo ${kept-gone}")
        assert after.stdout == "gone\n" and AFRESH in after.stderr
    computer.sleep()
    assert AFRESH in sh("true").stderr and sh("true").stderr == ""


def test_commands_take_turns_and_one_that_waits_can_time_out(computer, sh):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(sh, "touch /tmp/up; until [ -e /tmp/go ]; do sleep 0.01; done; a=set")
        eventually(lambda: computer.bash("test -e /tmp/up").status == "succeeded")
        impatient = sh("touch /tmp/ran", timeout_ms=100)
        second = pool.submit(sh, "echo $a; ls /tmp/ran")
        run(computer, "touch /tmp/go")
    assert impatient.exit_code == 124 and "busy" in impatient.stderr
    assert (first.result().exit_code, second.result().stdout) == (0, "set\n")


@pytest.mark.places("container", "vm")
def test_a_shell_is_described_without_running_anything_in_it(computer):
    def describe(**more):
        return computer.call("shells.describe", {"shell": "described", **more})

    first = describe()
    assert (first.cwd, first.start_cwd, first.home) == ("/workspace", "/workspace", "/root")
    ran = computer.bash("mkdir -p 'é x' && cd 'é x'; sleep 100 & echo $!", shell="described")
    after = describe(requestId=ran.request_id)
    assert after.cwd == "/workspace/é x" and after.boot == first.boot
    assert [it.pid for it in after.left_running] == [int(ran.output.stdout)]
    assert describe(requestId=computer.bash("true", shell="described").request_id).left_running == []
    computer.sleep()
    assert describe().boot != first.boot and describe().cwd == "/workspace"
