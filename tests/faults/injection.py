"""Error injection: for each scenario, fail the host's first ledger or file-system call, then its second, and so on.

Run it alone for every trial: `python -m faults.injection`, from the tests folder.
"""

import argparse
import collections
import contextlib
import gc
import logging
import os
import random
import sqlite3
import subprocess
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import pytest
from clock import MovableClock
from faults.failing_calls import ERRORS, FailingCalls
from faults.scenarios import SCENARIOS
from hosts import eventually, scratch

import hutch
from hutch.backends.container import cgroups
from hutch.client.transport import drive
from hutch.contract import ComputerNotFoundError, HutchError, mint_request_id
from hutch.contract.shape import decode, encode
from hutch.contract.table import OPERATIONS
from hutch.host.wiring import TIDY_SECONDS

MODES = ("once", "for good", "until a restart")
_PATIENCE = 20
_TURNS = 8
"""Only a loop that polls makes a call more often than this."""
_REFUSALS = ("disk_full", "backend_unavailable")
_OTHER_FAULTS = ("ledger_damaged", "host_unavailable", "outcome_unknown")
_NOT_FOUND = ("computer_not_found", "not_found")


class Trial(NamedTuple):
    scenario: str
    error: str | None = None
    call: tuple[str, int] | None = None
    mode: str = "once"


class Stage(logging.Handler):
    """An embedded host on a home that trials share, since each leaves it empty. It keeps the errors that are logged."""

    def __init__(self, folder, monkeypatch):
        super().__init__(logging.ERROR)
        self.folder, self.home, self.host, self.logged = folder, folder / "home", None, []
        self._options, self.leases = {}, contextlib.ExitStack()
        self.calls, self._clock = FailingCalls(monkeypatch, self.home), MovableClock(monkeypatch)

    def emit(self, record):
        self.logged.append(self.format(record))

    def begin(self):
        self.name, self.key, self.body, self._options = "subject", mint_request_id(), None, {}
        self.may_answer_early = False
        """The operation's reply may say that its effect is still to come."""
        self.restart()
        self.host.computer(self.name).wake()

    @property
    def computer(self):
        return self.host.get(self.name)

    def unnamed_computer(self):
        """Its name. Its lease is held to the end of the trial, across restarts."""
        computer = self.host.computer()
        self.leases.callback(computer._inner._held.release)
        return computer.name

    def close(self, sleep=True):
        host, self.host = self.host, None
        if host:
            host.close(sleep=sleep)
        self._clock._timers.clear()

    def restart(self, **options):
        lifting = threading.Timer(1, self.calls.disarm)  # A host that closes may wait for a descriptor.
        lifting.start()
        self.close(sleep=False)
        lifting.cancel()
        self.calls.disarm()
        self._options |= options
        self.host = hutch.Host(self.home, **self._options)

    def start_afresh(self):
        """Whatever a failed trial left. Only the guests' runtime stays, which is slow to build."""
        self.restart()
        self.close()
        kept = [self.home / "store", self.home / "store/runtimes"]
        subprocess.run(["rm", "-rf", *{*self.home.iterdir(), *kept[0].iterdir()}.difference(kept)], check=True)
        self.logged.clear()
        self.leases.close()

    def query(self, sql):
        with contextlib.closing(sqlite3.connect(f"file:{self.home}/ledger.db?mode=ro", uri=True)) as db:
            return db.execute(sql).fetchall()

    def tidy(self):
        drive(self.host._inner._transport.there(self._clock.move(TIDY_SECONDS)))

    def send(self, name, values):
        """Returns the reply or the error."""
        operation, transport = OPERATIONS[name], self.host._inner._transport
        asked, subject = decode(encode(values), operation.input), "" if operation.subject == "host" else self.name

        async def last_event():
            last = [event async for event in transport.stream(operation, subject, asked)][-1]
            return getattr(last, "result", last)

        try:
            if operation.mode == "events":
                return drive(last_event())
            key = self.key if operation.effect == "once" else None
            return drive(transport.call(operation, subject, asked, body=self.body, key=key))
        except HutchError as error:
            return error


