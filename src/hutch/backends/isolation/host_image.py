"""The `host` image: this machine's /usr, read-only, and a made-up root around it."""

import contextlib
import functools
import glob
import hashlib
import os
import re
import shutil
import tempfile
import threading
import time
from pathlib import Path

from hutch.backends import ids, runtime
from hutch.backends.isolation import shipped
from hutch.backends.store import Store

ENV = {
    "PATH": "/root/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/etc/hutch/bin",
    "HOME": "/root",
    "USER": "root",
    "LANG": "C.UTF-8",
}
WORKING_ENV = ENV | {
    "PATH": ENV["PATH"].replace(":", ":/etc/hutch/sbin:", 1),
    "NPM_CONFIG_GLOBALCONFIG": "/etc/npmrc",  # Most builds look in /usr. Setting the prefix here would stop nvm.
}
"""For a Computer whose root is the whole image."""

_MAKING = threading.Lock()
_SURVEY_SECONDS = 0.25
_TOP_LEVEL = ("bin", "sbin", "lib", "lib32", "lib64", "libx32")
# What programs in /usr cannot work without, though it may not be as a package shipped it. All of it is public.
_COPIED = (
    "alternatives", "ld.so.cache", "ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "pki/ca-trust/extracted",
    "pki/tls/certs", "pki/tls/cert.pem", "ca-certificates/extracted", "crypto-policies/back-ends", "os-release",
    "debian_version", "protocols", "services", "mime.types", "fonts", "terminfo", "inputrc", "vim/vimrc",
)  # fmt: skip
_COPIED_FOR_JAVA = ("security", "logging.properties")
"""In each /etc/java-*, beside its *.cfg."""
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:PRIVATE KEY-----\r?\n?|\Z)", re.DOTALL)
"""People keep a server's key in one file with its certificate, and leave that among the public ones."""
_FOLDERS = (
    "workspace", "root/.local/bin", "home", "opt", "srv", "mnt", "media", "var/cache", "var/lib", "var/log", "var/opt",
    "var/spool", "var/tmp",
    # Mount points, which would otherwise be made for each Computer.
    "dev", "proc", "run", "sys", "tmp", "usr", runtime.MOUNT[1:],
)  # fmt: skip
_LINKS = {
    "etc/mtab": "/proc/self/mounts",
    "etc/localtime": "/usr/share/zoneinfo/Etc/UTC",
    # Models type `python`, which some distributions leave out. Its folder is last in PATH, so a real one comes first.
    "etc/hutch/bin/python": "/usr/bin/python3",
    "etc/R/Renviron": "/usr/lib/R/etc/Renviron.ucf",  # Debian's installer copies this, so no package vouches for it.
    "var/run": "/run",
    "var/lock": "/run/lock",
}
_INSTALLERS = ("apt", "apt-get", "dnf", "yum", "zypper")
_USE_AN_IMAGE = """#!/bin/sh
for word; do
    case $word in
    -o* | -c* | --installroot*) break ;;  # It may have been given a root of its own.
    install | reinstall | remove | purge | autoremove | update | *upgrade | build-dep)
        echo "hutch: ${0##*/} cannot change the host image, whose /usr is the machine's and is read-only." \\
            "Use an imported image (hutch image import, then --image). pip and npm do work here." >&2
        exit 100
    esac
done
exec "/usr/bin/${0##*/}" "$@"
"""
_WRITTEN = {
    "passwd": "root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin\n",
    "group": "root:x:0:\nnogroup:x:65534:\n",
    "hosts": "127.0.0.1 localhost hutch\n::1 localhost ip6-localhost\n",
    "hostname": "hutch\n",
    "resolv.conf": "nameserver 127.0.0.1\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    "gitconfig": "[user]\n\tname = Hutch\n\temail = hutch@example.com\n[init]\n\tdefaultBranch = main\n",
    # A machine's installer generates these, so no package vouches for them.
    "fstab": "",
    "timezone": "Etc/UTC\n",
    "shells": "/bin/sh\n/bin/bash\n/usr/bin/sh\n/usr/bin/bash\n",
    "profile": 'for script in /etc/profile.d/*.sh; do [ ! -r "$script" ] || . "$script"; done\nunset script\n',
    # For `su`, `runuser` and `chpasswd`. No password lets anyone in.
    "pam.d/other": (
        "auth required pam_rootok.so\naccount required pam_permit.so\nsession required pam_permit.so\n"
        "password required pam_unix.so\n"
    ),
    # These then put their programs in ~/.local/bin, which is in PATH.
    "gemrc": "".join(f"{verb}: --bindir ~/.local/bin\n" for verb in ("install", "update", "uninstall")),
    "pip.conf": "[global]\nbreak-system-packages = true\nroot-user-action = ignore\n",
    "npmrc": "prefix=${HOME}/.local\n",
}


