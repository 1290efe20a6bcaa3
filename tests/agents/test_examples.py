import subprocess
import sys
from pathlib import Path

import pytest
from hosts import plain_environment
from needs import needs

EXAMPLES = sorted(it for it in (Path(__file__).parents[2] / "examples").glob("*.py") if it.stem != "inspect_eval")
"""test_inspect.py runs that one, in a process that has paid for importing Inspect already."""
PRINTS = {
    "agent_loop": ["NameError", "hello\n[exit code 0]"],
    "best_of_n": ["a + b: passes", "a * b: fails"],
    "preview_a_server": ["<h1>Served from a Computer</h1>"],
}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs_with_no_api_key(example, folder):
    needs("bwrap")
    env = {name: value for name, value in plain_environment().items() if not name.endswith("_API_KEY")}
    env |= {"HUTCH_HOME": str(folder / "home"), "HOME": str(folder)}
    try:
        done = subprocess.run([sys.executable, example], env=env, cwd=folder, capture_output=True, text=True)
    finally:
        subprocess.run([sys.executable, "-m", "hutch", "stop"], env=env, check=True)
    assert done.returncode == 0 and done.stdout, done.stderr
    assert [text for text in PRINTS.get(example.stem, []) if text not in done.stdout] == [], done.stdout
