"""`user` and `sudo`, with real users and with faked ones, on the `host` image, on Debian and on a VM."""

import pytest
import unprivileged
from hosts import eventually, run
from images import samples
from local.attached import Attached
from previews.visitors import read_until
from vm import cached

from hutch.contract import BackendUnavailableError, InvalidRequestError, RequestConflictError, mint_request_id

_WHO = 'echo "$(id -un) $(id -gn) $USER $LOGNAME $HOME"'
_ADA = "ada ada ada ada /home/ada\n"


@pytest.fixture(scope="module", params=["real-host", "real-debian", "faked-host", "faked-debian", "real-vm"])
def place(request):
    """A client, and the keys of a plan."""
    kind, _, where = request.param.partition("-")
    host = request.getfixturevalue(
        "host" if where == "vm" else "subordinate_host" if kind == "real" else "ordinary_host"
    )
    if where == "vm":
        cached.install(host)
        yield host.client, {"backends": [cached.BACKEND]}
    elif where == "debian":
        host.client.images.import_(samples.debian(), name="with-users")
        yield host.client, {"image": "with-users"}
        host.client.images.delete("with-users")
    else:
        yield host.client, {}


@pytest.fixture(scope="module")
def computer(place):
    with place[0].computer(**place[1], user="ada", sudo=True) as made:
        yield made


def fails(computer, command, **options):
    output = computer.bash(command, timeout_ms=60_000, **options).output
    return output.exit_code, output.stderr


def test_the_plans_user_is_made_and_is_the_default(computer):
    assert run(computer, f"{_WHO}; touch ~/mine made; stat -c %U ~/mine made .") == _ADA + "ada\n" * 3
    assert run(computer, "echo out > /dev/stdout; cat /dev/stdin", stdin="in") == "out\nin"
    assert run(computer, "id -un; echo $HOME", user="root") == "root\n/root\n"
    assert run(computer, "id -un", user=65534) == "nobody\n"
    assert run(computer, "id -u; id -g", user="4321:root") == "4321\n0\n"
    assert fails(computer, "true", user="nemo") == (
        126,
        "[hutch: cannot start the command: The Computer has no user nemo. Add one, or make it the plan's `user`.]\n",
    )
    run(computer, "echo extra:x:4000:ada >> /etc/group", user="root")
    assert run(computer, "id -Gn") == "ada extra\n"


def test_a_long_output_is_kept_where_its_user_can_read_it(computer):
    printed = run(computer, "seq 30000")
    (path,) = {word.rstrip("].") for word in printed.split() if word.startswith("/tmp/hutch-output/")}
    assert run(computer, f"tail -n 1 {path}") == "30000\n"


def test_processes_terminals_and_named_shells_have_users(computer):
    for user, name in ((None, "ada"), ("nobody", "nobody")):
        process = computer.processes.start("id -un", user=user)
        eventually(lambda: computer.processes.logs(process.id).text == f"{name}\n")  # noqa: B023
        with computer.terminals.attach(computer.terminals.open("id -un; stat -c %U $(tty)", user=user).id) as viewer:
            assert b"".join(viewer).decode().split() == [name, name]
    assert run(computer, f"{_WHO}; cat", shell="kept", stdin="in") == _ADA + "in"
    assert "runs as another user" in fails(computer, "true", shell="kept", user="root")[1]
    with pytest.raises(InvalidRequestError, match="no user nemo"):
        computer.terminals.open(user="nemo")


def test_cells_and_restarted_processes_run_as_their_user(place):
    with place[0].computer(**place[1], user="ada") as computer:
        for user, name in [(None, "ada"), ("nobody", "nobody")]:
            assert computer.code.run("id -un", "bash", name, user=user).stdout == f"{name}\n"
            if computer.bash("command -v python3").output.stdout:
                cell = computer.code.run("import os; os.system('id -un')", context=name, user=user, timeout_ms=120_000)
                assert cell.stdout == f"{name}\n", cell
            process = computer.processes.start("id -un; exit 1", restart="always", user=user)
            for _ in range(2):
                computer.wake()
                eventually(lambda: computer.processes.logs(process.id).text.count(f"{name}\n") > 1)  # noqa: B023
                assert "root" not in computer.processes.logs(process.id).text
                computer.sleep()


