"""Each benchmark still runs. Its figures are not judged here."""

import subprocess
import sys
from pathlib import Path

import pytest
from needs import lacking

FOLDER = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.parametrize(
    "name", sorted(path.name for path in FOLDER.glob("*.py") if path.stem not in ("measure", "chart"))
)
def test_a_benchmark_runs(name):
    done = subprocess.run([sys.executable, FOLDER / name, "--quick"], input="", capture_output=True, text=True)
    if "NoHistoryError" in done.stderr:
        lacking(done.stderr.splitlines()[-1])
    assert done.returncode == 0 and done.stdout.startswith("| "), done.stdout + done.stderr
