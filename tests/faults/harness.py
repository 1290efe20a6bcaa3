"""A seeded storm: the work of `work.py` goes on side by side on several Computers, under the faults of `strikes.py`.

Each worker keeps what it was told. After each round of faults, `history.py` compares that with what is in the
Computers. Run it alone for a long storm: `python -m faults.harness --faults 5000`, from the tests folder.
"""

import argparse
import collections
import itertools
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from faults import history, leaks, work
from faults.record import Record
from faults.strikes import STRIKES
from hosts import Host
from images import samples
from relay import Relay
from vm import cached

import hutch

_FAULTS_IN_A_ROUND = 250


class Place(NamedTuple):
    plan: dict
    share: float = 1
    """Of the work, and of the faults that hit a guest."""


PLACES = {
    "plain": Place({}),
    "image": Place({"image": "busybox"}),
    "steps": Place({"steps": True}),
    "vm": Place({"backends": [cached.BACKEND]}, share=0.1),
}


class Storm:
    """One round, on new Computers."""

    def __init__(self, chance, host, places, strikes, kinds):
        self.random, self.host, self.strikes, self.kinds = chance, host, strikes, kinds
        self.records = {name: Record() for name in places}
        self.relay = Relay(host.port)
        self._progress, self._steps, self._calm = threading.Condition(), 0, False

    def victim(self):
        return self.random.choices(list(self.records), [PLACES[name].share for name in self.records])[0]

    def run(self, faults, steps_between):
        """Returns the count of each fault."""
        for name in self.records:
            work.prepare(self.host.client.computer(name, **PLACES[name].plan))
        struck, deck = collections.Counter(), []
        with (
            self.relay,
            hutch.connect(self.relay.url, self.host.token, retry_seconds=120) as client,
            ThreadPoolExecutor(len(self.kinds) * len(self.records)) as pool,
        ):
            for record in self.records.values():
                record.client = client
            workers = [
                pool.submit(self._work, kind, client.get(name), random.Random(self.random.random()))
                for name in self.records
                for kind in self.kinds
            ]
            try:
                while struck.total() < faults and not any(worker.done() for worker in workers):
                    self._let_work(self.random.randint(*steps_between), seconds=10)
                    time.sleep(self.random.uniform(0, 0.02))
                    if not deck:  # Dealt like cards, so that a short storm has every kind.
                        deck = [strike for strike, share in self.strikes.items() for _ in range(share)]
                        self.random.shuffle(deck)
                    if (strike := deck.pop())(self) is not False:
                        struck[strike.__name__] += 1
            finally:
                with self._progress:
                    self._calm = True
                    self._progress.notify_all()
            for worker in workers:
                worker.result()
        return struck

    def _let_work(self, steps, seconds=None):
        """All is paced by steps of work and not by time, so that a storm has the same mix on a slow machine."""
        with self._progress:
            goal = self._steps + steps
            self._progress.wait_for(lambda: self._steps >= goal or self._calm, seconds)

    def _work(self, kind, computer, chance):
        share = PLACES[computer.name].share / max(PLACES[name].share for name in self.records)
        every = self.kinds[kind] / share
        self._let_work(int(chance.uniform(0, min(every, 100 / share))))  # Early, so that a short storm has every kind.
        for step in itertools.count(1):
            if self._calm:
                return
            kind(computer, self.records[computer.name], step, chance)
            with self._progress:
                self._steps += 1
                self._progress.notify_all()
            self._let_work(int(chance.uniform(0, 2 * every)))

    def check(self):
        """Returns counts of the work that was checked. Nothing of the round is left."""
        client, done = self.host.client, collections.Counter()
        for name, record in self.records.items():
            done += history.check(client.get(name), record)
        leased = {name for (name,) in self.host.query("SELECT name FROM computers JOIN owned ON computer = id")}
        for name, record in self.records.items():
            assert leased.isdisjoint(record.kept), "keeps were lost"
            for each in (name, *record.kept):
                client.get(each).delete()
        for snapshot in client.snapshots.list():
            client.snapshots.delete(snapshot)
        assert not client.computers(), "a fork was left"
        return done


def weather(
    seed,
    faults,
    places=("plain", "image", "steps"),
    strikes=STRIKES,
    steps_between=(1, 10),
    kinds=work.KINDS,
    **options,
):
    """Run a storm and check its history. Returns the counts of faults and of work."""
    mark, chance = f"storm-{os.urandom(6).hex()}", random.Random(seed)
    struck, done, began = collections.Counter(), collections.Counter(), time.monotonic()
    with Host(env={"STORM": mark, **options.pop("env", {})}, **options) as host:
        if "image" in places:
            (host.folder / "image").write_bytes(samples.archive(samples.tar(*samples.busybox())))
            host.client.images.import_(host.folder / "image", name="busybox")
        if "vm" in places:
            cached.install(host)
        while left := faults - struck.total():
            storm = Storm(chance, host, places, strikes, kinds)
            struck += storm.run(min(left, _FAULTS_IN_A_ROUND), steps_between)
            done += storm.check()
            print(f"{struck.total()} faults in {time.monotonic() - began:.0f} s", file=sys.stderr)
        leaks.check(host, mark)
    return struck, done


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--places", nargs="+", choices=PLACES, default=list(PLACES))
    for counts in weather(**vars(parser.parse_args())):
        print(dict(sorted(counts.items())))
