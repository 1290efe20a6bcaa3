from hosts import run
from network.website import get, raw, serving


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
