import pytest
from hosts import eventually, run
from needs import needs
from network.website import get, plain_get, raw, serving
from previews.visitors import Visitor


def test_there_is_no_network_until_a_host_is_listed_and_then_only_that_host(computer):
    with serving({"/": b"hello"}) as site, serving({}) as other:
        assert run(computer, "env | grep -ci _proxy; ls /proc/sys/net/ipv4/conf | xargs") == "0\nall default lo\n"
        direct = f"echo > /dev/tcp/127.0.0.1/{site.server_port}"
        assert computer.bash(direct).status == "failed"

        assert computer.network.allow(site.authority).allow == [site.authority]
        assert run(computer, get(site.url)).endswith("\r\n\r\nhello")
        tunnel = rf"CONNECT {site.authority} HTTP/1.0\r\n\r\nGET / HTTP/1.0\r\n\r\n"
        assert run(computer, raw(tunnel)).endswith("\r\n\r\nhello")
        assert computer.bash(direct).status == "failed"

        refused = run(computer, get(other.url))
        assert refused.startswith("HTTP/1.1 403 Hutch: ") and f"hutch network allow {computer.name}" in refused
        assert [(one.port, one.count) for one in computer.network.get().refused] == [(other.server_port, 1)]
        assert other.requests == []

        computer.sleep()
        assert run(computer, get(site.url)).endswith("hello")
        computer.network.set([])
        assert " 403 " in run(computer, f"http_proxy=:61080; {get(site.url)}")


@pytest.mark.places("container", "vm")
def test_dns_and_plain_tcp_come_with_the_list_to_a_computer_that_is_awake_and_to_its_forks(place, computer):
    with serving({"/": b"hello"}) as site, serving({}) as other:
        assert run(computer, "tail -qn +2 /proc/net/udp /proc/net/tcp; grep -c 198.18 /proc/net/fib_trie; :") == "0\n"
        assert computer.bash(plain_get(site.server_port)).status == "failed"

        computer.network.allow(site.authority)
        assert run(computer, plain_get(site.server_port)).endswith("\r\n\r\nhello")
        refused = computer.bash(plain_get(other.server_port), timeout_ms=60_000).output.stderr
        assert "reset by peer" in refused and f":{other.server_port} is not on this Computer's network" in refused
        assert other.requests == []

        snapshot = computer.snapshots.create()
        with place.computer(snapshot=snapshot.id, network={"allow": [site.authority]}) as fork:
            assert run(fork, plain_get(site.server_port)).endswith("hello")
        place.host.client.snapshots.delete(snapshot)

        computer.network.set([])
        refused = computer.bash(plain_get(site.server_port), timeout_ms=60_000).output.stderr
        assert "Name or service not known" in refused and "localhost is not on this Computer's network" in refused
        assert computer.network.get().refused[0].port == 0


@pytest.mark.places("container")
def test_low_ports_and_ping_need_no_network(computer):
    needs("ping", "busybox")
    assert " 0% packet loss" in run(computer, "ping -c 1 127.0.0.1")
    computer.files.write("index.html", "on port 80")
    computer.processes.start("busybox httpd -f -p 80", port=80)
    visitor = Visitor(computer.ports.preview(80))
    eventually(lambda: visitor.get().data == b"on port 80")
