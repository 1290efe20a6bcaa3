"""A small image for services to run on, and short ways to write and try them."""

from images import samples
from images.samples import entry, folder

IMAGE = "compose-box"
_ENTRY = b'#!/bin/sh\necho "entry as $(id -un) in $PWD"\nexec "$@"\n'


def import_image(host):
    """`IMAGE` is busybox, with a page to serve. `IMAGE-app` has a user, an entry point and a health check."""
    if any(IMAGE in image.names for image in host.client.images.list()):
        return
    root = samples.tar(
        *samples.busybox(), folder("etc"), folder("www"), entry("www/index.html", b"page\n", mode=0o644),
        entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/srv:/bin/sh\n", mode=0o644),
        entry("etc/group", b"root:x:0:\napp:x:1000:\n", mode=0o644), entry("entry", _ENTRY, mode=0o755),
        folder("srv", uid=1000, gid=1000), entry("srv/seed", b"seed\n", mode=0o644, uid=1000, gid=1000),
    )  # fmt: skip
    check = {"Test": ["CMD", "test", "-e", "/entry"], "Interval": 50_000_000}
    app = {
        "User": "app",
        "WorkingDir": "/srv",
        "Entrypoint": ["/entry"],
        "Cmd": ["sleep", "1000"],
        "Healthcheck": check,
    }
    for name, config in ((IMAGE, {}), (f"{IMAGE}-app", app)):
        samples.layout(host.folder / name, root, **config)
        host.client.images.import_(host.folder / name, name=name)


def box(**keys):
    return {"image": IMAGE, "command": "sleep 1000", **keys}


def server(**keys):
    check = {"test": "wget -qO- http://localhost/", "interval": "50ms", "retries": 1000}
    return box(**{"command": "httpd -f -p 80 -h /www", "healthcheck": check, **keys})


def up(client, services, *, top=None, **options):
    """No service may reach anything outside its project, unless the test says what."""
    return client.compose.up({"services": services, **(top or {})}, **{"allow": (), **options})


def said(computer, command, **options):
    """All that a command prints, whether or not it succeeds."""
    return computer.exec(f"exec 2>&1; {command}", timeout_ms=60_000, **options).output.stdout
