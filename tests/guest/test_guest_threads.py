"""A thread that has done its work waits for the next, unless it was changed or a job needs its place."""

import os
import queue
import threading

import pytest
from hosts import eventually

from hutch.guest import threads


@pytest.fixture(autouse=True)
def threads_wait_until_ended(monkeypatch):
    monkeypatch.setattr(threads, "_WAIT_SECONDS", 600)
    yield
    threads.end_waiting()


def thread_of(work=lambda: None):
    ran = queue.SimpleQueue()
    threads.run(lambda: (work(), ran.put(threading.get_native_id())))
    return ran.get(timeout=30)


def wait_for_end(thread):
    eventually(lambda: not os.path.exists(f"/proc/self/task/{thread}"))


def test_the_next_work_gets_the_waiting_thread_and_no_work_waits_for_a_busy_one():
    first, done = thread_of(), threading.Event()
    eventually(lambda: threads._waiting)
    assert thread_of() == first
    eventually(lambda: threads._waiting)
    threads.run(done.wait)
    second = thread_of()
    assert second != first
    eventually(lambda: threads._waiting)
    done.set()
    wait_for_end(first)
    threads.end_waiting()
    wait_for_end(second)


def test_a_thread_that_was_changed_ends():
    wait_for_end(thread_of(threads.never_reuse))
    assert not threads._waiting


def test_a_thread_that_was_busy_when_a_job_began_ends():
    wait_for_end(thread_of(threads.end_waiting))


def test_no_work_is_lost_to_a_thread_whose_wait_ends(monkeypatch):
    monkeypatch.setattr(threads, "_WAIT_SECONDS", 1e-6)
    for thread in {thread_of() for _ in range(2000)}:
        wait_for_end(thread)
