"""A watch under strain: it says what it missed, and leaves nothing behind."""

import contextlib
import subprocess
from pathlib import Path

from files.refusals import refused
from hosts import Host, descendants, eventually, run

import hutch
from hutch.contract.files import MAX_WATCHES
from hutch.host.files import watching


def until_missed(events):
    return next(event for event in events if event.kind == "missed").reason


def test_a_slow_reader_is_told_and_the_watch_goes_on(computer):
    events = computer.files.watch()
    next(events)
    count = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) + 40_000
    touch = f"import os\nfor n in range({count}): os.utime('ab'[n % 2] * 250)"
    run(computer, f'touch {"a" * 250} {"b" * 250}; python3 -c "{touch}"; mkdir late')
    assert until_missed(events) == "overflow"
    computer.files.write("late/f", "")
    assert any(event.path == "/workspace/late/f" for event in events)
    events.close()


def test_watches_are_limited_leak_nothing_and_outlast_a_killed_host():
    with Host() as host:
        computer = host.client.computer("dev")

        def instances():
            found = 0
            (guest,) = host.guest_pids("dev")
            for pid in (guest, *descendants(guest)):
                for fd in Path(f"/proc/{pid}/fdinfo").iterdir():
                    with contextlib.suppress(FileNotFoundError):
                        found += "inotify" in fd.read_text()
            return found

        kept, *others = watches = [computer.files.watch() for _ in range(MAX_WATCHES)]
        assert {next(watch).kind for watch in watches} == {"ready"}
        refused("process_limit", next, computer.files.watch())
        assert instances() == MAX_WATCHES
        for watch in others:
            watch.close()
        eventually(lambda: instances() == 1)
        host.restart()
        assert until_missed(kept) == "disconnected"
        eventually(lambda: instances() == 1)
        with subprocess.Popen(host.command("watch", "dev"), env=host.env, stdout=subprocess.PIPE, text=True) as cli:
            assert cli.stdout.readline() == "ready    /workspace\n"
            computer.files.mkdir("a\nb")
            assert cli.stdout.readline() == "created  '/workspace/a\\nb/'\n"
            computer.delete()
            assert (cli.stdout.read(), cli.wait(60)) == ("ended    /workspace (stopped)\n", 0)
        assert [event.kind for event in kept] == ["created", "ended"]


async def test_too_many_folders_and_a_cut_link_are_told(folder, monkeypatch):
    monkeypatch.setattr(watching, "MAX_WATCHED_FOLDERS", 2)
    links, real_event = [], watching._event
    monkeypatch.setattr(watching, "_event", lambda link, *rest: links.append(link) or real_event(link, *rest))
    async with hutch.AsyncHost(folder / "home") as host:
        computer = await host.computer("dev")
        async with contextlib.aclosing(computer.files.watch()) as events:
            assert (await anext(events)).kind == "ready"
            await computer.files.mkdir("a/b")
            while (missed := await anext(events)).kind != "missed":
                pass
            assert missed.reason == "limit"
            links[0]._transport._loop.call_soon_threadsafe(links[0].close)
            while (await anext(events)).reason != "disconnected":
                pass
            assert (await anext(events)).reason == "limit"
        await computer.delete()


def test_a_folder_that_is_moved_away_takes_just_what_is_in_it_out_of_the_watch(computer):
    kept = ["a-b", "a.b", "a0", "ab/c"]
    run(computer, f"mkdir -p top/a/b/c && cd top && mkdir -p {' '.join(kept)}")
    with contextlib.closing(computer.files.watch("top")) as events:
        next(events)
        run(computer, "mv top/a away")
        assert next(events).kind == "removed"
        run(computer, f"mkdir away/new away/b/c/new; cd top; for each in {' '.join(kept)} .; do mkdir $each/new; done")
        seen = [next(events).path.removeprefix("/workspace/top/") for _ in range(len(kept) + 1)]
        assert seen == [*(f"{each}/new" for each in kept), "new"]
