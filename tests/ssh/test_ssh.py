"""The real ssh, scp, sftp, rsync and git, against Computers that have no sshd."""

import concurrent.futures
import contextlib
import fcntl
import os
import re
import select
import shlex
import socket
import subprocess
import termios

import pytest
from hosts import eventually, free_port, run
from images import samples
from needs import needs

ECHO = """
import socket, socketserver, sys
class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(self.rfile.read()[::-1])
socketserver.ThreadingTCPServer.request_queue_size = 64
socketserver.ThreadingTCPServer(("0.0.0.0", 8080), Echo).serve_forever()
"""
"""It answers only once it has seen the end of its input."""


class Ssh:
    """A user's configuration for one Computer. Its programs share one connection, whose start is most of their time."""

    def __init__(self, host, computer, folder, *options, env=None):
        needs("ssh", "scp", "sftp")
        self.computer, self.name, self.config = computer, f"{computer.name}.hutch", folder / "config"
        printed = host.cli("ssh-config", *options, computer.name, env=env)
        assert printed.returncode == 0, printed.stderr
        self.config.write_text(f"{printed.stdout}    ControlPath {folder}/%r\n    SendEnv WORD\n")

    def command(self, program, *arguments):
        return [program, "-F", str(self.config), *map(str, arguments)]

    def __call__(self, *arguments, program="ssh", input=b""):
        return subprocess.run(self.command(program, *arguments), input=input, capture_output=True, timeout=120)

    def ok(self, *arguments, **options):
        done = self(*arguments, **options)
        assert (done.returncode, done.stderr) == (0, b""), done.stderr
        return done.stdout

    @contextlib.contextmanager
    def connected(self):
        with subprocess.Popen(self.command("ssh", "-MN", self.name), stderr=subprocess.PIPE) as master:
            try:
                eventually(lambda: master.poll() is not None or not self("-O", "check", self.name).returncode, 90)
                assert master.poll() is None, master.stderr.read()
                yield self
            finally:
                # ssh misses a signal that comes just before it polls, so it is sent until it ends.
                eventually(lambda: master.terminate() or master.poll() is not None)
            assert b"Traceback" not in master.stderr.read()

    def forward(self, *arguments):
        self.ok("-O", "forward", *arguments, self.name)


@pytest.fixture(scope="module")
def ssh(tls_host, tmp_path_factory):
    """By TLS to an unprivileged user's host, with nothing of Hutch's in ssh's environment."""
    token = tls_host.folder / "a 100% token"
    token.write_text(f"\ufeff{tls_host.token}\r\n")
    env = tls_host.remote_env | {"HUTCH_TOKEN": ""}
    with tls_host.client.computer() as computer:
        ssh = Ssh(tls_host, computer, tmp_path_factory.mktemp("s"), "--token-file", token, env=env)
        with ssh.connected() as made:
            yield made


def is_running(computer, pattern):
    return computer.bash(f"pgrep -f '{pattern}'").status == "succeeded"


def test_a_command_has_exact_streams_and_its_exit_code(ssh):
    data = os.urandom(3_000_000)
    done = ssh(ssh.name, "tee /tmp/in; head -c 70000 /tmp/in >&2; exit 42", input=data)
    assert (done.returncode, done.stdout == data, done.stderr == data[:70_000]) == (42, True, True)
    assert ssh.ok("-oSetEnv=WORD=é", ssh.name, 'echo "$WORD $PWD"; tty || :') == "é /root\nnot a tty\n".encode()
    assert ssh(ssh.name, "kill -9 $$").returncode == 137
    assert ssh.ok(ssh.name, "true", input=data) == b""


def test_a_command_ends_when_nobody_reads_it_and_spares_what_it_left_behind(ssh):
    ssh.ok(ssh.name, "nohup sleep 7001 >/dev/null 2>&1 &")
    eventually(lambda: is_running(ssh.computer, "^sleep 7001"))
    piped = f"{shlex.join(ssh.command('ssh', '-n', ssh.name, 'yes unread'))} | head -1"
    assert subprocess.run(piped, shell=True, capture_output=True, timeout=60).stdout == b"unread\n"
    eventually(lambda: not is_running(ssh.computer, "^yes unread"))
    assert is_running(ssh.computer, "^sleep 7001")