def _send_under_fault(stage, trial, send):
    """The first answer. A fault lasts until there is one, or until the host has been seen to wait for its end."""
    calls, pool = stage.calls, ThreadPoolExecutor(1)
    calls.arm()
    calls.until_quiet()
    calls.arm(trial.error, trial.call, for_good=trial.mode != "once")
    answer = pool.submit(send)
    pool.shutdown(wait=False)
    eventually(lambda: wait([answer], 0.02).done or calls.struck.is_set(), _PATIENCE)
    wait([answer], 0.5)
    calls.struck.wait(0.3)  # What the host does after its answer counts too.
    calls.until_quiet()
    if trial.mode == "until a restart":
        stage.restart()
    calls.disarm()
    assert wait([answer], _PATIENCE).done, "no answer came, though the fault had ended"
    return answer.result()


def _check_answer(stage, answer, count, allowed):
    if not isinstance(answer, HutchError):
        assert getattr(answer, "status", None) != "unknown", f"a result was forgotten: {answer}"
        effects = eventually(count, _PATIENCE) if stage.may_answer_early else count()
        assert effects == 1, f"it was acknowledged, and took effect {effects} times"
        return
    assert answer.code in allowed, f"{answer.code}: {answer}"
    effects = count()
    assert effects in (0, 1), f"it took effect {effects} times"
    says_nothing_happened = answer.code in _REFUSALS or "Nothing was" in answer.message
    if says_nothing_happened and "has ended" not in answer.message and not stage.may_answer_early:
        assert not effects, f"it took effect, and was refused with {answer.code}: {answer}"
    assert effects or answer.code not in _NOT_FOUND, f"{answer.code}: {answer}"


def _left_in_the_home(stage):
    folders = [stage.home / "store" / name for name in ("disks", "snapshots", "images", "steps", "scratch", "trash")]
    tables = "computers", "guests", "commands", "commits", "rewinds", "snapshots", "images"
    left = [str(path.relative_to(stage.home)) for folder in folders for path in folder.iterdir()]
    left += [f"secrets/{path.name}" for path in stage.home.glob("secrets/*")]
    return left + [f"a row of {table}" for table in tables if stage.query(f"SELECT 1 FROM {table}")]


def _held_by_this_process():
    held = collections.Counter()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            held[f"descriptor of {os.readlink(f'/proc/self/fd/{fd}').partition(':')[0]}"] += 1
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/children") as children:
            held.update(f"process {pid}" for pid in children.read().split())
    for parent in set(cgroups.find().values()):
        held.update(f"cgroup {name}" for name in os.listdir(parent) if name.startswith(f"hutch-{os.getpid()}-"))
    return held


def _check_nothing_is_left(stage):
    """What could not be cleared up at the time may wait for the host's next tidying, but not for its next start."""
    host = stage.host
    for project in host.compose.list():
        host.compose.down(project.name, volumes=True)
    for info in host.computers():
        with contextlib.suppress(ComputerNotFoundError):  # The host may be clearing up after a build.
            host.get(info.name).delete()
    for snapshot in host.snapshots.list():
        host.snapshots.delete(snapshot)
    for image in host.images.list():
        host.images.delete(image.digest)
    if stage.query("SELECT 1 FROM build_steps"):
        host.images.prune()
    for volume in host.volumes.list():
        host.volumes.delete(volume.name)
    for secret in host.secrets.list():
        host.secrets.delete(secret.name)
    for token in host.tokens.list().tokens:
        host.tokens.revoke(token.name)
    deadline = time.monotonic() + _PATIENCE
    while left := _left_in_the_home(stage):
        assert time.monotonic() < deadline, f"left in the home: {left}"
        stage.tidy()
        time.sleep(0.15)
    stage.leases.close()
    stage.close()


