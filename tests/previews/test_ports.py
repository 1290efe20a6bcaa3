"""Admitting ports, and how long a preview lasts."""

import concurrent.futures
import json
import re
import time

import pytest
from hosts import Host, eventually, run
from previews.visitors import APP, Visitor, exposed_app
from websockets.exceptions import ConnectionClosed, InvalidHandshake

import hutch
from hutch import contract


def assert_cut(websocket):
    with pytest.raises(ConnectionClosed):
        list(iter(lambda: websocket.recv(60), None))


def test_the_operations_have_the_contract_s_shapes_and_do_not_wake_the_computer(host, computer):
    def call(operation, **body):
        return host.http("POST", f"/v1/computers/{computer.name}/ports.{operation}", body)

    assert call("preview", port=3000)[1]["error"]["code"] == "not_found"
    for port in (3000, 1, 3000):
        assert call("expose", port=port) == (200, {"port": port, "exposed": True})
    assert call("list") == (200, {"ports": [1, 3000]})
    preview = call("preview", port=3000, ttlMs=60_000)[1]
    assert preview.keys() == {"previewUrl", "expiresAt"}
    assert re.fullmatch(rf"http://[a-z2-7]{{32}}\.localhost:{host.port}/", preview["previewUrl"])
    assert 0 < preview["expiresAt"] - time.time() * 1000 <= 60_000
    assert preview["previewUrl"][7:39].encode() not in b"".join(path.read_bytes() for path in host.home.glob("ledger*"))
    assert [call("remove", port=3000)[1]["removed"] for _ in range(2)] == [True, False]
    assert [call("expose", port=port)[0] for port in (0, 65536, "80", 8080, 7681)] == [400, 400, 400, 403, 403]
    assert call("preview", port=8080)[1]["error"]["code"] == "port_reserved"
    assert call("preview", port=1, ttlMs=contract.MAX_PREVIEW_TTL_MS + 1)[0] == 400
    assert computer.info().state == "asleep"


def test_the_limits_on_ports_and_previews_hold_for_requests_at_once(computer):
    def admitted(call, port):
        try:
            return bool(call(port))
        except contract.ComputerPortLimitError:
            return False

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(admitted, [computer.ports.expose] * 70, range(3000, 3070))) == 64
        port = computer.ports.list().ports[0]
        assert computer.ports.expose(port).exposed
        made = threads.map(admitted, [computer.ports.preview] * 1030, [port] * 1030)
        assert sum(made) == contract.MAX_PREVIEWS
    computer.ports.remove(port)
    computer.ports.expose(4000)
    assert computer.ports.preview(4000)


def test_a_page_says_what_is_missing_and_reloads_itself(computer):
    computer.ports.expose(3000)
    visitor = Visitor(computer.ports.preview(3000))
    assert b"asleep" in visitor.get().data
    computer.wake()
    page = visitor.get(headers={"Accept": "text/html"})
    assert (page.status, page.headers.get_content_type()) == (502, "text/html")
    assert b"Nothing is listening on port 3000 yet" in page.data and b'http-equiv="refresh"' in page.data
    assert visitor.get("/", "POST", b"x" * 3_000_000).data.startswith(b"Nothing is listening")
    exposed_app(computer)
    assert visitor.get("/home").data == b"home"


def test_removing_a_port_revokes_its_previews_for_good_and_cuts_them_off(computer):
    visitor = exposed_app(computer)
    with visitor.websocket() as websocket, visitor.send("GET /wait HTTP/1.1") as waiting:
        eventually(lambda: visitor.json("/counts")["waiting"])
        computer.ports.remove(3000)
        assert_cut(websocket)
        assert waiting.recv(100) == b""
    computer.ports.expose(3000)
    assert visitor.get().status == 404
    eventually(lambda: Visitor(computer.ports.preview(3000)).json("/counts")["waiting"] == 0)


def test_expiry_cuts_off_that_preview_and_no_other(computer):
    def entered_in_time():
        preview = computer.ports.preview(3000, ttl_ms=3000)
        try:
            return Visitor(preview), Visitor(preview).websocket()
        except (InvalidHandshake, ConnectionClosed, ConnectionError):
            assert preview.expires_at <= time.time() * 1000

    lasting = exposed_app(computer)
    with lasting.websocket() as kept:
        brief, websocket = eventually(entered_in_time)
        with websocket:
            assert_cut(websocket)
        eventually(lambda: brief.get().status == 404)
        kept.send("still here")
        assert [kept.recv(60), kept.recv(60)] == ["hello", "still here"]


