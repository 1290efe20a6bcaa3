"""The releases, each installed from git history beside today's code. The benchmarks use this too."""

import fcntl
import io
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
from pathlib import Path

RELEASES = [
    "994cdfa",
]
"""Their commits, oldest first."""

_CHECKOUT = Path(__file__).parents[2]
_INSTALLS = Path(sys.prefix, "releases")
"""Inside today's environment, which the tests' unprivileged user can reach."""


class NoHistoryError(Exception):
    pass


def install(commit):
    """The Python of an environment that has that commit's Hutch, and today's interpreter and dependencies."""
    folder, partial = _INSTALLS / commit, _INSTALLS / "partial"
    _INSTALLS.mkdir(exist_ok=True)
    with open(_INSTALLS / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            shutil.rmtree(partial, ignore_errors=True)
            _build(commit, partial)
            partial.rename(folder)
    python = folder / "bin/python"
    loaded = subprocess.check_output([python, "-c", "import hutch; print(hutch.__file__)"], text=True).strip()
    assert Path(loaded).is_relative_to(folder), (
        f"{python} loads {loaded}, which is not the release's. Is PYTHONPATH set?"
    )
    return python


def make_environment(folder):
    """Make one that has today's dependencies and no Hutch. Returns its folder of packages."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    # A folder that a .pth file names comes last in the path, and its own .pth files, with today's Hutch, are not read.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib") + "\n")
    return packages


def _build(commit, folder):
    archive = shutil.which("git") and subprocess.run(["git", "-C", _CHECKOUT, "archive", commit], capture_output=True)
    if not archive or archive.returncode:
        raise NoHistoryError(f"the release {commit} is not in this checkout's git history")
    packages = make_environment(folder)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        project = tomllib.load(files.extractfile("pyproject.toml"))["project"]
    unpack = ["tar", "-x", "--no-same-owner", "--strip-components=1", "-C", packages, "src/hutch"]
    subprocess.run(unpack, input=archive.stdout, check=True)
    record = packages / f"hutch-{project['version']}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: hutch\nVersion: {project['version']}\n")
    subprocess.run([sys.executable, "-m", "compileall", "-q", packages], check=True)
