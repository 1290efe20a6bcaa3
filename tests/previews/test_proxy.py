"""What passes through a preview, and what is changed on the way."""

import concurrent.futures
import contextlib
import gzip
import hashlib
import http.client
import json
import random
from urllib.parse import quote

import pytest
from hosts import eventually
from previews.visitors import Visitor, exposed_app
from websockets.exceptions import InvalidStatus

from hutch.contract import MAX_PREVIEW_CONNECTIONS


@pytest.fixture(scope="module")
def app(host):
    with host.client.computer() as computer:
        yield computer, exposed_app(computer)


@pytest.fixture
def visitor(app):
    return app[1]


def raw(response):
    return f"/raw?{quote(response)}"


def test_the_app_sees_a_local_request_with_its_target_and_headers_unchanged(visitor):
    target = "/echo/a%2Fb/../%7e//c?x=%20+y&x=%ff"
    sent = {"Origin": visitor.origin, "Referer": f"{visitor.url}p?q", "Cookie": "a=" + "b" * 20_000}
    hidden = {"X-Forwarded-Host": "example.com", "Connection": "X-Hop", "X-Hop": "1", "Keep-Alive": "5"}
    seen = visitor.json(target, headers=sent | hidden | {"Authorization": "Basic abc"})
    assert seen["path"] == target
    assert seen["headers"] == {
        "Host": "localhost:3000", "Origin": "http://localhost:3000", "Referer": "http://localhost:3000/p?q",
        "Cookie": sent["Cookie"], "Authorization": "Basic abc", "Accept-Encoding": "identity",
    }  # fmt: skip


def test_another_origin_stays_for_the_app_to_refuse(visitor):
    for origin in ("http://example.com", f"{visitor.origin}.example.com", "null"):
        assert visitor.get(headers={"Origin": origin}).status == 403
    with pytest.raises(InvalidStatus, match="403"):
        visitor.websocket("http://example.com")


@pytest.mark.parametrize(
    ("location", "shown"),
    [
        ("http://localhost:3000/home?a#b", "{origin}/home?a#b"),
        ("http://[::1]:3000", "{origin}"),
        ("//127.0.0.1:3000//example.com", "{origin}//example.com"),
        ("http://localhost:30001/", None),
        ("http://localhost:3000.example.com/", None),
        ("https://example.com/?next=http://localhost:3000/", None),
        ("../home", None),
    ],
)
def test_a_redirect_to_the_app_itself_stays_in_the_preview(visitor, location, shown):
    response = visitor.get(f"/redirect?{quote(location)}")
    assert (response.status, response.headers["Location"]) == (302, (shown or location).format(origin=visitor.origin))


def test_cookies_stay_with_their_preview_and_links_do_not_give_it_away(visitor):
    cookies = "Set-Cookie: a=1; Domain=localhost; HttpOnly\r\nSet-Cookie: domain=2\r\n"
    headers = visitor.get(raw(f"HTTP/1.0 200 OK\r\n{cookies}\r\n")).headers
    assert headers.get_all("Set-Cookie") == ["a=1; HttpOnly", "domain=2"]
    assert headers["Referrer-Policy"] == "same-origin"
    assert visitor.get(raw("HTTP/1.0 200 OK\r\nreferrer-policy: origin\r\n\r\n")).headers["Referrer-Policy"] == "origin"


