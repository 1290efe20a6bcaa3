"""A seeded storm: concurrent work on Computers while hosts and guests are killed and connections are cut.

Each worker keeps what it was told. When the storm is over, `history.py` compares that with what is in the Computers.
Run it alone for a long storm: `python -m faults.harness --kills 1000`, from the tests folder.
"""

import argparse
import collections
import contextlib
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from faults import history, leaks, work
from hosts import Host
from relay import Relay

import hutch


class Storm:
    def __init__(self, seed, host):
        self.random, self.host = random.Random(seed), host
        self.names = ["one", "two"]
        self.faults = collections.Counter()
        self.calm = threading.Event()

    def run(self, kills):
        """Returns each Computer's record of what was acknowledged."""
        records = {name: history.Record() for name in self.names}
        for name in self.names:
            work.prepare(self.host.client.computer(name))
        with Relay(self.host.port) as relay, ThreadPoolExecutor(len(work.KINDS) * len(records)) as pool:
            client = hutch.connect(relay.url, self.host.token, retry_seconds=120)
            workers = [
                pool.submit(self._work, kind, client.get(name), record, random.Random(self.random.random()))
                for name, record in records.items()
                for kind in work.KINDS
            ]
            try:
                while self.faults["host"] + self.faults["guest"] < kills and not any(w.done() for w in workers):
                    time.sleep(self.random.uniform(0.02, 0.6))
                    self._strike(relay)
            finally:
                self.calm.set()
            for worker in workers:
                worker.result()
            client.close()
        return records

    def _work(self, kind, computer, record, chance):
        step = 0
        while not self.calm.is_set():
            kind(computer, record, step := step + 1, chance)
            self.calm.wait(chance.uniform(0, 0.05))

    def _strike(self, relay):
        fault = self.random.choice(["host", "host", "guest", "guest", "both", "cut", "reply"])
        name = self.random.choice(self.names)
        if fault in ("host", "both"):
            self.host.kill()
            self.faults["host"] += 1
        if fault in ("guest", "both"):
            for process in leaks.live_guests(self.host, name):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)
                    self.faults["guest"] += 1
        if fault in ("host", "both"):
            self.host.start()
        elif fault == "cut":
            relay.cut()
            self.faults["cut"] += 1
        elif fault == "reply":
            relay.drop_replies += 3
            self.faults["reply"] += 3


def weather(seed, kills, **options):
    """Run a storm and check its history. Returns the counts of faults and of work."""
    mark = f"storm-{os.urandom(6).hex()}"
    with Host(env={"STORM": mark, **options.pop("env", {})}, **options) as host:
        storm = Storm(seed, host)
        records = storm.run(kills)
        done = collections.Counter()
        for name, record in records.items():
            done += history.check(host.client, host.client.get(name), record)
        leaks.check(host, mark)
    return storm.faults, done


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--kills", type=int, default=100)
    for counts in weather(**vars(parser.parse_args())):
        print(dict(sorted(counts.items())))
