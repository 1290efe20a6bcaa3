"""A real `hutch attach` process for tests, and a connection that a test can cut."""

import contextlib
import signal
import socket
import subprocess
import threading
import uuid

from hosts import eventually


class Attached:
    """As a context manager it is started, and at the end it is told to detach.

    It shares the host's home unless `env` says otherwise, which spares each one the building of a guest's runtime.
    """

    def __init__(self, host, computer, *options, folder=None, env=None):
        self.host, self.computer, self.options = host, computer, options
        self.folder = folder or host.folder / f"attached {uuid.uuid4().hex[:8]} é"
        self.env = host.env | (env or {})
        self._log = host.folder / f"attach-{uuid.uuid4().hex[:8]}.log"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        assert "Traceback" not in self.said(), self.said()

    def start(self):
        command = self.host.command("attach", self.computer.name, "--dir", self.folder, *self.options)
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                command, env=self.env, cwd="/", stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, text=True
            )
        with self.process.stdout as printed:
            self.id = printed.readline().strip()
        assert self.id, self.said()

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(60)

    def said(self):
        return self._log.read_text()

    def state(self):
        return next(backend.state for backend in self.computer.backends.list().backends if backend.id == self.id)

    def bash(self, command, **options):
        return self.computer.bash(command, **{"backend": self.id, "timeout_ms": 60_000, **options})

    def run(self, command, **options):
        """The stdout of a command that must succeed with nothing to remark."""
        result = self.bash(command, **options)
        assert (result.status, result.output.stderr) == ("succeeded", ""), result
        return result.output.stdout


class Line:
    """A TCP relay on loopback to a test's own host. `env` sends a client through it."""

    def __init__(self, host):
        self._host = host
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._ends = []
        self.down = False
        self.carried = 0
        """Bytes, in both directions."""
        self.cut_at = None
        """It is cut once, when it has carried this many."""
        self.env = {"HUTCH_URL": f"http://127.0.0.1:{self._listener.getsockname()[1]}", "HUTCH_TOKEN": host.token}

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._ends.append(self._listener)
        self.cut()

    def _accept(self):
        with self._listener, contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._join, args=(near,), daemon=True).start()

    def _join(self, near):
        with near, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._host.port)) as far:
            self._ends += [near, far]
            if not self.down:
                back = threading.Thread(target=self._copy, args=(far, near), daemon=True)
                back.start()
                self._copy(near, far)
                back.join()

    def _copy(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65_536):
                target.sendall(data)
                self.carried += len(data)
                if self.cut_at is not None and self.carried >= self.cut_at:
                    self.cut_at = None
                    self.cut()
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def cut(self):
        ends, self._ends = self._ends, []
        for end in ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def broken(self, attached):
        """For the length of the block, and until the host has noticed each change."""
        self.down = True
        self.cut()
        eventually(lambda: attached.state() == "unreachable")
        try:
            yield
        finally:
            self.down = False
        eventually(lambda: attached.state() != "unreachable")