@pytest.mark.parametrize(
    ("response", "status", "body"),
    [
        ("HTTP/1.0 200 OK\r\n\r\nto the end", 200, b"to the end"),
        ("HTTP/1.1 200\nContent-Length: 2\n\nhi", 200, b"hi"),
        ("HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 418 Tea\r\nContent-Length: 1\r\n\r\nxy", 418, b"x"),
        (
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1;a\r\nx\r\n2\r\nyz\r\n0\r\nT: 1\r\n\r\n",
            200,
            b"xyz",
        ),
        ("HTTP/1.1 200 OK\r\nContent-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n", 200, b"x"),
        ("HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n", 304, b""),
    ],
)
def test_every_framing_of_a_response_arrives_and_gains_no_type(visitor, response, status, body):
    got = visitor.get(raw(response))
    assert (got.status, got.data, got.headers["Content-Type"]) == (status, body, None)


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ("", "closed the connection"),
        ("SSH-2.0-x\r\n\r\n", "did not answer in HTTP"),
        ("HTTP/1.1 200 OK\r\nA: b\rC: d\r\n\r\n", "malformed header"),
        ("HTTP/2.0 200 OK\r\n\r\n", "did not answer in HTTP"),
        ("HTTP/1.1 099 Low\r\n\r\n", "did not answer in HTTP"),
        ("HTTP/1.1 200 OK\r\nA: \x1b\r\n\r\n", "malformed header"),
        ("HTTP/1.1 200 OK\r\nno colon\r\n\r\n", "malformed header"),
        ("HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip\r\n\r\n", "how long"),
        ("HTTP/1.1 100 Continue\r\n\r\n" * 16, "only interim"),
        ("HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab", "how long"),
        ("HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n", "how long"),
        ("HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\n\r\n", "unasked"),
    ],
)
def test_a_malformed_response_is_a_page_that_says_so(visitor, response, cause):
    got = visitor.get(raw(response))
    assert got.status == 502 and cause in got.data.decode()


@pytest.mark.parametrize("rest", ["Content-Length: 9\r\n\r\nabc", "Transfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n"])
def test_a_response_that_breaks_off_is_not_passed_on_as_whole(visitor, rest):
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        visitor.get(raw(f"HTTP/1.1 200 OK\r\n{rest}"))


def test_head_keeps_the_length_and_an_old_client_gets_its_end(visitor):
    assert visitor.get("/home", "HEAD").headers["Content-Length"] == "4"
    unframed = raw("HTTP/1.0 200 OK\r\n\r\nx")
    with visitor.send(f"GET {unframed} HTTP/1.0", "Connection: keep-alive\r\n\r\n") as old:
        assert old.makefile("rb").read().endswith(b"\r\n\r\nx")


def test_request_bodies_arrive_byte_for_byte(visitor):
    body = gzip.compress(random.Random(0).randbytes(3_000_000), 1)
    digest = hashlib.sha256(body).hexdigest()
    assert visitor.json("/echo", "PUT", body, {"Content-Encoding": "gzip"})["sha256"] == digest
    assert visitor.json("/echo", "PUT", iter([body[:5], body[5:]]))["sha256"] == digest
    for size in (0, 1, 65_536):
        assert visitor.json("/echo", "PUT", body[:size])["sha256"] == hashlib.sha256(body[:size]).hexdigest()
    with visitor.send("PUT /echo HTTP/1.1", "Expect: 100-continue\r\nContent-Length: 1\r\n\r\n") as stream:
        assert stream.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        stream.sendall(b"x")
        assert stream.recv(12) == b"HTTP/1.1 200"


def test_a_request_that_breaks_off_is_not_passed_on_as_whole(visitor):
    before = visitor.json("/counts")
    with visitor.send("POST /echo HTTP/1.1", "Transfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n"):
        eventually(lambda: visitor.json("/counts")["posts"] == before["posts"] + 1)
    visitor.get("/echo", "POST")
    assert visitor.json("/counts")["whole_posts"] == before["whole_posts"] + 1


def test_a_response_streams_and_a_visitor_who_leaves_is_noticed(visitor):
    with visitor.open("/events") as events:
        assert events.readline() == b"first\n"
        visitor.get("/release")
        assert events.read() == b"second\n"
    with visitor.send("GET /wait HTTP/1.1"):
        eventually(lambda: visitor.json("/counts")["waiting"] == 1)
    eventually(lambda: visitor.json("/counts")["waiting"] == 0)


