"""Start a web server in a Computer, and fetch a page by the link that a person would open."""

import http.client
import urllib.parse

import hutch

with hutch.connect() as client, client.computer() as computer:
    computer.files.write("index.html", "<h1>Served from a Computer</h1>")
    server = computer.processes.start("python3 -m http.server 3000 --bind 127.0.0.1", port=3000)
    computer.processes.wait(server.id, port=3000, timeout_ms=60_000)
    link = computer.ports.preview(3000).preview_url
    print(link)

    # Browsers know that *.localhost is this machine. Not every system's resolver does.
    address = urllib.parse.urlsplit(link)
    connection = http.client.HTTPConnection("127.0.0.1", address.port)
    connection.request("GET", "/", headers={"Host": address.netloc})
    print(connection.getresponse().read().decode())