def attempt(stage, trial):
    """Make one trial and check it. Returns where each call was made that could have failed, by error."""
    operation, set_stage = SCENARIOS[trial.scenario]
    before = _held_by_this_process()
    stage.begin()
    stage.restarts = trial.mode == "until a restart"
    values, count = set_stage(stage)
    first = _send_under_fault(stage, trial, lambda: stage.send(operation, values))
    _check_answer(stage, first, count, _REFUSALS + _OTHER_FAULTS if trial.error else ())
    no_receipt = isinstance(first, HutchError) or trial.mode == "until a restart"
    unsure = ("outcome_unknown",) if no_receipt and OPERATIONS[operation].effect == "once" else ()
    deadline = time.monotonic() + _PATIENCE  # A result that the ledger refused is offered to it again only so often.
    while "has ended" in str(second := stage.send(operation, values)) and time.monotonic() < deadline:
        time.sleep(0.1)
    _check_answer(stage, second, count, (*unsure, *_NOT_FOUND))
    for info in stage.host.computers():
        if "hutch.build" in info.plan.labels:  # It is on its way out, and can wake only once.
            continue
        search = "find . /.hutch-rewind -name '.hutch*' 2>/dev/null; true"
        found = stage.host.get(info.name).exec(search, timeout_ms=60_000)
        assert (found.status, found.output.stdout) == ("succeeded", ""), f"a staged file was left: {found}"
    _check_nothing_is_left(stage)
    if _held_by_this_process() - before:
        gc.collect()
        assert not (leaked := _held_by_this_process() - before), f"leaked: {list(leaked)}"
    assert not stage.logged, stage.logged[0]
    return stage.calls.seen


@contextlib.contextmanager
def staged():
    with scratch() as folder, pytest.MonkeyPatch.context() as monkeypatch:
        stage = Stage(folder, monkeypatch)
        logging.root.addHandler(stage)
        try:
            stage.restart()  # What a first host opens for good is no leak.
            stage.close()
            yield stage
        finally:
            logging.root.removeHandler(stage)
            stage.restart()
            stage.close()


def trials_of(stage, scenario, errors=ERRORS, modes=MODES):
    seen = attempt(stage, Trial(scenario))
    return [
        Trial(scenario, error, (place, turn + 1), mode)
        for error in errors
        for place, times in sorted(seen[error].items())
        for turn in range(min(times, _TURNS))
        for mode in modes
    ]


def in_order(trials, seed):
    """Shuffled, but with each spot in the code once before any comes again, so that the first few cover much.

    Each trial draws its own lot, so one that comes or goes with the timing of a run does not move the others.
    """
    shuffled, times = sorted(trials, key=lambda trial: random.Random(f"{seed} {trial}").random()), collections.Counter()

    def turn(trial):
        place = trial.call[0]
        spot = trial.scenario if place.startswith(("BEGIN", "COMMIT")) else tuple(place.split(" < ")[:3])
        times[spot] += 1
        return times[spot]

    return sorted(shuffled, key=turn)


def sweep(scenarios=SCENARIOS, errors=ERRORS, modes=MODES, sample=None, seed=1):
    """Yields each trial, whether its fault struck, and what went wrong or None."""
    with staged() as stage:
        trials = []
        for scenario in scenarios:
            trials += trials_of(stage, scenario, errors, modes)
        for trial in in_order(trials, seed)[:sample]:
            try:
                attempt(stage, trial)
            except Exception as error:
                told = str(error) if isinstance(error, AssertionError) else traceback.format_exc(-4)
                yield trial, True, f"{trial}:\n{told}"
                stage.start_afresh()
            else:
                yield trial, bool(stage.calls.failed), None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS), metavar="NAME")
    parser.add_argument("--errors", nargs="+", choices=ERRORS, default=ERRORS)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--sample", type=int, help="make only this many trials")
    parser.add_argument("--seed", type=int, default=1)
    counts = collections.Counter(trials=0, struck=0, failed=0)
    for _, struck, failure in sweep(**vars(parser.parse_args())):
        counts.update(trials=1, struck=int(struck), failed=int(bool(failure)))
        if failure:
            print(failure, end="\n\n", flush=True)
    print(dict(counts))
    raise SystemExit(bool(counts["failed"]))
