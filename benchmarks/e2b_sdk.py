"""E2B's SDK beside Hutch's own, on one host. Each client's own processor time is taken off what it measures."""

import os
import statistics
import time

from e2b import Sandbox
from measure import QUICK, ratio, running_host

MIB = 4 if QUICK else 100


def compare(what, rounds, through_e2b, own, after=lambda: None):
    def timed(work):
        began, used = time.perf_counter(), time.process_time()
        work()
        whole, client = time.perf_counter() - began, time.process_time() - used
        after()
        return whole, whole - client

    rows = [[*timed(through_e2b), *timed(own)] for _ in range(1 + (3 if QUICK else rounds))][1:]
    whole, rest, own_whole, own_rest = map(statistics.median, zip(*rows, strict=True))
    ratio(f"{what}, less the client's time", rest, "Hutch's SDK", own_rest, within=1.5)
    ratio(f"{what}, in all", whole, "Hutch's SDK", own_whole)


def starts(client):
    endings = []

    def end():
        endings.pop()()

    def through_e2b():
        endings.append((sandbox := Sandbox.create()).kill)
        sandbox.commands.run("echo up")

    def own():
        endings.append((computer := client.computer(user="user", sudo=True)).delete)
        computer.bash("echo up")

    compare("create to first output", 20, through_e2b, own, end)


def warm(client):
    data = os.urandom(MIB << 20)
    with Sandbox.create() as sandbox, client.computer(user="user", sudo=True) as computer:
        compare("a warm command", 150, lambda: sandbox.commands.run("echo hi"), lambda: computer.bash("echo hi"))
        compare(
            f"writing {MIB} MiB",
            3,
            lambda: sandbox.files.write("big", data),
            lambda: computer.files.write_bytes("big", data),
        )
        compare(
            f"reading {MIB} MiB", 3, lambda: sandbox.files.read("big", "bytes"), lambda: computer.files.read_all("big")
        )


if __name__ == "__main__":
    with running_host() as client:
        for name in [name for name in os.environ if name.startswith("E2B_") or name.lower().endswith("_proxy")]:
            del os.environ[name]
        os.environ |= client.serve_e2b(allow=[]).env
        starts(client)
        warm(client)
