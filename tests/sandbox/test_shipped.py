"""Which of a machine's files the `host` image lends, decided on a made-up machine."""

import hashlib
import os
from pathlib import Path

import pytest

from hutch.backends.isolation import host_image, shipped

SHIPPED = b"as it came\n"
FILES = "app/same", "app/naïve name", "app/changed", "app/private", "app/swapped", "app/gone", "closed/same", "profile"


def by_dpkg(machine, paths, monkeypatch):
    (info := machine / "var/lib/dpkg/info").mkdir(parents=True)
    (info / "app.list").write_text("".join(f"/{path}\n" for path in paths))
    rows = "".join(f" /etc/{name} {hashlib.md5(SHIPPED).hexdigest()}\n" for name in FILES)
    (info.parent / "status").write_text(f"Package: app\nConffiles:\n{rows}Description: an app\n")


def by_rpm(machine, paths, monkeypatch):
    (machine / "var/lib/rpm").mkdir(parents=True)
    digest = hashlib.sha256(SHIPPED).hexdigest()
    rows = "".join(f"{digest if path[4:] in FILES else ''} /{path}\n" for path in paths)
    (machine / "rpm").write_text(f"#!/bin/sh\ncat <<END\n{rows}END\n")
    (machine / "rpm").chmod(0o755)
    monkeypatch.setenv("PATH", f"{machine}:{os.environ['PATH']}")


@pytest.mark.parametrize("record", [by_dpkg, by_rpm])
def test_only_what_is_public_and_as_it_came_is_lent(tmp_path, monkeypatch, record):
    folders = ["etc/app", "etc/closed", "var/log", "var/log/app"]
    for name in (*folders, "etc/mine"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name).chmod(0o750 if name == "etc/closed" else 0o755)
    for name in (*FILES, "app/added", "../var/log/app/log"):
        (tmp_path / "etc" / name).write_bytes(b"password=1\n" if name == "app/changed" else SHIPPED)
        (tmp_path / "etc" / name).chmod(0o640 if name == "app/private" else 0o644)
    for name in ("swapped", "gone"):
        (tmp_path / "etc/app" / name).unlink()
    for name, target in {"swapped": "added", "on": "same", "module": "/usr/lib/m", "away": "/home/ann"}.items():
        (tmp_path / "etc/app" / name).symlink_to(target)
    record(tmp_path, [*folders, *(f"etc/{name}" for name in FILES), "var/log/app/log"], monkeypatch)
    assert shipped.find(tmp_path) == (
        {"etc", "etc/app", "var", "var/log", "var/log/app"},
        {"etc/app/same": (SHIPPED, 0o644), "etc/app/naïve name": (SHIPPED, 0o644)},
        {"etc/app/on": "same", "etc/app/module": "/usr/lib/m"},
    )


def test_a_machine_with_no_known_packages_lends_nothing(tmp_path):
    assert shipped.find(tmp_path) == ({"etc", "var"}, {}, {})


def test_generated_files_are_lent_without_keys_and_only_from_open_folders(tmp_path):
    certificate = b"-----BEGIN CERTIFICATE-----\npublic\n-----END CERTIFICATE-----\n"
    key = b"-----BEGIN RSA PRIVATE KEY-----\r\nsecret\r\n-----END RSA PRIVATE KEY-----\r\n"
    for name in ("ssl/certs/site.pem", "ssl/certs/shut/site.pem", "vim/vimrc"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(key + certificate + key.replace(b"RSA ", b"") + certificate)
        path.chmod(0o644)
    for name, mode in {".": 0o755, "ssl": 0o755, "ssl/certs": 0o755, "ssl/certs/shut": 0o744, "vim": 0o750}.items():
        (tmp_path / name).chmod(mode)
    safe = shipped.Safe(set(), {}, {})
    for source in host_image._sources(tmp_path):
        host_image._read_public(Path(source), safe)
    assert safe.files == {f"{tmp_path}/ssl/certs/site.pem"[1:]: (certificate * 2, 0o644)}
