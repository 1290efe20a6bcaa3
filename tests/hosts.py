"""Real hosts for tests: each is a `hutch serve` process on a home of its own."""

import contextlib
import http.client
import json
import os
import select
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import unprivileged
from needs import needs

import hutch
from hutch import _linux

_reserved = []


def eventually(condition, seconds=30):
    """Wait until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def descendants(pid):
    children = []
    with contextlib.suppress(OSError):  # It may end at any moment, and so may a thread.
        for task in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                children += map(int, Path(f"/proc/{pid}/task/{task}/children").read_text().split())
    return [found for child in children for found in (child, *descendants(child))]


def run(computer, command, **options):
    """The stdout of a command that must succeed."""
    result = computer.bash(command, **{"timeout_ms": 60_000, **options})
    assert result.status == "succeeded", result
    return result.output.stdout


@contextlib.contextmanager
def scratch():
    """A temporary folder on a real disk that any user can reach."""
    folder = Path(tempfile.mkdtemp(prefix="hutch-test-", dir="/var/tmp"))
    folder.chmod(0o755)
    try:
        yield folder
    finally:
        subprocess.run(["sh", "-c", 'rm -rf "$0" 2>/dev/null || { chmod -R u+rwX "$0"; rm -rf "$0"; }', folder])


def plain_environment():
    """Without the variables that would send a test to another host or through a proxy."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("HUTCH_") and not name.lower().endswith("_proxy")
    }


def denying(**errors):
    """A prefix under which each of these system calls fails so. With no `clone3`, no guest can be forked."""
    script = f"""
import errno, os, pyseccomp, sys
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
for name, error in {errors}.items():
    rules.add_rule(pyseccomp.ERRNO(getattr(errno, error)), name)
rules.load()
os.execvp(sys.argv[1], sys.argv[1:])
"""
    return [sys.executable, "-c", script]


class Host:
    """As a context manager it is started, and at the end its Computers are put to sleep and its folder is removed.

    `folder` is scratch space that belongs to the host's user. `prefix` goes before every command that it starts.
    """

    def __init__(self, *arguments, ordinary_user=False, env=None, prefix=(), home=None):
        needs("bwrap")
        self._stack = contextlib.ExitStack()
        self._while_down = self._stack.enter_context(contextlib.ExitStack())
        self.folder = self._stack.enter_context(scratch())
        self.home = Path(home or self.folder / "home")
        self.arguments = arguments
        self.prefix = [*prefix, *(unprivileged.prefix() if ordinary_user else [])]
        self.env = plain_environment() | {"HUTCH_HOME": str(self.home), "HOME": str(self.folder)} | (env or {})
        self.process = None
        self.log = self.folder / "serve.log"
        if ordinary_user:
            unprivileged.give(self.folder)
        self.client = hutch.connect(home=self.home, retry_seconds=60, start=False)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *_):
        with self._stack:
            self.stop()
            assert "Traceback" not in self.log.read_text(), self.log.read_text()

    def unstarted(self):
        """A context manager for its folder alone."""
        return self._stack

    def command(self, *arguments):
        return [*self.prefix, sys.executable, "-m", "hutch", *map(str, arguments)]

    def cli(self, *arguments, input=b"", env=None, **options):
        """Run `hutch` as the host's user. Its output comes back as text."""
        options = {"capture_output": True, "timeout": 150, "cwd": self.folder, **options}
        data = input.encode() if isinstance(input, str) else input
        done = subprocess.run(self.command(*arguments), input=data, env=self.env | (env or {}), **options)
        done.stdout, done.stderr = [
            (text or b"").decode(errors="surrogateescape") for text in (done.stdout, done.stderr)
        ]
        return done

    def start(self):
        with self.log.open("ab") as log:
            earlier = log.tell()
            self.process = subprocess.Popen(
                self.command("serve", *self.arguments), env=self.env, cwd="/", stdin=subprocess.DEVNULL, stdout=log,
                stderr=log, start_new_session=True,
            )  # fmt: skip

        def said():
            return self.log.read_bytes()[earlier:].decode()

        eventually(lambda: "Serving" in said() or self.process.poll() is not None, 90)
        self._while_down.close()
        assert self.process.poll() is None, said()
        self.url = next(line for line in said().splitlines() if "Serving" in line).split()[-1]
        self.port = int(self.url.rpartition(":")[2])
        self.token = self.env.get("HUTCH_TOKEN") or (self.home / "token").read_text().strip()
        self.client.info()  # A client that has had an answer waits for a restart.

    def kill(self, number=signal.SIGKILL):
        self.process.send_signal(number)
        self.process.wait(30)
        with contextlib.suppress(OSError):  # It will want its port back.
            self._while_down.enter_context(_reserve(self.port))

    def restart(self):
        self.kill()
        self.start()

    def stop(self):
        if self.process.poll() is not None:
            self.start()
        try:
            self.client.stop()
            self.process.wait(30)
        finally:
            self.process.kill()
            self.client.close()

    def query(self, sql, *parameters):
        """Rows of the ledger, as they are on disk."""
        with contextlib.closing(sqlite3.connect(f"file:{self.home}/ledger.db?mode=ro", uri=True)) as db:
            return db.execute(sql, parameters).fetchall()

    def guest_pids(self, name):
        """The processes of this machine that are a Computer's guests."""
        rows = self.query("SELECT identity FROM guests JOIN computers ON id = computer WHERE name = ?", name)
        return [int(known["process"].split("/")[1]) for (text,) in rows if "process" in (known := json.loads(text))]

    def kill_guest(self, name):
        (pid,) = self.guest_pids(name)
        with open(_linux.pidfd_open(pid)) as ended:
            os.kill(pid, signal.SIGKILL)
            select.select([ended], [], [], 30)  # Until then, a command could still be sent to it.

    def http(self, method, path, body=None, headers=None, token=None):
        """A request on TCP. Returns the status and the reply's JSON, or its bytes."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            token = self.token if token is None else token
            headers = ({"Authorization": f"Bearer {token}"} if token else {}) | (headers or {})
            connection.request(method, path, json.dumps(body) if isinstance(body, dict | list) else body, headers)
            response = connection.getresponse()
            data = response.read()
            is_json = response.headers.get_content_type() == "application/json"
            return response.status, json.loads(data) if is_json else data


def _reserve(port):
    """While this is open the system gives the port to nobody, but a server that sets SO_REUSEADDR can listen on it."""
    with contextlib.ExitStack() as on_error:
        reserved = on_error.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", port))
        on_error.pop_all()
    return reserved


def free_port():
    _reserved.append(reserved := _reserve(0))
    return reserved.getsockname()[1]
