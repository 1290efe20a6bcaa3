"""DNS, plain TCP, low ports and ping on imported images."""

import subprocess

from hosts import run
from images import samples
from needs import needs
from network.website import serving

from hutch.host.network.route import HOST_NAME

MUSL_CLIENT = r"""
#include <netdb.h>
#include <netinet/in.h>
#include <unistd.h>
int main(int count, char **words) {
    struct addrinfo hints = {.ai_flags = AI_ADDRCONFIG, .ai_socktype = SOCK_STREAM}, *found;
    char text[4096];
    if (count == 1) return socket(AF_INET, SOCK_DGRAM, IPPROTO_ICMP) < 0; // What ping needs.
    if (getaddrinfo(words[1], words[2], &hints, &found)) return 1;
    int stream = socket(found->ai_family, SOCK_STREAM, 0), size;
    if (connect(stream, found->ai_addr, found->ai_addrlen) || write(stream, "GET / HTTP/1.0\r\n\r\n", 18) < 0) return 2;
    while ((size = read(stream, text, sizeof text)) > 0) write(1, text, size);
    return size;
}
"""


def test_musl_has_dns_and_any_user_has_low_ports_and_ping(any_host, folder):
    needs("musl-gcc")
    subprocess.run(["musl-gcc", "-static", "-xc", "-o", folder / "get", "-"], input=MUSL_CLIENT.encode(), check=True)
    client, program = any_host.client, samples.entry("bin/get", (folder / "get").read_bytes(), mode=0o755)
    accounts = samples.entry("etc/passwd", b"root:x:0:0::/:/bin/sh\nada:x:1000:1000::/:/bin/sh\n", mode=0o644)
    samples.layout(folder / "image", samples.tar(*samples.busybox(), program, accounts))
    client.images.import_(folder / "image", name="musl")
    with (
        serving({"/": b"hello"}) as site,
        client.computer(image="musl", network={"allow": [site.authority]}) as computer,
    ):
        as_ada = f"su ada -c 'httpd -p 80 && get && get {HOST_NAME} {site.server_port}'"
        result = computer.exec(as_ada, timeout_ms=60_000)
        assert result.output.stdout.endswith("hello"), result
    client.images.delete("musl")


def test_apt_downloads_with_no_variables(client):
    client.images.import_(samples.debian(), name="online")
    with (
        serving({"/": b"hello"}) as site,
        client.computer(image="online", network={"allow": [site.authority]}) as computer,
    ):
        download = f"env -i /usr/lib/apt/apt-helper download-file http://{HOST_NAME}:{site.server_port}/ /tmp/page"
        assert run(computer, f"{download} > /dev/null && cat /tmp/page") == "hello"
    client.images.delete("online")
