"""A web server to preview: `python3 app.py ADDRESS PORT`. It runs inside a Computer.

Like a development server, it accepts only a localhost Host and Origin. Port 0 takes a free one, which it prints.
"""

import base64
import hashlib
import http.server
import json
import socket
import sys
import threading
import urllib.parse

released = threading.Event()
counts = {"waiting": 0, "posts": 0, "whole_posts": 0}
BLOCK = bytes(range(256)) * 256


class App(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, body=b"", status=200, *headers):
        self.send_response(status)
        for name, value in (*headers, ("Content-Length", len(body))):
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        own = f"localhost:{self.server.server_address[1]}"
        if self.headers["Host"] != own or self.headers.get("Origin", f"http://{own}") != f"http://{own}":
            return self.reply(b"blocked", 403)
        path, _, query = self.path.partition("?")
        pages = {"/": b'<script src="/static/a.js"></script>', "/static/a.js": b"// a", "/home": b"home"}
        if path in pages:
            return self.reply(pages[path], 200, ("Content-Type", "text/html"))
        return getattr(self, path.split("/")[1], self.echo)(urllib.parse.unquote_to_bytes(query))

    do_HEAD = do_POST = do_PUT = do_GET

    def echo(self, _):
        counts["posts"] += self.command == "POST"
        digest = hashlib.sha256()
        if self.headers["Transfer-Encoding"]:
            while size := int(self.rfile.readline(), 16):
                digest.update(self.rfile.read(size + 2)[:-2])
            self.rfile.readline()
        else:
            digest.update(self.rfile.read(int(self.headers["Content-Length"] or 0)))
        counts["whole_posts"] += self.command == "POST"
        seen = {"path": self.path, "headers": dict(self.headers), "sha256": digest.hexdigest()}
        self.reply(json.dumps({**seen, "connection": self.client_address[1]}).encode())

    def redirect(self, location):
        self.reply(b"", 302, ("Location", location.decode()))

    def raw(self, response):
        self.wfile.write(response)
        self.close_connection = True

    def blocks(self, count):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (int(count) * len(BLOCK)))
        counts["sent"] = 0
        for _ in range(int(count)):
            self.wfile.write(BLOCK)
            counts["sent"] += len(BLOCK)

    def events(self, _):
        released.clear()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n6\r\nfirst\n\r\n")
        released.wait()
        self.wfile.write(b"7\r\nsecond\n\r\n0\r\n\r\n")

    def release(self, _):
        released.set()
        self.reply()

    def wait(self, _):
        counts["waiting"] += 1
        try:
            self.rfile.read(1)
        finally:
            counts["waiting"] -= 1
            self.close_connection = True

    def counts(self, _):
        self.reply(json.dumps(counts).encode())

    def socket(self, _):
        """A WebSocket that sends each frame back."""
        proof = hashlib.sha1(f"{self.headers['Sec-WebSocket-Key']}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode())
        accept = base64.b64encode(proof.digest())
        self.wfile.write(
            b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Protocol: echo\r\nSec-WebSocket-Accept: %b\r\n\r\n\x81\x05hello" % accept
        )
        self.close_connection = True
        while head := self.rfile.read(2):
            extended = self.rfile.read({126: 2, 127: 8}.get(head[1] & 127, 0))
            size = int.from_bytes(extended, "big") if extended else head[1] & 127
            mask = int.from_bytes((self.rfile.read(4) * (size // 4 + 1))[:size], "big")
            data = (int.from_bytes(self.rfile.read(size), "big") ^ mask).to_bytes(size, "big")
            self.wfile.write(bytes([head[0], head[1] & 127]) + extended + data)
            if head[0] & 15 == 8:
                return


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, *_):
        """Visitors hang up on purpose."""


if __name__ == "__main__":
    Server.address_family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
    server = Server((sys.argv[1], int(sys.argv[2])), App)
    print(server.server_address[1], flush=True)
    server.serve_forever()
