"""Giving an unpacked image what a container runtime would supply. A program of its own, which the host runs."""

import os
import sys

_FILES = {
    "/etc/hosts": b"127.0.0.1 localhost hutch\n::1 localhost ip6-localhost\n",
    "/etc/hostname": b"hutch\n",
    "/etc/resolv.conf": b"",
}


def main() -> None:
    root, working_dir = sys.argv[1:]
    os.umask(0o022)
    os.chroot(root)  # So that its links mean here what they will mean to a Computer.
    os.chdir("/")
    try:
        for folder in ("/etc", "/root", "/workspace", working_dir):
            os.makedirs(os.path.realpath(folder), exist_ok=True)
        for path, content in _FILES.items():
            if os.path.lexists(path):
                os.unlink(path)
            with open(path, "xb") as file:
                file.write(content)
    except OSError as error:
        raise SystemExit(f"{error.filename} cannot be made: {error.strerror}") from None
