"""Describing a Computer's files from inside it, with none of Hutch's code."""

from hosts import run

_DESCRIBE = r"""
import hashlib, os, stat, sys
names = {}
def describe(path):
    status = os.lstat(path)
    mode, more = status.st_mode, [status.st_mtime_ns]
    if stat.S_ISLNK(mode):
        more.append(os.readlink(path))
    elif not stat.S_ISFIFO(mode):
        needed = 0o500 if stat.S_ISDIR(mode) else 0o400
        if locked := mode & needed != needed:
            os.chmod(path, mode | needed)
        more.append([(name, os.getxattr(path, name)) for name in sorted(os.listxattr(path))])
        if stat.S_ISDIR(mode):
            del more[0]
            for name in sorted(os.listdir(path)):
                describe(os.path.join(path, name))
        else:
            more += hashlib.md5(open(path, "rb").read()).hexdigest(), names.setdefault(status.st_ino, path)
        if locked:
            os.chmod(path, mode)
    print(path, oct(mode), status.st_uid, status.st_gid, *more)
for top in sys.argv[1:]:
    if os.path.lexists(top):
        describe(os.fsencode(top))
"""


def describing(tops="/workspace"):
    return f"python3 -SE - {tops} <<'EOF'\n{_DESCRIBE}\nEOF"


def state(computer, tops="/workspace"):
    return run(computer, describing(tops), cwd="/").splitlines()


def newest(computer):
    return computer.steps.get(-1).number


def story(computer, after=0):
    """Each step's kind, and its files with a mark and without /workspace."""
    return [
        (step.kind, *[
            mark + path.removeprefix("/workspace/")
            for mark, paths in (("+", step.added), ("~", step.changed), ("-", step.deleted))
            for path in paths
        ])
        for step in computer.steps.list(after=after).steps
    ]  # fmt: skip