def test_a_visitor_who_does_not_read_holds_up_only_the_app_s_write(app):
    computer, visitor = app
    with visitor.open("/blocks?100000") as stalled:
        stalled.read(1)
        sent = [-1]
        eventually(lambda: sent.append(visitor.json("/counts")["sent"]) or sent[-5:] == sent[-1:] * 5)
        assert sent[-1] < 64 * 1024 * 1024
        assert computer.bash("echo fine").output.stdout == "fine\n"


def test_connections_are_reused_and_one_that_the_app_closed_costs_no_request(visitor):
    eventually(lambda: visitor.json("/echo")["connection"] == visitor.json("/echo")["connection"])
    for method in ("GET", "POST"):
        visitor.get(raw("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"))  # It says keep-alive, and closes.
        assert visitor.get("/echo", method).status == 200


def test_requests_at_once_each_get_their_own_response(visitor):
    paths = [f"/echo/{n}" for n in range(100)]
    with concurrent.futures.ThreadPoolExecutor(25) as threads:
        assert [seen["path"] for seen in threads.map(visitor.json, paths)] == paths


def test_a_websocket_carries_large_messages_and_its_close_code(visitor):
    message = random.Random(0).randbytes(5_000_000)
    with visitor.websocket() as websocket:
        assert websocket.recv(60) == "hello"
        websocket.send(message)
        assert websocket.recv(60) == message
        websocket.close(4321, "bye")
        assert (websocket.close_code, websocket.close_reason) == (4321, "bye")


def test_a_preview_s_origin_never_reaches_the_api(host, app):
    computer, visitor = app
    owner = {"Authorization": f"Bearer {host.token}"}
    for name in (visitor.host, visitor.host.upper(), visitor.host.replace(":", ".:")):
        assert visitor.json("/v1/computers", headers={"Host": name, **owner})["path"] == "/v1/computers"
    for name in (f"unknown.localhost:{host.port}", f"a.{visitor.host}", ".localhost"):
        response = visitor.get("/healthz", headers={"Host": name, **owner})
        assert response.status == 404 and b"no such preview" in response.data
    with visitor.send(f"GET http://127.0.0.1:{host.port}/healthz HTTP/1.1", "Connection: close\r\n\r\n") as stream:
        assert json.loads(stream.makefile("rb").read().partition(b"\r\n\r\n")[2])["path"] == "/healthz"
    assert host.http("GET", "/v1/computers", headers={"Origin": visitor.origin})[0] == 403
    assert Visitor(computer.ports.preview(3000)).host != visitor.host


def test_connections_past_the_limit_are_refused_until_one_closes(app):
    computer, visitor = app
    with contextlib.ExitStack() as stack:
        for _ in range(MAX_PREVIEW_CONNECTIONS):
            stack.enter_context(visitor.send("GET /wait HTTP/1.1"))
        assert computer.bash("true").status == "succeeded"
        stack.enter_context(visitor.send("GET /wait HTTP/1.1"))
        eventually(lambda: visitor.get().status == 503)
    eventually(lambda: visitor.get().status == 200)


@pytest.mark.parametrize("name", [b"caf\xe9", "café".encode()])
@pytest.mark.parametrize("framing", [b"Content-Length: 2\r\n", b""])
def test_a_header_that_is_not_ascii_keeps_its_bytes_both_ways(visitor, name, framing):
    got = visitor.get(raw(b"HTTP/1.1 200 %b\r\nName: %b\r\n%b\r\nhi" % (name, name, framing)))
    spelled = name.decode("latin-1")
    assert (got.reason, got.headers["Name"], got.data) == (spelled, spelled, b"hi")
    assert visitor.json("/echo", headers={"Name": name})["headers"]["Name"] == spelled


def test_a_header_that_a_responses_connection_names_stays_behind(visitor):
    got = visitor.get(raw("HTTP/1.1 200 OK\r\nConnection: X-Hop, close\r\nX-Hop: 1\r\nX-End: 2\r\n\r\n"))
    assert (got.headers["X-Hop"], got.headers["X-End"]) == (None, "2")
