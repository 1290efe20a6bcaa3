import errno
import os

import pytest
from faults.injection import sweep
from faults.scenarios import LEFT_OUT, SCENARIOS
from hosts import run
from needs import needs

import hutch
from hutch.contract.errors import DiskFullError, HutchError, OutcomeUnknownError
from hutch.contract.table import OPERATIONS
from hutch.host.computers.registry import Computers
from hutch.host.ledger import Ledger

pytestmark = pytest.mark.timeout(900)

PARTS = 4


def test_every_operation_with_an_effect_has_a_scenario_or_a_reason():
    covered = {scenario.operation for scenario in SCENARIOS.values()}
    assert covered.isdisjoint(LEFT_OUT)
    assert covered | LEFT_OUT.keys() == {name for name, row in OPERATIONS.items() if row.effect != "reads"}


@pytest.mark.parametrize("part", range(PARTS))
def test_a_sample_of_the_trials(part):
    needs("bwrap", "skopeo", "umoci")
    outcomes = list(sweep(list(SCENARIOS)[part::PARTS], sample=25))
    assert not (failures := [failure for _, _, failure in outcomes if failure]), "\n\n".join(failures)
    assert sum(struck for _, struck, _ in outcomes) > len(outcomes) / 2


@pytest.mark.parametrize("scenario", ["create_a_volume", "delete_a_volume", "create_a_project"])
def test_a_full_disk_refuses_no_change_of_a_volume_that_took_effect(scenario):
    assert not [failure for _, _, failure in sweep([scenario], ["space"], ["until a restart"]) if failure]


@pytest.mark.parametrize("full", [DiskFullError("full"), OSError(errno.ENOSPC, "full")])
def test_a_full_disk_does_not_deny_a_deletion_that_has_begun(folder, monkeypatch, full):
    async def delete(*_):
        raise full

    with hutch.Host(folder) as host:
        host.compose.up({"services": {"web": {"image": "host", "network_mode": "none"}}}, name="one")
        with monkeypatch.context() as patch:
            patch.setattr(Computers, "delete", delete)
            with pytest.raises(OutcomeUnknownError, match="delete it again"):
                host.compose.down("one")
        host.compose.down("one")
        assert not host.compose.list() and not host.computers()


def test_the_trials_catch_a_result_that_is_given_up_on_when_the_ledger_is_busy(monkeypatch):
    async def try_once(ledger, work, _):
        try:
            return await ledger.transact(work)
        except HutchError as error:
            raise RuntimeError("database is locked") from error

    monkeypatch.setattr(Ledger, "transact_when_possible", try_once)
    failures = [failure for _, _, failure in sweep(["command"], ["busy"], ["once"]) if failure]
    assert any("database is locked" in failure for failure in failures)


def test_a_mount_point_that_a_crash_left_with_root_is_given_away_at_the_next_start(own_host):
    if os.geteuid():
        pytest.skip("only a root host gives folders away")
    run(computer := own_host.client.computer("dev"), "true")
    computer.sleep()
    (files,) = own_host.home.glob("store/disks/*/*/files")
    (mount_point := files / ".hutch").mkdir(0o700)
    assert run(computer, "echo awake") == "awake\n"
    assert mount_point.stat().st_uid