class Screen:
    def __init__(self, command):
        self._master, slave = os.openpty()
        self.resize(100, 30)
        self.process = subprocess.Popen(
            command, stdin=slave, stdout=slave, stderr=slave, start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),  # noqa: PLW1509
        )  # fmt: skip
        os.close(slave)

    def resize(self, columns, rows):
        termios.tcsetwinsize(self._master, (rows, columns))

    def answers(self, keys, pattern):
        os.write(self._master, keys.encode())
        seen = b""
        while not re.search(pattern.encode(), seen):
            assert select.select([self._master], [], [], 60)[0], seen
            seen += os.read(self._master, 65_536)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._master)


def test_a_terminal_is_resized_interrupted_and_exits(ssh):
    with contextlib.closing(Screen(ssh.command("ssh", ssh.name))) as screen:
        screen.answers("", r"/workspace\S* $")
        screen.answers("stty size\r", "30 100")
        screen.resize(120, 40)
        screen.answers(
            "until stty size | grep '40 120'; do sleep 0.05; done; sh -c 'echo $((6*7))x; exec cat'\r", "42x"
        )
        screen.answers("\x03", r"/workspace\S* $")
        screen.answers("exit 7\r", "exit")
        assert screen.process.wait(60) == 7
    done = ssh("-tt", "-oSetEnv=WORD=a'b'", ssh.name, "test -t 0 && echo $WORD $PWD; exit 3")
    assert (done.returncode, done.stdout) == (3, b"ab /root\r\n")


def test_a_closed_window_hangs_up_the_shell_and_leaves_tmux(ssh):
    needs("tmux")
    with contextlib.closing(Screen(ssh.command("ssh", ssh.name))) as screen:
        screen.answers("", r"/workspace\S* $")
        screen.answers("tmux new 'echo $((6*7))x; exec sleep 7002'\r", "42x")
        eventually(lambda: is_running(ssh.computer, "^sleep 7002"))
    eventually(lambda: all(it.state == "exited" for it in ssh.computer.terminals.list().terminals))
    assert is_running(ssh.computer, "^sleep 7002")


def tree(folder):
    (folder / "a é").mkdir(parents=True)
    (folder / "a é/big").write_bytes(os.urandom(2_000_000))
    (folder / "empty").touch(0o751)
    for number in range(120):
        (folder / f"{number}").write_text(str(number))
    os.utime(folder / "empty", (1e9, 1e9))
    return folder


def listing(folder):
    files = filter(os.path.isfile, folder.rglob("*"))
    return {it.relative_to(folder): (it.read_bytes(), it.stat().st_mode, int(it.stat().st_mtime)) for it in files}


def test_scp_and_rsync_copy_a_tree_there_and_back(ssh, tmp_path):
    needs("rsync")
    source = tree(tmp_path / "source")
    ssh.ok("-rp", source, f"{ssh.name}:~/copy", program="scp")
    assert run(ssh.computer, "stat -c '%a %Y' ~/copy/empty") == "751 1000000000\n"
    rsync = ["rsync", "-a", "-e", shlex.join(ssh.command("ssh"))]
    subprocess.run([*rsync, f"{ssh.name}:copy/", tmp_path / "one"], check=True)
    subprocess.run([*rsync, f"{tmp_path}/one/", f"{ssh.name}:/workspace/second"], check=True)
    ssh.ok("-rp", f"{ssh.name}:/workspace/second", tmp_path / "two", program="scp")
    assert listing(source) == listing(tmp_path / "one") == listing(tmp_path / "two")
    missing = ssh(f"{ssh.name}:missing", tmp_path, program="scp")
    assert missing.returncode == 1 and b"No such file" in missing.stderr


def test_sftp_changes_files_and_resumes(ssh, tmp_path):
    (tmp_path / "whole").write_text("one two")
    run(ssh.computer, "mkdir s; printf one > s/part; touch s/gone s/old $'s/\\xff'")
    script = f"""
        cd /workspace/s
        reput {tmp_path}/whole part
        rename part old
        ln -s old soft
        ln old hard
        chmod 600 hard
        mkdir made
        mkdir unmade
        rmdir unmade
        rm gone
        df .
        ls -l
    """
    said = ssh.ok("-b", "-", ssh.name, program="sftp", input=script.encode())
    assert re.search(rb"-rw------- +\S+ root +root +7 .* old\n", said) and b"Capacity" in said
    seen = run(ssh.computer, "cd s; ls -b; readlink soft; cat hard")
    assert sorted(seen.split("\n")) == ["\\377", "hard", "made", "old", "old", "one two", "soft"]


