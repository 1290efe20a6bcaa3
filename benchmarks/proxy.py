"""What a secret adds to a request from a Computer.

The baseline is the same request to a port of the same server that has no secret, whose TLS is passed on unread. The
server is on loopback and answers at once, so no network's delay hides the cost. The clients run in the Computer.
"""

import contextlib
import http.server
import json
import os
import threading
from pathlib import Path

from measure import QUICK, ratio, running_host, scratch

from hutch.host.network.authority import Authorities
from hutch.host.network.route import HOST_NAME

BLOCK = os.urandom(1 << 20)
BODY_MIB = 1 if QUICK else 32
CLIENT = """
import http.client, json, os, ssl, statistics, subprocess, sys, time

host, rounds, size, *ports = sys.argv[1], *map(int, sys.argv[2:])
context, headers = ssl.create_default_context(), {"Authorization": "Bearer " + os.environ["KEY"]}

def connect(port):
    connection = http.client.HTTPSConnection(os.environ["https_proxy"].removeprefix("http://"), context=context)
    connection.set_tunnel(host, port)
    return connection

def ask(connection, size=1024):
    connection.request("GET", f"/{size}", headers=headers)
    reply = connection.getresponse()
    while reply.read(1 << 20):
        pass
    assert reply.headers["X-Swapped"] == str(connection is kept[ports[0]] or connection is fresh[ports[0]])

def anew(port):
    fresh[port] = connect(port)
    ask(fresh[port])
    fresh[port].close()

def curl(port):
    argv = ["curl", "-fsS", "-H", "Authorization: " + headers["Authorization"], f"https://{host}:{port}/1024"]
    subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)

def medians(rounds, work):
    times = {port: [] for port in ports}
    for port in ports * (rounds + 1):
        began = time.perf_counter()
        work(port)
        times[port].append(time.perf_counter() - began)
    return [statistics.median(times[port][1:]) for port in ports]

kept, fresh = {port: connect(port) for port in ports}, dict.fromkeys(ports)
print(json.dumps([
    medians(rounds, curl), medians(rounds * 5, anew), medians(rounds * 30, lambda port: ask(kept[port])),
    medians(3, lambda port: ask(kept[port], size)),
]))
"""


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, -1

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", size := int(self.path[1:]))
        self.send_header("X-Swapped", "hutch_secret_" not in self.headers["Authorization"])
        self.end_headers()
        for start in range(0, size, len(BLOCK)):
            self.wfile.write(BLOCK[: size - start])

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(context):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        server.handle_error = lambda *_: None  # A client may leave with no goodbye.
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def main(folder):
    authority = Authorities(Path(folder)).for_host([HOST_NAME])
    os.environ["SSL_CERT_FILE"] = str(authority.certificate_file())
    context = authority.context(HOST_NAME)
    with running_host() as client, serving(context) as opened, serving(context) as unread:
        client.secrets.set("KEY", f"made-up-{os.urandom(20).hex()}", hosts=[f"{HOST_NAME}:{opened}"])
        allow = [f"127.0.0.1:{port}" for port in (opened, unread)]
        with client.computer(secrets=["KEY"], network={"allow": allow}) as computer:
            computer.files.write("client.py", CLIENT)
            computer.files.write_bytes("server.pem", authority.certificate())
            done = computer.bash(
                "cat $SSL_CERT_FILE server.pem > both.pem; export SSL_CERT_FILE=both.pem CURL_CA_BUNDLE=both.pem; "
                f"python3 client.py {HOST_NAME} {1 if QUICK else 11} {BODY_MIB << 20} {opened} {unread}",
                timeout_ms=120_000,
            )
    assert done.status == "succeeded", done
    works = "a run of curl", "a request on a new connection", "a request on an open one", f"{BODY_MIB} MiB down"
    for what, (ours, theirs) in zip(works, json.loads(done.output.stdout), strict=True):
        ratio(f"{what}, with a secret", ours, "the plain tunnel", theirs, within=1.5)


if __name__ == "__main__":
    with scratch() as folder:
        main(folder)
