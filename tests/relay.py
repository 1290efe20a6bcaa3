"""A TCP relay to a loopback port, which loses replies and cuts connections when told to."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, port):
        self.port = port
        self.drop_replies = 0
        """This many of the next replies are swallowed, and their connections closed."""
        self.cut_after = None
        """Once this many more bytes of replies have passed, that connection is closed."""
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._open = set()
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def cut(self):
        for end in list(self._open):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, near):
        with contextlib.suppress(OSError), near, socket.create_connection(("127.0.0.1", self.port)) as far:
            self._open |= {near, far}
            requests = threading.Thread(target=self._pump, args=(near, far, False), daemon=True)
            requests.start()
            self._pump(far, near, True)
            requests.join()
            self._open -= {near, far}

    def _pump(self, source, sink, replies):
        with contextlib.suppress(OSError):
            while data := source.recv(65_536):
                if replies and self.drop_replies:
                    self.drop_replies -= 1
                    break
                sink.sendall(data)
                if replies and self.cut_after is not None:
                    self.cut_after -= len(data)
                    if self.cut_after <= 0:
                        self.cut_after = None
                        break
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