def test_files_belong_to_the_user_that_made_them(computer, folder):
    files = computer.files
    (folder / "inner").mkdir()
    (folder / "inner/sent").write_text("sent")
    files.write("own/written", "one")
    files.edit("own/written", "one", "two")
    files.mkdir("own/made")
    files.patch("--- /dev/null\n+++ b/own/new/patched\n@@ -0,0 +1 @@\n+two\n")
    files.upload(folder, "own/uploaded")
    files.write_bytes("own/large", bytes(3 << 20))
    files.as_user("root").edit("own/written", "two", "two two")
    assert set(run(computer, "find own -exec stat -c %U:%G {} +").split()) == {"ada:ada"}
    assert len(files.grep("own", "two").matches) == 2
    files.as_user(65534).write("/tmp/nobodys", "")
    assert run(computer, "stat -c %U /tmp/nobodys") == "nobody\n"
    with pytest.raises(InvalidRequestError, match="no user nemo"):
        files.as_user("nemo").read("own/written")


def test_a_real_user_is_denied_what_is_roots(computer):
    if computer.info().users == "faked":
        pytest.skip("faked users are denied nothing")
    files = computer.files
    run(computer, "mkdir closed; echo hidden > closed/file; chmod 700 closed; echo kept > roots", user="root")
    for attempt in (
        lambda: files.read("closed/file"),
        lambda: files.read_lines("closed/file"),
        lambda: files.read_all("closed/file"),
        lambda: files.list("closed"),
        lambda: files.write("/etc/new", ""),
        lambda: files.write("roots", "replaced"),
        lambda: files.edit("roots", "kept", "edited"),
        lambda: files.remove("/etc/passwd"),
        lambda: files.mkdir("/etc/folder"),
    ):
        with pytest.raises(InvalidRequestError, match="permission denied"):
            attempt()
    assert not files.grep(".", "hidden").matches
    assert files.as_user("root").read("roots").content == "kept\n"
    assert fails(computer, "cat closed/file")[0] == 1
    assert run(computer, "grep -E '^Cap(Prm|Eff|Amb)' /proc/self/status | cut -f2 | uniq") == "0" * 16 + "\n"


def test_sudo_takes_its_usual_flags(computer):
    script = r"""
        export KEPT=kept; cd /tmp
        sudo sh -c 'echo $(id -un) $HOME $SUDO_USER $PWD ${KEPT-dropped}'
        sudo -nHE -u nobody SET=set -- sh -c 'echo $(id -un) $KEPT $SET'
        sudo --user=#65534 --group root --preserve-env=KEPT -D / sh -c 'echo $(id -u) $(id -g) $KEPT $PWD'
        sudo -i echo '$PWD' 'a  b'
        echo piped | sudo -S tee /etc/by-sudo
        sudo -v && sudo sh -c 'exit 7' || echo $?
    """
    expected = ["root /root ada /tmp dropped", "nobody kept set", "65534 0 kept /", "/root a  b", "piped", "7"]
    assert run(computer, script).splitlines() == expected
    assert fails(computer, "sudo missing") == (1, "sudo: missing: command not found\n")
    assert fails(computer, "sudo id", user="nobody") == (
        1,
        "sudo: nobody may not use sudo. Only the plan's user may.\n",
    )


def test_sudo_passes_signals_on_and_ends_with_its_job(computer):
    trapping = "sudo sh -c 'trap \"exit 9\" TERM; touch /tmp/trapping; while :; do sleep 0.1; done'"
    assert fails(computer, f"{trapping} & until [ -e /tmp/trapping ]; do sleep 0.1; done; kill $!; wait $!")[0] == 9
    process = computer.processes.start("sudo sh -c 'trap \"\" TERM; echo $$; exec sleep 600'")
    pid = int(eventually(lambda: computer.processes.logs(process.id).text))
    computer.processes.kill(process.id)
    assert fails(computer, f"test -e /proc/{pid}")[0] == 1


def test_sudo_gives_a_shell_a_terminal_of_its_own(computer):
    terminal = computer.terminals.open("sudo PS1='ready> ' bash --norc; echo left=$? $(id -un)", columns=91, rows=17)
    with computer.terminals.attach(terminal.id) as viewer:
        read_until(viewer, b"ready> ")
        viewer.write("echo $(id -un) $(stty size) > /dev/tty\r")
        read_until(viewer, b"root 17 91")
        viewer.write("sh -c 'trap \"stty size\" WINCH; echo $((6*7)); while :; do sleep 0.1; done'\r")
        read_until(viewer, rb"42\r\n")
        viewer.resize(120, 40)
        read_until(viewer, rb"40 120\r\n")
        viewer.write("\x03")
        read_until(viewer, b"ready> ")
        viewer.write("exit\r")
        read_until(viewer, rb"left=130 ada\r\n")


