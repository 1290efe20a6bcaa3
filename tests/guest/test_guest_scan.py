"""The walk that snapshots, sync, archives and globs share."""

import os
import stat

from hutch.guest import scan


def everything(top):
    for entry in scan.walk(str(top)):
        if stat.S_ISDIR(entry.status().st_mode):
            entry.enter(entry.names())
        yield entry


def open_descriptors():
    """Of folders. Other tests' threads and garbage open and close sockets at any time."""
    return sum(os.path.isdir(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))


def test_a_tree_deeper_than_a_path_is_walked_with_few_descriptors(tmp_path):
    name, depth = "d" * 50, 200
    fd = os.open(tmp_path, os.O_RDONLY)
    for _ in range(depth):
        os.mkdir(name, dir_fd=fd)
        os.symlink(tmp_path, "last", dir_fd=fd)  # The walk comes to it on its way back up.
        above, fd = fd, os.open(name, os.O_RDONLY, dir_fd=fd)
        os.close(above)
    os.close(fd)
    before = open_descriptors()
    paths, descriptors = zip(*[(entry.path, open_descriptors()) for entry in everything(tmp_path)], strict=True)
    folders = [f"/{name}" * level for level in range(depth + 1)]
    assert list(paths) == folders + [f"{folder}/last" for folder in reversed(folders[:-1])]
    assert max(descriptors) - before <= 64
    assert open_descriptors() == before


def test_a_folder_that_becomes_a_symlink_does_not_lead_outside(tmp_path):
    for path in ("top/folder/own", "outside/own/other"):
        (tmp_path / path).mkdir(parents=True)
    paths = []
    for entry in everything(tmp_path / "top"):
        paths.append(entry.path)
        if entry.name == "folder":
            (tmp_path / "top/folder").rename(tmp_path / "moved")
            (tmp_path / "top/folder").symlink_to(tmp_path / "outside")
    assert paths == ["", "/folder", "/folder/own"]


def test_a_walk_that_is_left_early_closes_its_folders(tmp_path):
    (tmp_path / "a/b/c").mkdir(parents=True)
    before = open_descriptors()
    assert any(entry.name == "b" for entry in everything(tmp_path))
    assert open_descriptors() == before
