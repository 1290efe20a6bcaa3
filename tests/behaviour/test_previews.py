import hashlib
import random

import pytest
from hosts import eventually, free_port, run
from needs import lacking
from previews.visitors import APP, Visitor
from websockets.exceptions import ConnectionClosed

_ADDRESSES = {
    "local": ("127.0.0.1", "::1"),  # It shares this machine's network, where a test listens on loopback only.
    "vm": ("::1",),  # An emulated Python is slow to start, and this address is tried after the other.
}


def test_servers_on_any_loopback_address_preview_with_no_change(place, computer):
    computer.files.write("app.py", APP)
    body = random.Random(0).randbytes(1_500_000)  # More than the channel's window.
    for address in _ADDRESSES.get(place.name, ("127.0.0.1", "0.0.0.0", "::1")):
        if address == "::1" and "lo" not in run(computer, "cat /proc/net/if_inet6 || true"):
            lacking("this place has no IPv6 loopback")
        port = free_port()
        server = computer.processes.start(f"python3 app.py {address} {port}", port=port)
        visitor = Visitor(computer.ports.preview(port))
        eventually(lambda: visitor.get().status == 200, 90)  # noqa: B023

        assert visitor.get("/static/a.js").data == b"// a"
        assert visitor.get(visitor.get("/redirect?/home").headers["Location"]).data == b"home"
        assert visitor.json("/echo", "POST", body)["sha256"] == hashlib.sha256(body).hexdigest()
        assert visitor.get("/blocks?24").data == bytes(range(256)) * 256 * 24
        with visitor.websocket() as websocket:
            assert (websocket.subprotocol, websocket.recv(60)) == ("echo", "hello")
            websocket.send("é")
            assert websocket.recv(60) == "é"
            computer.processes.kill(server.id)
            with pytest.raises(ConnectionClosed):
                websocket.recv(60)
