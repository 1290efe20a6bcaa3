"""A machine that attaches to a test's own host and plays its guest from a script."""

import contextlib
import hashlib
import json
import os
import threading

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from hutch.backends.local import messages
from hutch.channel import payloads
from hutch.channel.frames import Channel

EXITED = {"ended": True, "drained": True, "exitCode": 0, "reason": "exit", "totals": [0, 0], "kept": [0, 0]}


def file(content):
    return b"f644 %d %b" % (len(content), hashlib.sha256(content).hexdigest().encode())


class Scripted:
    """Left alone, it is a guest with an empty workspace whose commands succeed. A test replaces some of its `acts`."""

    def __init__(self, host, computer, **acts):
        self._key, self._acts = os.urandom(32).hex(), acts
        self.id = messages.backend_id(self._key)
        self.stopped = threading.Event()
        """The host has ordered the guest that it started to be ended."""
        self.ran = False
        self._url = (
            f"ws://127.0.0.1:{host.port}/v1/computers/{computer.name}/backends.attach"
            f"?createdAt={computer.info().created_at}"
        )
        self._headers = {"Authorization": f"Bearer {host.token}"}

    def dial(self):
        return connect(self._url, additional_headers=self._headers, proxy=None, max_queue=None)

    def hello(self, version=messages.VERSION):
        return messages.Hello(version, self._key, "0", "scripted", "/nowhere", True, False).text()

    def __enter__(self):
        self._stack = contextlib.ExitStack()
        self._socket = self._stack.enter_context(self.dial())
        self._socket.send(self.hello())
        assert json.loads(self._socket.recv(30))["say"] == "welcome"
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stack.close()
        self._thread.join(30)

    def _serve(self):
        with contextlib.suppress(ConnectionClosed):
            for message in self._socket:
                if isinstance(message, bytes):
                    for frame in self.channel.feed(message[4:]):
                        self._hear(frame)
                elif isinstance(order := messages.FROM_HOST.decode(message), messages.Order):
                    if order.do != "stop":
                        self._number, self.channel = order.number, Channel(None)
                    elif order.boot:
                        self.stopped.set()
                    self._socket.send(messages.Answer(order.number, "done", boot="b007").text())

    def _hear(self, frame):
        if frame.kind == "handshake":
            self._acts.get("handshake", lambda self: self.write(self.channel.handshake({})))(self)
        elif frame.kind == "request":
            self._names = frame.operation, frame.operation_kind
            action = json.loads(payloads.split(frame.payload)[0])["do"].partition(".")[2]
            self._acts.get(action, getattr(Scripted, action, Scripted.result))(self)
        elif frame.payload[:1] == payloads.CREDIT and "credit" in self._acts:
            self._acts["credit"](self)

    def write(self, data):
        self._socket.send(self._number.to_bytes(4) + data)

    def frame(self, kind, payload):
        return self.channel.message(kind, *self._names, payload)

    def piece(self, data):
        self.write(self.frame("chunk", payloads.DATA + data))

    def result(self, **header):
        self.write(self.frame("result", json.dumps(header).encode() + b"\n"))

    def scan(self, listing=b""):
        if listing:
            self.piece(listing)
        self.result(token="t", whole=True, staged={})

    def start(self):
        self.ran = True
        self.result(**EXITED, files=[None, None])

    def survey(self):
        self.result(running=[])