def exchange(address, data, greeting=b""):
    with socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET) as stream:
        stream.settimeout(90)
        stream.connect(address)
        if greeting:
            stream.sendall(greeting)
            assert stream.recv(8, socket.MSG_WAITALL)[1] == 0x5A
        stream.sendall(data)
        stream.shutdown(socket.SHUT_WR)
        with stream.makefile("rb") as replies:
            return replies.read()


def test_forwarded_ports_and_socks_lead_into_the_computer(ssh):
    ssh.computer.files.write("echo.py", ECHO)
    run(ssh.computer, "python3 echo.py >/dev/null 2>&1 & until (: </dev/tcp/127.0.0.1/8080); do sleep 0.05; done 2>&-")
    local, socks = ("127.0.0.1", free_port()), ("127.0.0.1", free_port())
    ssh.forward("-L", f"127.0.0.1:{local[1]}:localhost:8080", "-D", f"127.0.0.1:{socks[1]}")
    data = os.urandom(6_000_000)
    assert exchange(local, data) == data[::-1]
    to_8080 = b"\x04\x01\x1f\x90\x7f\0\0\x01\0"  # SOCKS 4.
    with concurrent.futures.ThreadPoolExecutor(20) as pool:
        replies = pool.map(lambda n: exchange(socks, b"%d!" % n, to_8080), range(20))
        assert list(replies) == [(b"%d!" % n)[::-1] for n in range(20)]
    assert ssh.ok("-W", "127.0.0.2:8080", ssh.name, input=data[:900_000]) == data[:900_000][::-1]
    for nowhere in ("localhost:9", "127.0.0.2:9"):
        assert ssh("-W", nowhere, ssh.name).returncode == 255


def test_what_an_editor_does_to_start_its_server(ssh, tmp_path_factory):
    """It feeds a shell a script, reads where the server listens, and connects while the shell goes on."""
    server = (
        "import socket as s; l = s.create_server('/tmp/e', family=s.AF_UNIX); print('up'); l.accept()[0].send(b'hi')"
    )
    with subprocess.Popen(ssh.command("ssh", "-T", ssh.name), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        shell.stdin.write(f'python3 -uc "{server}" &\n'.encode())
        shell.stdin.flush()
        assert shell.stdout.readline() == b"up\n"
        path = str(tmp_path_factory.mktemp("e") / "s")
        ssh.forward("-L", f"{path}:/tmp/e")
        assert exchange(path, b"") == b"hi"
    assert shell.returncode == 0


def test_hutch_ssh_takes_sshs_options_and_serves_git(host, folder):
    needs("ssh", "git")
    with host.client.computer(user="alice") as computer:
        done = host.cli("ssh", "-F/dev/null", f"root@{computer.name}", "-T", "id", "-un")
        assert (done.stdout, done.stderr, done.returncode) == ("root\n", "", 0)
        run(computer, "git init -q ~/r && cd ~/r && id -un > who && git add . && git commit -qm who")
        env = {"GIT_SSH_COMMAND": shlex.join(host.command("ssh", "-F/dev/null")), "GIT_SSH_VARIANT": "ssh"}
        subprocess.run(["git", "clone", "-q", f"{computer.name}:r"], cwd=folder, env=host.env | env, check=True)
        assert (folder / "r/who").read_text() == "alice\n"
        refused = host.cli("ssh", "-F/dev/null", "-l", "bob", computer.name, "true")
        assert refused.returncode != 0 and "no user bob" in refused.stderr
    missing = host.cli("ssh", "nobody-made-this")
    assert missing.returncode == 1 and "nobody-made-this" in missing.stderr


def test_an_image_with_only_busybox_and_a_host_that_is_killed(own_host, tmp_path_factory):
    folder = tmp_path_factory.mktemp("b")
    samples.layout(own_host.folder / "layout", samples.tar(*samples.busybox()))
    own_host.client.images.import_(own_host.folder / "layout", name="box")
    computer = own_host.client.computer("box", image="box")
    ssh = Ssh(own_host, computer, folder)
    ssh.ok(ssh.config, f"{ssh.name}:/workspace/file", program="scp")
    assert computer.files.read("file").content == ssh.config.read_text()
    command = ssh.command("ssh", ssh.name, "cat")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as cat:
        for line, then in ((b"before\n", own_host.restart), (b"after\n", cat.kill)):
            cat.stdin.write(line)
            assert cat.stdout.readline() == line
            then()
    eventually(lambda: computer.commands.list().commands[0].reason == "cancelled")
