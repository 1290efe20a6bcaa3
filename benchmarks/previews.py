"""What a preview adds to a request, what it and the proxy take from throughput, and how soon a terminal echoes a key.

The baselines are the same server outside any Computer, and a pseudo-terminal of this process. The client is a bare
socket, so that its own cost hides nothing.
"""

import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tty
from urllib.parse import urlsplit

from measure import QUICK, medians, report, running_host

BODY_MIB = 8 if QUICK else 256
SERVER = """
import socket, sys, threading

def serve(connection):
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while request := connection.recv(65536):
        size = int(request.split()[1][1:])
        head = b"HTTP/1.1 200 OK\\r\\nContent-Type: text/plain\\r\\nContent-Length: %d\\r\\n\\r\\n" % size
        connection.sendall(head + BLOCK[:size])
        for _ in range(1, size // len(BLOCK)):
            connection.sendall(BLOCK)

BLOCK = bytes(1 << 20)
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print(listener.getsockname()[1], flush=True)
while True:
    threading.Thread(target=serve, args=[listener.accept()[0]]).start()
"""
FETCH = """
import socket, sys, time
stream, left, room = socket.create_connection((sys.argv[1], sys.argv[2])), int(sys.argv[3]), bytearray(1 << 20)
began = time.perf_counter()
stream.sendall(b"GET /%d HTTP/1.1" % left)
while left > 0:
    left -= stream.recv_into(room) or sys.exit("cut off")
print(time.perf_counter() - began)
"""
ECHO = "stty raw -echo; echo ready; exec cat"


def fetch(stream, host, method, size):
    """A work that asks for `size` bytes on a connection that is kept alive."""
    rest = "Content-Length: 100\r\n\r\n" + "x" * 100 if method == "POST" else "\r\n"
    request, room = f"{method} /{size} HTTP/1.1\r\nHost: {host}\r\n{rest}".encode(), bytearray(1 << 20)

    def work():
        stream.sendall(request)
        head, _, body = stream.recv(65536).partition(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), (head, body)
        left = size - len(body)
        while left:
            count = stream.recv_into(room)
            assert count
            left -= count

    return work


def dial(port):
    stream = socket.create_connection(("127.0.0.1", port))
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return stream


@contextlib.contextmanager
def outside(*argv, **options):
    with subprocess.Popen(argv, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def serve(computer):
    """Start SERVER, and return the parts of its preview's URL."""
    computer.files.write("server.py", SERVER)
    server = computer.processes.start("python3 server.py 3000", port=3000)
    computer.processes.wait(server.id, port=3000)
    return urlsplit(computer.ports.preview(3000).preview_url)


def previews(computer):
    url = serve(computer)
    with (
        outside(sys.executable, "-c", SERVER, "0", stdout=subprocess.PIPE) as plain,
        dial(int(plain.stdout.readline())) as direct,
        dial(url.port) as previewed,
    ):

        def both(rounds, method, size):
            return medians(rounds, *[fetch(stream, url.netloc, method, size) for stream in (previewed, direct)])

        for method in ("GET", "POST"):
            ours, theirs = both(3000, method, 1024)
            figure = f"{(ours - theirs) * 1000:.2f} ms added ({ours * 1000:.2f} ms; direct {theirs * 1000:.2f} ms)"
            report(
                f"a {method} with a reply of 1 KiB, through a preview",
                figure,
                "under 1 ms added",
                ours - theirs < 0.001,
            )
        ours, theirs = both(5, "GET", BODY_MIB << 20)
        figure = f"{BODY_MIB / ours:.0f} MiB/s, {theirs / ours:.2f} x direct ({BODY_MIB / theirs:.0f} MiB/s)"
        report("a download through a preview", figure, "0.4 x", theirs / ours >= 0.4)


def proxied(client):
    with outside(sys.executable, "-c", SERVER, "0", stdout=subprocess.PIPE) as plain:
        port, size = plain.stdout.readline().decode().strip(), str(BODY_MIB << 20)
        with client.computer(network={"allow": [f"127.0.0.1:{port}"]}) as computer:
            computer.files.write("fetch.py", FETCH)
            inside = f"python3 fetch.py host.hutch.internal {port} {size}"
            direct = [sys.executable, "-c", FETCH, "127.0.0.1", port, size]
            times = [
                (float(computer.bash(inside, timeout_ms=120_000).output.stdout), float(subprocess.check_output(direct)))
                for _ in range(1 if QUICK else 5)
            ]
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    figure = f"{BODY_MIB / ours:.0f} MiB/s, {theirs / ours:.2f} x direct ({BODY_MIB / theirs:.0f} MiB/s)"
    report("a download through the proxy, by plain TCP", figure, "0.4 x", theirs / ours >= 0.4)


def terminals(computer):
    master, slave = os.openpty()
    tty.setraw(slave)
    with (
        outside("cat", stdin=slave, stdout=slave),
        computer.terminals.attach(computer.terminals.open(ECHO).id) as viewer,
    ):
        while not viewer.read().endswith(b"\n"):
            pass

        def through_hutch():
            viewer.write(b"x")
            assert viewer.read() == b"x"

        def directly():
            os.write(master, b"x")
            assert os.read(master, 1) == b"x"

        ours, theirs = medians(3000, through_hutch, directly)
    figure = f"{ours * 1000:.2f} ms (a direct pseudo-terminal: {theirs * 1000:.2f} ms)"
    report("a key's echo by a program, through the SDK", figure, "under 2 ms", ours < 0.002)


if __name__ == "__main__":
    with running_host() as client, client.computer() as computer:
        previews(computer)
        proxied(client)
        terminals(computer)
