import pytest
from faults.harness import weather

# A host that forgets each request as soon as it has been answered, or the host has restarted.
WITHOUT_THE_DUPLICATE_CHECK = """
import sys
if sys.orig_argv[-1] == "serve":
    from hutch.host.jobs.commands import history
    history.History.find = lambda *_: None
    insert = history.insert
    history.insert = lambda db, computer, asked, now: (
        history.remove(db, computer, asked.request_id), insert(db, computer, asked, now)
    )
"""


@pytest.mark.timeout(400)
@pytest.mark.parametrize("ordinary_user", [False, True])
def test_a_short_storm(ordinary_user):
    faults, done = weather(seed=1 + ordinary_user, kills=8, ordinary_user=ordinary_user)
    assert faults["host"] and faults["guest"] and done["commands succeeded"] and done["patches"] and done["processes"]


def test_the_harness_catches_a_ledger_without_its_duplicate_check(folder):
    (folder / "sitecustomize.py").write_text(WITHOUT_THE_DUPLICATE_CHECK)
    with pytest.raises(AssertionError, match="ran twice, in commands"):
        weather(seed=1, kills=1, env={"PYTHONPATH": str(folder)})
