"""A web server on loopback that notes what it is asked. It also acts as another proxy, which never dials out."""

import contextlib
import http.server
import threading


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.requests.append((self.command, self.path, self.headers))
        page = self.server.pages.get(self.path.partition("?")[0])
        if callable(page):
            page(self)
        else:
            self.answer(404 if page is None else 200, page or b"")

    def do_TRACE(self):
        self.answer(200, str(self.headers).encode())

    def do_HEAD(self):
        self.answer(200, b"")

    def do_POST(self):
        self.server.requests.append((self.command, self.path, self.headers))
        if callable(page := self.server.pages.get(self.path)):
            page(self)
        else:
            self.answer(200, self.rfile.read(int(self.headers["Content-Length"])))

    def do_CONNECT(self):
        """The tunnel leads back here."""
        self.server.requests.append((self.command, self.path, self.headers))
        self.send_response(200 if self.path in self.server.pages else 407)
        self.end_headers()

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Type": "text/html"} | (headers or {})).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(pages, tls=None):
    """`pages` gives bytes, or a function of the handler, for each path."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.pages, server.requests = pages, []
        server.authority = f"127.0.0.1:{server.server_port}"
        server.url = f"{'https' if tls else 'http'}://{server.authority}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def raw(request):
    """A command that sends bytes to the proxy and prints the answer. It needs nothing but bash."""
    return f"exec 3<>/dev/tcp/127.0.0.1/${{http_proxy##*:}} && printf '{request}' >&3 && cat <&3"


def get(url):
    return raw(rf"GET {url} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")


def plain_get(port, host="host.hutch.internal"):
    """A command that asks for a page over plain TCP, with no variables. It needs nothing but bash."""
    # cat sends it in one write. After a reset, bash's second write would end it with SIGPIPE and no message.
    ask = r'cat <<< "$(printf "GET / HTTP/1.0\r\n\r")" >&3'
    return f"env -i bash -c 'exec 3<>/dev/tcp/{host}/{port} && {ask} && cat <&3'"
