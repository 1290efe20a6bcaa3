"""A small base image, and builds on it."""

import textwrap

from hosts import scratch
from images.samples import busybox, entry, folder, layout, link, tar

PASSWD = b"root:x:0:0::/root:/bin/sh\nada:x:1000:1001::/home/ada:/bin/sh\n"


def base_layer():
    return tar(
        *busybox(), folder("tmp", mode=0o1777), folder("etc"), entry("etc/passwd", PASSWD),
        entry("etc/group", b"root:x:0:\nada:x:1001:\nstaff:x:50:\n"), folder("run"), folder("var"),
        link("var/run", "/run"), folder("old/inner"), entry("old/inner/file", b"old"), entry("old/other", b"other"),
    )  # fmt: skip


def add_base(host):
    """Returns the host's client."""
    if not any("base" in image.names for image in host.client.images.list()):
        with scratch() as place:
            layout(place / "base", base_layer(), Env=["PATH=/bin", "FROM_BASE=yes"], Cmd=["sh"])
            host.client.images.import_(place / "base", name="base")
    return host.client


def write(place, files):
    for name, content in files.items():
        (place / name).parent.mkdir(parents=True, exist_ok=True)
        (place / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return place


def dedent(text):
    return textwrap.dedent(text).lstrip("\n")


def build(client, text, path=None, **options):
    """The image, and the build's events."""
    events = []
    options = {"allow": [], "on_progress": events.append, **options}
    return client.images.build(path, text=dedent(text), **options), events


def printed(events):
    return "".join(event.text for event in events if event.kind == "output")


def inside(client, image, command):
    """What a command prints in a new Computer on the image."""
    with client.computer(image=image.digest) as computer:
        result = computer.exec(command, timeout_ms=60_000)
    assert result.status == "succeeded", result
    return result.output.stdout
