import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from faults.work import UNSURE
from hosts import eventually, run


def test_a_guest_that_is_killed_among_writes_leaves_no_staged_file(each_host):
    over, written = threading.Event(), []

    def write(number):
        for step in itertools.count():
            with contextlib.suppress(*UNSURE):
                written.append(computer.files.write(f"folder/{number}", str(step)))
            if over.is_set():
                return

    with each_host.client.computer() as computer, ThreadPoolExecutor(8) as pool:
        writers = pool.map(write, range(8))
        try:
            for _ in range(15):
                written.clear()
                eventually(lambda: len(written) > 24)
                each_host.kill_guest(computer.name)
        finally:
            over.set()
        list(writers)
        assert run(computer, "ls -A folder").split() == list("01234567")
