import pytest
from faults import work
from faults.harness import weather
from faults.strikes import STRIKES, swallow_replies

pytestmark = pytest.mark.timeout(600)

# A host that forgets each request as soon as it has been answered, or the host has restarted.
WITHOUT_THE_DUPLICATE_CHECK = """
    from hutch.host.jobs.commands import history
    history.History.find = lambda *_: None
    insert = history.insert
    history.insert = lambda db, computer, asked, now: (
        history.remove(db, computer, asked.request_id), insert(db, computer, asked, now)
    )
"""
# A sleep that ends the guest under the commands that are in flight.
WITH_A_HASTY_SLEEP = """
    from hutch.host.computers.guest import Guest
    Guest.stop = lambda guest, *_, **__: guest.end()
"""


@pytest.mark.parametrize(
    ("ordinary_user", "places"), [(False, ["plain", "image", "steps", "vm"]), (True, ["plain", "image", "steps"])]
)
def test_a_short_storm(ordinary_user, places):
    faults, done = weather(1 + ordinary_user, sum(STRIKES.values()), places, ordinary_user=ordinary_user)
    assert faults["kill_host"] and faults["stop_host"] and faults["cut_connections"]
    assert done["commands succeeded"] and done["patches"] and done["processes"] and done["steps"]


@pytest.mark.parametrize(
    ("bug", "kinds", "sign"),
    [
        (WITHOUT_THE_DUPLICATE_CHECK, {work.command: 0}, "ran twice, in commands"),
        (WITH_A_HASTY_SLEEP, {work.command: 0, work.sleep: 2}, "unknown with no loss"),
    ],
    ids=["no duplicate check", "hasty sleep"],
)
def test_the_storm_catches_a_bug_that_is_put_back(folder, bug, kinds, sign):
    """Only the work that meets the bug, and often, so that chance decides neither whether it shows nor how."""
    (folder / "sitecustomize.py").write_text(f"import sys\nif sys.orig_argv[-1] == 'serve':{bug}")
    with pytest.raises(AssertionError, match=sign):
        weather(1, 12, ["plain"], {swallow_replies: 1}, kinds=kinds, env={"PYTHONPATH": str(folder)})