def test_a_preview_ends_with_the_token_that_made_it(host, computer):
    exposed_app(computer)
    token = host.client.tokens.create("previewer", computers=[computer.name], ttl_ms=600_000)
    with hutch.connect(host.url, token.token) as limited:
        preview = limited.get(computer.name).ports.preview(3000)
    assert preview.expires_at == token.expires_at
    with Visitor(preview).websocket() as websocket:
        host.client.tokens.revoke("previewer")
        assert_cut(websocket)
    assert Visitor(preview).get().status == 404


def test_a_preview_ends_with_its_computer_and_does_not_pass_to_a_namesake(client):
    visitor = exposed_app(client.computer("namesake"))
    with visitor.websocket() as websocket:
        client.get("namesake").delete()
        assert_cut(websocket)
    assert client.computer("namesake").ports.list().ports == []
    assert visitor.get().status == 404
    client.get("namesake").delete()


def test_a_process_admits_its_port_while_it_runs_and_its_preview_waits_for_the_next(computer):
    computer.files.write("app.py", APP)
    # The server outlives its process here, so it is Hutch that closes the connection.
    command = "python3 app.py 127.0.0.1 3000 >/dev/null 2>&1 & until [ -e stop ]; do sleep 0.05; done"
    process = computer.processes.start(command, port=3000)
    assert computer.ports.list().ports == [3000]
    visitor = Visitor(computer.ports.preview(3000))
    eventually(lambda: visitor.get().status == 200)
    with visitor.websocket() as websocket:
        run(computer, "touch stop")
        assert_cut(websocket)
    assert computer.processes.get(process.id).state == "exited"
    assert computer.ports.list().ports == []
    assert visitor.get().status == 503
    computer.processes.start("sleep 600", port=3000)
    assert visitor.get().status == 200


def test_an_open_websocket_keeps_a_computer_awake_until_it_closes(client):
    with client.computer(idle_seconds=2) as computer, client.computer(idle_seconds=3) as clock:
        meanwhile = computer.processes.start("sleep 600")  # A sleep before the WebSocket is open would end the app.
        with exposed_app(computer).websocket():
            computer.processes.kill(meanwhile.id)
            clock.wake()
            eventually(lambda: clock.info().state == "asleep")
            assert computer.info().state == "awake"
        eventually(lambda: computer.info().state == "asleep")


def test_a_preview_lasts_across_a_crash_of_the_host_and_follows_its_settings():
    with Host("--preview-domain", "preview.example.com", "--reserved-ports", "4000") as host:
        computer = host.client.computer("web")
        visitor = exposed_app(computer)
        assert ".preview.example.com:" in visitor.url
        assert computer.ports.expose(8080).exposed
        with pytest.raises(contract.ComputerPortReservedError):
            computer.ports.expose(4000)
        with visitor.websocket() as websocket:
            host.restart()
            assert_cut(websocket)
        assert visitor.get("/home").data == b"home"
        behind_tls = visitor.get("/redirect?http://localhost:3000/", headers={"X-Forwarded-Proto": "https"})
        assert behind_tls.headers["Location"] == f"https://{visitor.host}/"
        with visitor.websocket() as websocket:
            host.kill_guest("web")
            assert_cut(websocket)
        assert visitor.get().status == 502


def test_an_embedded_host_without_an_address_says_what_it_needs(folder):
    with hutch.Host(folder / "home") as host:
        ports = host.computer("web").ports
        ports.expose(3000)
        with pytest.raises(contract.ConflictError, match="listen"):
            ports.preview(3000)


def test_the_command_line_exposes_lists_and_removes(host, computer):
    made = json.loads(host.cli("preview", computer.name, 3000, "--ttl", 60, "--json").stdout)
    assert made["expiresAt"] <= time.time() * 1000 + 60_000
    assert re.fullmatch(r"http://\w+\.localhost:\d+/\n", host.cli("preview", computer.name, 3001).stdout)
    assert host.cli("preview", computer.name, 3000, "--remove").stdout == "removed\n"
    assert host.cli("preview", computer.name).stdout == "3001\n"
    refused = host.cli("preview", computer.name, 8080)
    assert refused.returncode == 1 and "reserved" in refused.stderr
