"""Looking at a Computer's files and at a home's store."""

import contextlib
import os
import threading

from hosts import eventually

_LISTING = (
    "find {0} | sort | xargs stat -c '%N %F %a %u:%g'; find {0} -type f | sort | xargs -r stat -c '%n %Y';"
    "find {0} -type f | sort | xargs -r md5sum"
)


def sh(computer, command):
    """The stdout of a command that must succeed, in an image that may have no bash."""
    result = computer.exec(command, timeout_ms=120_000)
    assert result.status == "succeeded" and not result.output.stderr, result
    return result.output.stdout


def listing(computer, tops):
    return sh(computer, _LISTING.format(tops))


def stored(host, kind):
    return sorted(os.listdir(host.home / "store" / kind))


def is_reclaimed(host, *kinds):
    return eventually(lambda: not any(stored(host, kind) for kind in (*kinds, "scratch", "trash")))


def kill_during(host, path, body, condition):
    """Send a request with no retry, kill the host once `condition` holds, and start another."""

    def send():
        with contextlib.suppress(Exception):
            host.http("POST", path, body)

    sender = threading.Thread(target=send)
    sender.start()
    eventually(condition)
    host.kill()
    sender.join()
    host.start()
