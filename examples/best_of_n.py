"""Set a task up once, then try several fixes side by side, each in a fork of its own.

Give `Fleet` a Dask client, and the same program runs on a cluster.
"""

import hutch
from hutch.fleet import Fleet

FIXES = ["a * b", "a + b", "b - a", "sum([a, b], 1)"]


def attempt(computer, fix):
    computer.files.edit("add.py", "a - b", fix)
    return computer.bash("python3 check.py", timeout_ms=60_000).status == "succeeded"


with hutch.connect() as client:
    with client.computer() as computer:
        computer.files.write("add.py", "def add(a, b):\n    return a - b\n")
        computer.files.write("check.py", "from add import add\nassert add(2, 3) == 5\n")
        snapshot = computer.snapshots.create()
    for outcome in Fleet().map(attempt, FIXES, snapshot=snapshot.id):
        print(f"{outcome.item}: {outcome.error or ('passes' if outcome.value else 'fails')}")
    client.snapshots.delete(snapshot.id)
