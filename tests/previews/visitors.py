"""Visiting previews and viewing terminals."""

import contextlib
import http.client
import json
import re
import socket
from pathlib import Path
from urllib.parse import urlsplit

from hosts import eventually, run
from websockets.sync.client import connect

APP = Path(__file__).with_name("app.py").read_text()


class Visitor:
    """Connects to loopback with the preview's name as Host, as a browser does."""

    def __init__(self, preview):
        self.url = preview.preview_url
        self.host, self.port = urlsplit(self.url).netloc, urlsplit(self.url).port
        self.origin = self.url.rstrip("/")

    @contextlib.contextmanager
    def open(self, path="/", method="GET", body=None, headers=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, path, body, {"Host": self.host, **(headers or {})})
            with connection.getresponse() as response:
                yield response

    def get(self, *arguments, **options):
        """The response, with its body as `data`."""
        with self.open(*arguments, **options) as response:
            response.data = response.read()
            return response

    def json(self, *arguments, **options):
        return json.loads(self.get(*arguments, **options).data)

    def send(self, line, rest="\r\n"):
        """A socket on which a request has been started by hand."""
        stream = socket.create_connection(("127.0.0.1", self.port), 60)
        stream.sendall(f"{line}\r\nHost: {self.host}\r\n{rest}".encode())
        return stream

    def websocket(self, origin=None):
        stream = socket.create_connection(("127.0.0.1", self.port))
        options = {"origin": origin or self.origin, "subprotocols": ["echo"], "open_timeout": 60, "max_size": None}
        return connect(f"ws://{self.host}/socket", sock=stream, **options)


def exposed_app(computer, **options):
    """A visitor of app.py, which runs in the background on port 3000 of a Computer that has its own network."""
    computer.files.write("app.py", APP)
    run(computer, "python3 app.py 127.0.0.1 3000 >/dev/null 2>&1 &")
    computer.ports.expose(3000)
    visitor = Visitor(computer.ports.preview(3000, **options))
    eventually(lambda: visitor.get().status == 200)
    return visitor


def read_until(viewer, pattern):
    """All output up to the read in which `pattern` is found."""
    seen, data = bytearray(), b""
    while not re.search(pattern, seen[-len(data) - 1000 :]):
        try:
            data = viewer.read(timeout_ms=60_000)
        except TimeoutError:
            data = b""
        assert data, f"no {pattern!r} in {seen[-2000:]!r}"
        seen += data
    return bytes(seen)
