import socket
import stat

import jsonschema
import pytest
from hosts import Host, free_port

from hutch.contract import MAX_REQUEST_BYTES


def code(reply):
    return reply[0], reply[1]["error"]["code"]


def test_tcp_needs_the_token_and_listens_on_loopback(host):
    assert host.url.startswith("http://127.0.0.1:")
    assert host.http("GET", "/healthz", token="")[0] == 200
    for token in ("", "wrong", host.token[:-1], "é"):
        for path in ("/v1/computers", "/openapi.json", "/nothing"):
            assert code(host.http("GET", path, token=token)) == (401, "unauthorized")
    assert code(host.http("GET", "/v1/computers", headers={"Origin": "http://example.com"})) == (403, "forbidden")
    modes = [stat.S_IMODE((host.home / name).stat().st_mode) for name in (".", "token", "host.sock")]
    assert modes == [0o700, 0o600, 0o600]


def test_a_given_address_token_and_reserved_ports():
    port = free_port()
    with Host("--listen", f"127.0.0.1:{port}", "--reserved-ports", "99", env={"HUTCH_TOKEN": "given"}) as host:
        assert (host.port, host.token, (host.home / "token").exists()) == (port, "given", False)
        remote = {"HUTCH_URL": host.url, "HUTCH_HOME": str(host.folder / "unused")}
        assert host.cli("run", "-c", "dev", "cat", input="piped", env=remote).stdout == "piped"
        assert host.http("POST", "/v1/computers/dev/ports.expose", {"port": 8080})[0] == 200
        assert code(host.http("POST", "/v1/computers/dev/ports.expose", {"port": 99})) == (403, "port_reserved")


def test_the_life_of_a_computer(host):
    path, plan = "/v1/computers/by-http", {"labels": {"a": "b"}, "idleSeconds": 600}
    assert host.http("PUT", path, plan) == host.http("PUT", path, {"labels": {"a": "b"}}) == host.http("GET", path)
    assert code(host.http("PUT", path, {})) == (409, "plan_conflict")
    assert [one["name"] for one in host.http("GET", "/v1/computers?label=a%3Db")[1]["computers"]] == ["by-http"]
    status, reply = host.http("POST", f"{path}/bash", {"command": "echo hi"})
    output = {"status": "completed", "exitCode": 0, "stdout": "hi\n", "stderr": "", "truncated": False}
    assert (status, reply) == (200, {"requestId": reply["requestId"], "status": "succeeded", "output": output})
    assert host.http("POST", f"{path}/sleep")[1]["state"] == "asleep"
    assert host.http("DELETE", path)[0] == 200
    assert code(host.http("GET", path)) == code(host.http("DELETE", path)) == (404, "computer_not_found")


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({}, "command"),
        ({"command": 1}, "command"),
        ({"command": "a" * 16_385}, "command"),
        ({"command": "a\0"}, "command"),
        ({"command": "true", "env": {}}, "env"),
        ({"command": "true", "stdin": ""}, "stdin"),
        ({"command": "true", "budget": {}}, "budget"),
        ({"command": "true", "cwd": "relative"}, "cwd"),
        ({"command": "true", "timeoutMs": True}, "timeoutMs"),
        ({"command": "true", "timeoutMs": 10**30}, "timeoutMs"),
        ({"command": "true", "backend": "container\n"}, "backend"),
        (b'{"command": "\\ud800"}', ""),
        (b'{"command": "\xff"}', ""),
        (b'{"command": ', ""),
        (b"[]", "object"),
        pytest.param(b'{"command":' + b"[" * 10**6, "command", id="deep"),
        pytest.param(b" " * (MAX_REQUEST_BYTES + 1), "larger", id="huge"),
    ],
)
def test_a_malformed_request_names_its_fault(host, computer, body, named):
    reply = host.http("POST", f"/v1/computers/{computer.name}/bash", body)
    assert code(reply) == (400, "invalid_request") and named in reply[1]["error"]["message"]
    assert computer.commands.list().commands == []


def test_wrong_routes_and_names(host, computer):
    assert code(host.http("POST", f"/v1/computers/{computer.name}/nothing", {})) == (404, "not_found")
    assert host.http("GET", f"/v1/computers/{computer.name}/bash")[0] == 405
    for name in ("Upper", "-a", "a" * 64, "a%0A", "%2e%2e", ""):
        assert code(host.http("PUT", f"/v1/computers/{name}", {})) == (400, "invalid_request")
    for query in ("path=/workspace/%ff", "path=/workspace/a&path=/workspace/b"):
        reply = host.http("POST", f"/v1/computers/{computer.name}/files.writeBytes?{query}", b"a")
        assert code(reply) == (400, "invalid_request")
    too_long = {"path": "/workspace/a", "content": "é" * 65_537}
    assert code(host.http("POST", f"/v1/computers/{computer.name}/files.write", too_long)) == (413, "file_too_large")


def test_bytes_that_are_not_http_leave_the_host_up(host):
    heads = (b"\x16\x03\x01\xff" * 99, b"GET /" + b"a" * 10**5, b"POST /healthz HTTP/1.1\r\nContent-Length: -1\r\n\r\n")
    for data in heads:
        with socket.create_connection(("127.0.0.1", host.port), 30) as stream:
            stream.sendall(data)
            assert stream.recv(100).split()[1] == b"400"
    assert host.http("GET", "/healthz")[0] == 200


def test_replies_match_the_openapi_document(host, computer):
    document = host.http("GET", "/openapi.json")[1]
    for operation, body in {
        "bash": {"command": "yes | head -99999"},
        "commands.list": {},
        "processes.start": {"command": "true"},
    }.items():
        entry = document["paths"][f"/v1/computers/{{name}}/{operation}"]["post"]
        reply = host.http("POST", f"/v1/computers/{computer.name}/{operation}", body)[1]
        for part, value in ((entry["requestBody"], body), (entry["responses"]["200"], reply)):
            schema = part["content"]["application/json"]["schema"] | {"components": document["components"]}
            jsonschema.validate(value, schema)
    assert {"id", "name", "kind", "description", "parameters", "output"} == host.http("GET", "/v1/capabilities")[1][
        0
    ].keys()
