"""Hutch works outside its checkout."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hosts import Host

ROOT = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv", "--quiet"]
WORK = """
git init -q && echo 'assert sum(range(4)) == 6; print("tests pass")' > test.py
git add . && git commit -qm 'Add a test' && python3 test.py
"""


def install(folder, source):
    subprocess.run([*UV, "venv", "--python", sys.executable, folder / "venv"], check=True)
    pinned = ["--constraint", ROOT / "requirements-dev.txt"]
    subprocess.run([*UV, "pip", "install", "--python", folder / "venv/bin/python", *pinned, source], check=True)
    return folder / "venv/bin/hutch"


def from_a_wheel(folder):
    subprocess.run([*UV, "build", "--wheel", "--out-dir", folder, ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    tracked = subprocess.run(["git", "ls-files"], cwd=ROOT / "src", capture_output=True, text=True, check=True)
    names = set(zipfile.ZipFile(wheel).namelist())
    assert set(tracked.stdout.splitlines()) <= names
    licences = {Path(name).name for name in names if ".dist-info/licenses/" in name}
    assert licences == {"LICENSE", *(path.name for path in (ROOT / "src").rglob("LICENSE*"))}
    return wheel


@pytest.mark.timeout(400)
@pytest.mark.parametrize("source", [from_a_wheel, lambda _: f"git+file://{ROOT}"], ids=["wheel", "git-url"])
def test_real_work_from_an_installed_copy(folder, source):
    hutch, place = install(folder, source(folder)), Host()
    with place.unstarted():
        try:
            done = subprocess.run(
                [hutch, "run", WORK], env=place.env, cwd="/", input="", capture_output=True, text=True
            )
            helped = subprocess.run([hutch, "--help"], env=place.env, capture_output=True)
        finally:
            subprocess.run([hutch, "stop"], env=place.env, check=True)
    assert (done.stdout, done.stderr, helped.returncode) == ("tests pass\n", "", 0)
