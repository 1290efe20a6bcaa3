"""Services reach each other on the networks that they share, and on no other."""

import contextlib
import os
import socket
import urllib.request
from pathlib import Path

import pytest
from compose.projects import box, import_image, said, server, up
from hosts import Host, eventually, free_port
from network import website

from hutch.contract import ComputerPortConflictError

TIERS = {"networks": {"front": {}, "back": {"internal": True}}}
FETCH = "wget -qO- http://{}/"


def tiers():
    return {
        "web": server(networks=["front"]),
        "api": server(networks=["front", "back"], links=["db:store"]),
        "db": server(networks={"back": {"aliases": ["postgres"]}}, container_name="the_db", hostname="primary"),
        "alone": box(network_mode="none"),
    }


def address(computer, device="eth0"):
    return said(computer, f"ip -4 -o address show {device}").split()[3].partition("/")[0]


def test_services_meet_only_on_the_networks_that_they_share(each_client):
    with (
        website.serving({"/": b"outside"}) as outside,
        up(each_client, tiers(), top=TIERS, allow=[f"localhost:{outside.server_port}"]) as project,
    ):
        web, api, db, alone = project.services.values()
        for computer, name in [(web, "api"), (api, "web"), (db, "api"), (db, "db")]:
            assert said(computer, FETCH.format(name)) == "page\n"
        for name in ("db", "postgres", "the_db", "primary", "store"):
            assert said(api, FETCH.format(name)) == "page\n"
        assert said(db, "hostname; cat /etc/hostname") == "primary\nprimary\n"
        for computer, resolver in [(db, "127.0.0.11"), (web, "127.0.0.1")]:
            expected = address(api, "eth1" if computer is db else "eth0")
            assert f"Address: {expected}\n" in said(computer, f"nslookup -type=a API {resolver}")
        assert "Connection refused" in said(web, "nc api 81 </dev/null")

        for computer, name in [(web, "db"), (db, "web"), (alone, "web"), (db, "store")]:
            assert "bad address" in said(computer, FETCH.format(name))
        for computer, ip in [
            (web, address(db)),
            (web, address(api, "eth1")),
            (db, address(web)),
            (alone, address(web)),
        ]:
            assert "can't connect" in said(computer, f"nc {ip} 80 </dev/null")
        assert (
            said(web, "cat /proc/sys/net/ipv4/conf/eth0/forwarding /proc/sys/net/ipv4/conf/eth0/arp_ignore") == "0\n1\n"
        )
        assert "not permitted" in said(web, "ip link set eth0 down", user="root")

        way_out = FETCH.format(f"host.hutch.internal:{outside.server_port}")
        reached = {name: said(computer, way_out) == "outside" for name, computer in project.services.items()}
        assert reached == {"web": True, "api": True, "db": False, "alone": False}
        assert reached == {name: details.has_way_out for name, details in project.details.items()}


def test_projects_and_forks_are_apart_although_their_addresses_are_alike(client):
    services = {"a": box(), "b": server()}
    with up(client, services) as one, up(client, {**services, "b": box()}) as two:
        assert address(one.services["b"]) == address(two.services["b"])
        assert said(one.services["a"], FETCH.format("b")) == "page\n"
        assert "Connection refused" in said(two.services["a"], FETCH.format("b"))
        with one.services["a"].snapshots.fork() as fork:
            assert "unreachable" in said(fork, FETCH.format(address(one.services["b"])))


def test_a_server_sees_who_calls_and_udp_and_fixed_addresses_work(client):
    top = {"networks": {"default": {"ipam": {"config": [{"subnet": "10.9.0.0/16"}]}}}}
    listen = "import socket; s = socket.socket(2, 2); s.bind(('', 69)); print('up', flush=True); print(s.recvfrom(9))"
    services = {
        "dns": {
            "image": "host",
            "command": ["python3", "-c", listen],
            "networks": {"default": {"ipv4_address": "10.9.8.7"}},
        },
        "asker": {"image": "host", "extra_hosts": ["named.example.com=10.9.8.7"]},
    }
    with up(client, services, top=top) as project:
        eventually(lambda: "up" in project.logs("dns"))
        project.services["asker"].bash("echo hello > /dev/udp/named.example.com/69")
        eventually(lambda: "(b'hello\\n', ('10.9.0.2'," in project.logs("dns"))


def fetch(port):
    return urllib.request.urlopen(f"http://127.0.0.1:{port}/", timeout=60).read()


@pytest.fixture
def own_host():
    with Host(ordinary_user=not os.geteuid()) as running:
        yield running


def routing_sockets(host):
    """Each holds the network of a sandbox."""
    found = 0
    for descriptor in Path(f"/proc/{host.process.pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            found += os.getxattr(descriptor, "system.sockprotoname").startswith(b"NETLINK")
    return found


def test_a_project_outlasts_its_host_a_sleep_and_a_lost_guest(own_host):
    import_image(own_host)
    client, shared = own_host.client, own_host.folder / "shared"
    shared.mkdir()
    shared.chmod(0o777)
    poll = "sh -c 'while sleep 0.05; do wget -qO- http://web/ >> /shared/seen; done'"
    services = {
        "web": server(ports=["80"], restart="always"),
        "poller": box(command=poll, volumes=["./shared:/shared"]),
    }
    project = up(client, services, name="lasting", folder=own_host.folder)
    (port,) = project.ps()[0].ports.values()

    def traffic_flows():
        before = eventually(lambda: (shared / "seen").exists() and (shared / "seen").stat().st_size)
        eventually(lambda: (shared / "seen").stat().st_size > before + len("page\n"))

    own_host.kill()
    traffic_flows()
    own_host.start()
    traffic_flows()
    eventually(lambda: project.ps()[0].ports == {80: port})
    assert fetch(port) == b"page\n"

    project.services["web"].sleep()
    assert [each.state for each in project.ps()] == ["asleep", "running"]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    project.services["web"].wake()
    traffic_flows()
    assert fetch(port) == b"page\n"

    own_host.kill_guest("lasting-web")
    traffic_flows()

    assert routing_sockets(own_host) > 0
    project.down()
    eventually(lambda: routing_sockets(own_host) == 0)
    assert client.computers() == client.compose.list() == own_host.query("SELECT * FROM chosen_ports") == []
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_a_published_port_carries_both_ways_and_one_that_is_taken_is_an_error(client):
    port = free_port()
    services = {"echo": box(command="nc -ll -p 7 -e cat", ports=[f"{port}:7"])}
    with up(client, services) as project:
        eventually(lambda: ":7 " in said(project.services["echo"], "netstat -ltn"))
        with socket.create_connection(("127.0.0.1", port), 60) as connection:
            connection.sendall(b"ping" * 10_000)
            connection.shutdown(socket.SHUT_WR)
            assert connection.makefile("rb").read() == b"ping" * 10_000
        with pytest.raises(ComputerPortConflictError, match=f"127.0.0.1:{port}: Address already in use"):
            up(client, services)
        with up(client, services, ignore=["ports"]) as second:
            assert second.ps()[0].ports == {}