def ensure_root(store: Store) -> Path:
    """All of the image but /usr. Installing a package changes what it is copied from, and so makes a new one."""
    sources, name = _survey(int(time.monotonic() / _SURVEY_SECONDS))
    root = store.path / "etc" / name
    with _MAKING:
        if not root.exists():
            store.make_folder(root.parent)
            scratch = Path(tempfile.mkdtemp(dir=root.parent))
            try:
                _fill(scratch, sources)
                scratch.rename(root)
            except OSError:
                shutil.rmtree(scratch)
                if not root.exists():  # Otherwise another process made it meanwhile.
                    raise
    return root


@functools.lru_cache(maxsize=1)
def _survey(period: int) -> tuple[list[str], str]:
    """What is to be copied, and a name for its present state. Starts that come close together share one look."""
    sources = _sources(Path("/etc"))
    watched = [*sources, *filter(os.path.exists, (f"/{name}" for name in shipped.DATABASES))]
    made_up = _WRITTEN, _LINKS, _FOLDERS, _USE_AN_IMAGE
    stamp = repr((made_up, [(path, os.stat(path).st_mtime_ns) for path in watched]))
    return sources, hashlib.sha256(stamp.encode()).hexdigest()[:16]


def ensure_etc(store: Store) -> Path:
    return ensure_root(store) / "etc"


def _sources(etc: Path) -> list[str]:
    """Those of `_COPIED` that exist, in folders that every user of the machine may enter."""

    def is_open(folder: str) -> bool:
        path = f"{etc}/{folder}"
        is_reached = not folder or is_open(os.path.dirname(folder))
        return is_reached and os.path.isdir(path) and bool(os.stat(path).st_mode & 0o001)

    javas = glob.glob("java-*", root_dir=etc)
    names = [*_COPIED, *(f"{java}/{name}" for java in javas for name in _COPIED_FOR_JAVA)]
    names += [f"{java}/{name}" for java in javas for name in glob.glob("*.cfg", root_dir=f"{etc}/{java}")]
    return [
        path for name in sorted(names) if is_open(os.path.dirname(name)) and os.path.exists(path := f"{etc}/{name}")
    ]


def _fill(root: Path, sources: list[str]) -> None:
    """Links are made last, so nothing is written through one."""
    files = {f"etc/{name}": (text.encode(), 0o644) for name, text in _WRITTEN.items()}
    for name in ("passwd", "group"):
        files[f"etc/{name}"] = (_WRITTEN[name] + _standard_accounts(name)).encode(), 0o644
    for name in _INSTALLERS:
        if os.path.exists(f"/usr/bin/{name}"):
            files[f"etc/hutch/sbin/{name}"] = _USE_AN_IMAGE.encode(), 0o755
    links = _LINKS | {name: os.readlink(f"/{name}") for name in _TOP_LEVEL if os.path.islink(f"/{name}")}
    safe = shipped.find()
    safe.folders.update(_FOLDERS)
    for source in sources:
        _read_public(Path(source), safe)
    files, links = safe.files | files, safe.links | links
    for name in sorted({*safe.folders, *map(os.path.dirname, [*files, *links])}):
        (root / name).mkdir(parents=True, exist_ok=True)
    for name, (content, mode) in files.items():
        (root / name).write_bytes(content)
        (root / name).chmod(mode)
    for name, target in links.items():
        with contextlib.suppress(FileExistsError):
            (root / name).symlink_to(target)
    for folder, inner, names in os.walk(root):
        os.chmod(folder, 0o755)
        for name in (".", *inner, *names) if ids.is_root() else ():
            os.lchown(f"{folder}/{name}", ids.SANDBOX_ID, ids.SANDBOX_ID)
    for name in ("tmp", "var/tmp"):
        (root / name).chmod(0o1777)


def _standard_accounts(name: str) -> str:
    """Those that every Debian has, such as www-data, which its packages' configuration counts on."""
    master = Path(f"/usr/share/base-passwd/{name}.master")
    lines = master.read_text().splitlines(keepends=True) if master.exists() else []
    return "".join(line for line in lines if not line.startswith(("root:", "nobody:", "nogroup:")))


def _read_public(source: Path, into: shipped.Safe) -> None:
    """Add what every user of the machine may read, less any private key."""
    name = str(source)[1:]
    if source.is_symlink():
        into.links[name] = os.readlink(source)
    elif source.stat().st_mode & 0o005 == 0o005 and source.is_dir():
        for child in source.iterdir():
            _read_public(child, into)
    elif source.stat().st_mode & 0o004 and source.is_file():
        into.files[name] = _PRIVATE_KEY.sub(b"", source.read_bytes()), 0o644


@functools.cache
def lent_folders() -> list[str]:
    """/usr, and on an old machine the folders that others link into it."""
    return ["usr", *(name for name in _TOP_LEVEL if os.path.isdir(f"/{name}") and not os.path.islink(f"/{name}"))]


def lent_mounts() -> list[str]:
    return [word for name in lent_folders() for word in ("--ro-bind", f"/{name}", f"/{name}")]


def mounts(etc: str) -> list[str]:
    """bubblewrap's arguments for only /usr and /etc of the image, both read-only."""
    arguments = [*lent_mounts(), "--ro-bind", etc, "/etc"]
    for path in filter(os.path.islink, (f"/{name}" for name in _TOP_LEVEL)):
        arguments += ["--symlink", os.readlink(path), path]
    return arguments