def test_a_fork_keeps_the_user_and_its_services_and_without_sudo_has_no_way_to_root(computer):
    computer.processes.start("id -un > /tmp/service; sleep 600", user="nobody", restart="wake")
    run(computer, "touch ~/lasts; mkdir -p tree/inner")
    with computer.snapshots.fork(sudo=False) as fork:
        assert run(fork, f"{_WHO}; touch ~/new new; stat -c %U ~/lasts") == _ADA + "ada\n"
        assert run(fork, "perl -e 'rename q(tree), q(moved) or die $!' && stat -c %U moved/inner") == "ada\n"
        eventually(lambda: run(fork, "cat /tmp/service; true") == "nobody\n")
        assert fails(fork, "sudo -n true")[0] != 0
        assert "hutch-sudo" not in run(fork, "cat /proc/net/unix")


def test_root_writes_no_output_through_a_users_link(subordinate_host):
    with subordinate_host.client.computer(user="ada") as computer:
        run(computer, "ln -s /root /tmp/hutch-output; seq 30000")
        assert run(computer, "ls /root", user="root") == ""


def test_a_real_users_programs_see_the_computers_limits(subordinate_host):
    with subordinate_host.client.computer(user="ada", limits={"memory_mib": 256}) as computer:
        assert run(computer, "echo $(( $(getconf _PHYS_PAGES) * $(getconf PAGESIZE) >> 20 ))") == "256\n"


def test_a_lent_folder_keeps_its_owner(subordinate_host):
    (lent := subordinate_host.folder / "lent").mkdir()
    unprivileged.give(lent)
    with subordinate_host.client.computer(user="ada", mounts=[{"source": lent, "target": "/workspace"}]) as computer:
        assert run(computer, "id -un") == "ada\n"
    assert lent.stat().st_uid == unprivileged.UID


def test_the_plans_user_is_not_given_what_a_link_leads_to(subordinate_host):
    with subordinate_host.client.computer(user="ada") as computer:
        run(computer, "chmod 777 /home", user="root")
        run(computer, "rmdir ~; ln -s /etc ~")
        computer.sleep()
        assert run(computer, "stat -c %U /etc") == "root\n"


def test_a_workspace_that_is_roots_link_is_given_to_the_user_and_worked_in(subordinate_host):
    with subordinate_host.client.computer(user="ada") as computer:
        run(
            computer,
            "mkdir -p /closed/app; chmod 700 /closed; rmdir /workspace; ln -s closed/app /workspace",
            user="root",
            cwd="/",
        )
        computer.sleep()
        assert run(computer, "touch new; stat -c %U . new") == "ada\nada\n"


def test_a_real_user_starts_in_no_folder_that_it_cannot_reach(subordinate_host):
    with subordinate_host.client.computer(user="ada", sudo=True) as computer:
        run(computer, "mkdir -p /closed/open; touch /closed/open/file; chmod 700 /closed", user="root")
        run(computer, "ln -s /closed/open link")
        for cwd in ("/closed/open", "/workspace/link"):
            code, said = fails(computer, "ls", cwd=cwd)
            assert code == 126 and "Permission denied" in said
        assert run(computer, "sudo -u nobody ls", cwd="/closed/open", user="root") == "file\n"


def test_the_user_is_part_of_a_request(client):
    with client.computer() as computer:
        request_id = mint_request_id()
        assert run(computer, "id -un", user="nobody", request_id=request_id) == "nobody\n"
        with pytest.raises(RequestConflictError):
            computer.bash("id -un", timeout_ms=60_000, request_id=request_id)
        computer.processes.start("true", request_id="one", user="nobody")
        with pytest.raises(RequestConflictError):
            computer.processes.start("true", request_id="one")
        with pytest.raises(InvalidRequestError, match="a user's name or number"):
            computer.bash("true", user="a\nroot::0:0")


def test_the_command_line_and_http_name_users(host):
    assert host.cli("run", "--user", "1234", "--sudo", "id -un; sudo id -un").stdout == "user1234\nroot\n"
    with host.client.computer() as computer:
        name = computer.name
        assert host.cli("run", "-c", name, "-u", "nobody", "id -un").stdout == "nobody\n"
        assert host.cli("cp", "-u", "nobody", "/etc/passwd", f"{name}:/tmp/sent").returncode == 0
        asked = {"command": "stat -c %U /tmp/sent", "user": "nobody", "timeoutMs": 60_000}
        assert host.http("POST", f"/v1/computers/{name}/bash", asked)[1]["output"]["stdout"] == "nobody\n"


def test_an_attached_machine_refuses_a_user(host):
    with host.client.computer(user="ada") as computer, Attached(host, computer) as attached:
        with pytest.raises(BackendUnavailableError, match="only one user"):
            attached.run("true")
        attached.run("echo there > synced", user="root")
        assert run(computer, "stat -c %U synced") == "ada\n"
