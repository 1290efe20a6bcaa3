"""DNS and TCP with no proxy settings, with real programs in real sandboxes. Every server is on loopback."""

import contextlib
import hashlib
import random
import socket
import socketserver
import threading

import pytest
from hosts import Host, eventually, run
from needs import lacking, needs
from network.website import plain_get, serving

import hutch
from hutch.guest.network import resolver
from hutch.host.network import redirect, route
from hutch.host.network.policy import address_of

NAME = route.HOST_NAME


@pytest.fixture
def site():
    with serving({"/": b"hello"}) as running:
        yield running


@contextlib.contextmanager
def listening(talk):
    """Yields the port of a server that calls `talk` with each connection."""

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 256

    with Server(("127.0.0.1", 0), lambda stream, *_: talk(stream)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def allowing(client, port, **plan):
    return client.computer(network={"allow": [f"127.0.0.1:{port}"]}, **plan)


def test_node_fetches_and_resolves(client, site):
    with allowing(client, site.server_port) as computer:
        if not (node := computer.bash("command -v node").output.stdout.strip()):
            lacking("not installed in /usr: nodejs")
        script = f"""
            dns.promises.resolve4('{NAME}').then(([address]) => fetch('http://' + address + ':{site.server_port}'))
            .then(() => fetch('http://{NAME}:{site.server_port}')).then((page) => page.text()).then(console.log)"""
        assert run(computer, f'env -i {node} -e "{script}"') == "hello\n"


def test_ssh_hears_a_server_that_speaks_first(client):
    needs("ssh")

    def talk(stream):
        stream.sendall(b"SSH-2.0-Sample\r\n")
        with stream.makefile("rb") as lines:
            heard.append(lines.readline())

    heard = []
    with listening(talk) as port, allowing(client, port) as computer:
        said = computer.bash(f"env -i ssh -v -p {port} {NAME}", timeout_ms=60_000).output.stderr
    assert "remote software version Sample" in said and heard[0].startswith(b"SSH-2.0-OpenSSH")


def test_much_data_arrives_whole_and_each_direction_ends_by_itself(client):
    def talk(stream):
        with stream.makefile("rb") as sent:
            stream.sendall(sent.read())

    data = random.Random(0).randbytes(5_000_000)
    with listening(talk) as port, allowing(client, port) as computer:
        computer.files.write_bytes("data", data)
        script = f"""import hashlib, socket
stream = socket.create_connection(("{NAME}", {port}))
stream.sendall(open("data", "rb").read())
stream.shutdown(socket.SHUT_WR)
print(hashlib.sha256(stream.makefile("rb").read()).hexdigest())"""
        assert run(computer, f"python3 -c '{script}'").strip() == hashlib.sha256(data).hexdigest()


def test_a_closed_port_is_a_reset_with_its_reason(client):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with allowing(client, port := unused.getsockname()[1]) as computer:
            said = computer.bash(plain_get(port), timeout_ms=60_000).output.stderr
    assert "reset by peer" in said and f"cannot connect to 127.0.0.1:{port} (refused)" in said


def test_the_computers_own_servers_are_not_redirected_and_its_programs_can_change_nothing(client, site):
    needs("busybox")
    with allowing(client, port := site.server_port) as computer:
        run(computer, f"echo inside > index.html; busybox httpd -p {port}")
        for host in ("localhost", "127.0.0.2", redirect.OWN_ADDRESS):
            assert run(computer, plain_get(port, host)).endswith("inside\n")
        assert run(computer, plain_get(port)).endswith("hello")
        assert "not permitted" in computer.bash(f"busybox ip addr del {redirect.OWN_ADDRESS}/32 dev lo").output.stderr
        assert computer.bash(f"{plain_get(redirect.PORT, '127.0.0.1')} | grep .").status == "failed"
        assert computer.network.get().refused == []


def test_an_address_from_before_the_host_was_killed_still_leads_to_its_name(own_host, site):
    computer = allowing(own_host.client, site.server_port, name="kept")
    address = run(computer, f"getent ahostsv4 {NAME}").split()[0]
    own_host.restart()
    assert run(computer, plain_get(site.server_port, address)).endswith("hello")
    assert run(computer, plain_get(site.server_port)).endswith("hello")
    computer.sleep()
    assert run(computer, f"getent ahostsv4 {NAME}").split()[0] == address
    assert "no DNS" not in own_host.log.read_text()


@pytest.fixture
def looked_up(monkeypatch):
    """The names that the host looks up. Its resolver is a stand-in that knows only one, which is on loopback."""

    async def resolve(name):
        names.append(name)
        return [address_of("127.0.0.1")] if name == "db.example.com" else []

    names = []
    monkeypatch.setattr(route, "resolve", resolve)
    return names


def test_only_listed_names_are_looked_up_and_their_addresses_are_judged(looked_up, site, folder):
    needs("bwrap")
    port = site.server_port
    with hutch.Host(folder / "home") as host, host.computer(network={"allow": ["*.example.com"]}) as computer:

        def complaint(name):
            return computer.bash(plain_get(port, name), timeout_ms=60_000).output.stderr

        assert "secret.example.org is not on this Computer's network allow list" in complaint("secret.example.org")
        assert looked_up == []
        assert "Name or service not known" in complaint("missing.example.com")
        assert "resolves to 127.0.0.1, which is a loopback address" in complaint("db.example.com")
        assert site.requests == []
        computer.network.allow(site.authority)
        assert run(computer, plain_get(port, "DB.example.com.")).endswith("hello")
    assert set(looked_up) == {"missing.example.com", "db.example.com"}


def test_names_and_listed_ranges_go_through_the_hosts_own_proxy(looked_up, folder, monkeypatch):
    """With that proxy set, it is all that the host can dial."""
    needs("bwrap")
    with serving({"example.com:22": b"", "192.0.2.7:5432": b"", "/": b"tunnelled"}) as proxy:
        monkeypatch.setenv("https_proxy", proxy.url)
        network = {"allow": ["example.com", "192.0.2.0/28"]}
        with hutch.Host(folder / "home") as host, host.computer(network=network) as computer:
            assert run(computer, plain_get(22, "example.com")).endswith("tunnelled")
            assert run(computer, plain_get(5432, "192.0.2.7")).endswith("tunnelled")
            assert "answered 407" in computer.bash(plain_get(23, "example.com"), timeout_ms=60_000).output.stderr
    tunnels = [path for method, path, _ in proxy.requests if method == "CONNECT"]
    assert tunnels == ["example.com:22", "192.0.2.7:5432", "example.com:23"]


def test_where_the_kernel_refuses_the_proxy_stays_and_doctor_says_so(site, folder, monkeypatch):
    needs("bwrap", "curl")
    monkeypatch.setattr(redirect, "requests", lambda: [(31, b"a netlink protocol that no kernel has")])
    with hutch.Host(folder / "home") as host, allowing(host, site.server_port) as computer:
        assert run(computer, f"curl -sS {site.url}") == "hello"
        assert computer.bash(plain_get(site.server_port)).status == "failed"
        (check,) = [check for check in host.check().checks if check.name == "network"]
        assert not check.works and "only through the HTTP proxy" in check.detail


def test_connections_leave_the_hosts_reserve_of_descriptors_alone_and_wait_their_turn():
    needs("prlimit")
    held, release = [], threading.Event()

    def talk(stream):
        held.append(stream)
        release.wait(120)
        stream.sendall(b"+")

    with listening(talk) as port, Host(prefix=["prlimit", "--nofile=200:200"]) as host:
        computers = [allowing(host.client, port, name=name) for name in ("one", "two")]
        script = f"""import socket
streams = [socket.create_connection(("{NAME}", {port})) for _ in range(110)]
for stream in streams: stream.shutdown(socket.SHUT_WR)
open("opened", "w")
open("answered", "wb").write(b"".join([stream.recv(1) for stream in streams]))"""
        for computer in computers:
            computer.processes.start(f"python3 -c '{script}'")
        eventually(lambda: len(held) > 30 and all(run(one, "ls") for one in computers), 60)
        with host.client.computer() as another:
            assert run(another, "echo works") == "works\n"
        assert len(held) < 100
        release.set()
        eventually(lambda: all(one.bash("cat answered").output.stdout == "+" * 110 for one in computers), 60)


def test_the_name_server_takes_nothing_but_a_whole_question():
    query = b"id\1\0\0\1" + bytes(6) + b"\2Db\7example\3com\0\0\1\0\1"
    assert resolver.question_of(query + b"an EDNS record") == (b"db.example.com", query)
    pointer, too_long = query[:12] + b"\xc0\x0c\0\1\0\1", query[:12] + b"\1a" * 128 + query[-5:]
    for bad in (*(query[:size] for size in range(len(query))), resolver.reply(query, 0), pointer, too_long):
        assert resolver.question_of(bad) is None


def test_names_never_share_an_address_and_the_oldest_are_forgotten(monkeypatch):
    monkeypatch.setattr(resolver, "_names", {})
    names = [b"%d.example.com" % number for number in range(20_000)]
    addresses = [resolver.address_for(name) for name in names]
    assert [resolver.name_at(address) for address in addresses[-16_000:]] == names[-16_000:]
    assert resolver.name_at(addresses[0]) != names[0]
