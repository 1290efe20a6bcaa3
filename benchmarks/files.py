"""Files: a small write and read, an edit, grep, transfers, and the last page of a large folder."""

import os
import subprocess

from measure import QUICK, medians, ratio, report, running_host, scratch, spawn

MIB = 1024 * 1024
FILES, ENTRIES, LARGE_MIB = (2_000, 10_000, 64) if QUICK else (20_000, 100_000, 1024)


def write_and_read(files, text="x" * 4095 + "\n"):
    files.write("small", text)
    assert files.read("small").content == text


def small(files):
    ours, bash = medians(300, lambda: write_and_read(files), spawn("bash", "-c", "true"))
    ratio("a durable 4 KiB write and a read", ours, "a direct `bash -c true`", bash, within=2)
    ours, bash = medians(300, lambda: files.edit("small", "\n", "x\n"), spawn("bash", "-c", "true"))
    ratio("an edit of 4 KiB, with its receipt", ours, "a direct `bash -c true`", bash)


def make_tree(folder, count):
    """Source files in `tree`, of which one in 200 has a needle."""
    for number in range(count):
        os.makedirs(parent := f"{folder}/tree/{number % 20}/{number % 400}", exist_ok=True)
        with open(f"{parent}/{number}.py", "w") as file:
            file.writelines(f"def function_{number}_{line}(value): return value + {line}\n" for line in range(100))
            file.write("# a needle\n" if number % 200 == 0 else "")


def make_large(folder, size_mib):
    with open(f"{folder}/large", "wb") as file:
        for _ in range(size_mib):
            file.write(os.urandom(MIB))


def tree(files, folder):
    make_tree(folder, FILES)
    names = (f"copy{number}" for number in range(100))
    copy = f"cp -a {folder}/tree $(mktemp -d -p {folder}) && sync -f {folder}"
    ours, theirs = medians(1, lambda: files.upload(f"{folder}/tree", next(names)), spawn("sh", "-c", copy))
    ratio(f"uploading {FILES:,} files", ours, "`cp -a` and `sync`", theirs)

    def grep():
        assert len(files.grep("copy0", "needle").matches) == FILES // 200

    options = "--no-config", "--hidden", "--no-ignore", "--glob=!.git/", "--fixed-strings", "--line-number"
    ours, theirs = medians(15, grep, spawn("rg", *options, "needle", f"{folder}/tree"))
    ratio(f"grep over {FILES:,} files", ours, "bare ripgrep", theirs, within=1.5)


def peak_mib(pid):
    with open(f"/proc/{pid}/status") as file:
        return next(int(line.split()[1]) for line in file if line.startswith("VmHWM:")) / 1024


def large(files, folder, pid):
    make_large(folder, LARGE_MIB)
    before = peak_mib(pid)
    inward, outward, copy = medians(
        3,
        lambda: files.upload(f"{folder}/large", "large"),
        lambda: files.download("large", f"{folder}/back"),
        spawn("sh", "-c", "cp large copy && sync copy", cwd=folder),
    )
    subprocess.run(["cmp", "large", "back"], cwd=folder, check=True)
    for way, took in (("in", inward), ("out", outward)):
        ratio(f"{LARGE_MIB:,} MiB {way}, at {LARGE_MIB / took:.0f} MiB/s", took, "`cp` and `sync`", copy, within=1.3)
    growth = peak_mib(pid) - before
    report("the host's peak memory meanwhile", f"{growth:+.1f} MiB", "under 100 MiB more", growth < 100)


def page(computer, folder):
    fill = f"mkdir many && cd many && seq {ENTRIES} | xargs touch"
    subprocess.run(["sh", "-c", fill], cwd=folder, check=True)
    computer.bash(fill, timeout_ms=300_000)

    def last_page():
        listed = computer.files.list("many", offset=ENTRIES - 100)
        assert len(listed.entries) == 100 and listed.next_offset is None

    ours, theirs = medians(15, last_page, spawn("ls", f"{folder}/many", env={"PATH": os.defpath, "LC_ALL": "C"}))
    ratio(f"the last page of {ENTRIES:,} entries", ours, "`ls`", theirs, within=2)


def main():
    with running_host() as client, client.computer() as computer, scratch() as folder:
        small(computer.files)
        large(computer.files, folder, client.info().pid)
        tree(computer.files, folder)
        page(computer, folder)


if __name__ == "__main__":
    main()
