"""The `host` image: this machine's /usr, read-only, with a made-up /etc."""

import glob
import hashlib
import os
import shutil
import tempfile
from pathlib import Path

from hutch.backends.store import Store

ENV = {
    "PATH": "/root/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/etc/hutch/bin",
    "HOME": "/root",
    "USER": "root",
    "LANG": "C.UTF-8",
}

_TOP_LEVEL = ("bin", "sbin", "lib", "lib32", "lib64", "libx32")
# What programs in /usr cannot work without. All of it is public; nothing else of the real /etc is seen.
_COPIED = (
    "alternatives", "ld.so.cache", "ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "pki/ca-trust/extracted",
    "pki/tls/certs", "pki/tls/cert.pem", "ca-certificates/extracted", "crypto-policies/back-ends", "os-release",
    "debian_version", "protocols", "services", "mime.types", "fonts", "terminfo", "inputrc", "vim/vimrc",
    "java-*/security", "java-*/*.cfg", "java-*/logging.properties",
)  # fmt: skip
# Models type `python`, which some distributions leave out. Its folder is last in PATH, so a real one comes first.
_LINKS = {"mtab": "/proc/self/mounts", "hutch/bin/python": "/usr/bin/python3"}
_WRITTEN = {
    "passwd": "root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin\n",
    "group": "root:x:0:\nnogroup:x:65534:\n",
    "hosts": "127.0.0.1 localhost hutch\n::1 localhost ip6-localhost\n",
    "hostname": "hutch\n",
    "resolv.conf": "",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    "gitconfig": "[user]\n\tname = Hutch\n\temail = hutch@example.com\n[init]\n\tdefaultBranch = main\n",
}


def ensure_etc(store: Store) -> Path:
    """The made-up /etc. Installing a package changes what it is copied from, and so makes a new one."""
    sources = sorted(path for pattern in _COPIED for path in glob.glob(f"/etc/{pattern}") if os.path.exists(path))
    stamp = repr((_WRITTEN, _LINKS, [(path, os.stat(path).st_mtime_ns) for path in sources]))
    etc = store.path / "etc" / hashlib.sha256(stamp.encode()).hexdigest()[:16]
    if not etc.exists():
        store.make_folder(etc.parent)
        scratch = Path(tempfile.mkdtemp(dir=etc.parent))
        for source in sources:
            _copy_public(Path(source), scratch / os.path.relpath(source, "/etc"))
        for name, text in _WRITTEN.items():
            (scratch / name).write_text(text)
        (scratch / "hutch/bin").mkdir(parents=True)
        for name, target in _LINKS.items():
            (scratch / name).symlink_to(target)
        for folder, _, names in os.walk(scratch):
            os.chmod(folder, 0o755)
            for path in (Path(folder, name) for name in names):
                if not path.is_symlink():
                    path.chmod(0o644)
        try:
            scratch.rename(etc)
        except OSError:
            shutil.rmtree(scratch)
            if not etc.exists():  # Otherwise another start made it meanwhile.
                raise
    return etc


def _copy_public(source: Path, target: Path) -> None:
    """Copy what every user of the machine may read."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_symlink():
        target.symlink_to(os.readlink(source))
    elif source.stat().st_mode & 0o004 and source.is_dir():
        for child in source.iterdir():
            _copy_public(child, target / child.name)
    elif source.stat().st_mode & 0o004 and source.is_file():
        shutil.copyfile(source, target)


def mounts(etc: str) -> list[str]:
    """bubblewrap's arguments for the image."""
    arguments = ["--ro-bind", "/usr", "/usr", "--ro-bind", etc, "/etc"]
    for path in (f"/{name}" for name in _TOP_LEVEL):
        if os.path.islink(path):
            arguments += ["--symlink", os.readlink(path), path]
        elif os.path.isdir(path):
            arguments += ["--ro-bind", path, path]
    return arguments
