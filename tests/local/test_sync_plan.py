"""The sync's decisions, on made-up trees."""

import hashlib

from hypothesis import given, settings
from hypothesis import strategies as st

from hutch.host.workspace import plan

FOLDER = b"d755"


def file(text, mode=b"644"):
    return b"f%b 1 %b" % (mode, hashlib.sha256(text.encode()).hexdigest().encode())


def beneath(tree, path):
    return [other for other in tree if other.startswith(path + b"/")]


def edited(tree, edits):
    tree = dict(tree)
    for path, version in edits:
        parent = path.rpartition(b"/")[0]
        if not parent or tree.get(parent, b"")[:1] == b"d":
            for gone in [path, *(beneath(tree, path) if version[:1] != b"d" else [])]:
                tree.pop(gone, None)
            tree.update({path: version} if version else {})
    return tree


def take(tree, steps, agreed):
    """As a file system would, which refuses a missing parent and a folder that is not empty."""
    for path, old, new, aside in steps:
        parent, slash, _ = path.rpartition(b"/")
        assert tree.get(path, b"") == old and (not parent or tree[parent][:1] == b"d")
        for moved in [path, *beneath(tree, path)] if aside else []:
            tree[parent + slash + aside + moved[len(path) :]] = tree.pop(moved)
        assert new[:1] == b"d" or not beneath(tree, path)
        for side in (tree, agreed):
            side.pop(path, None)
            side.update({path: new} if new else {})


def settle(first, attached, agreed, order="oh"):
    """Push and pull in `order`, and return the conflicts."""
    conflicts = {}
    for direction in order:
        for _ in range(2):
            made = plan.make({*first, *attached, *agreed}, first, attached, agreed, "there")
            agreed.update(made.agreed)
            conflicts |= made.conflicts
            take(attached, made.outward if conflicts or direction == "o" else [], agreed)
            take(first, made.homeward if conflicts or direction == "h" else [], agreed)
    return conflicts


def edits(side):
    paths = st.lists(st.sampled_from([b"a", b"a.b", b"c"]), min_size=1, max_size=3).map(b"/".join)
    versions = [b"", FOLDER, FOLDER, b"d700", file("same"), file("same", b"755"), file(side), b"l" + side.encode()]
    return st.lists(st.tuples(paths, st.sampled_from(versions)), max_size=12)


@settings(max_examples=400)
@given(edits("before"), edits("first"), edits("attached"), st.sampled_from(["oh", "ho"]))
def test_any_edits_on_both_sides_converge_and_nothing_new_is_lost(start, here, there, order):
    agreed = edited({b"a": FOLDER, b"a/a": FOLDER, b"a/c": file("old"), b"c": FOLDER}, start)
    first, attached = edited(agreed, here), edited(agreed, there)
    sides = [dict(first), dict(attached)]
    new = {v[4:] or v for side in sides for path, v in side.items() if v != agreed.get(path) and v[:1] != b"d"}
    one_sided = sides[1] == agreed
    conflicts = settle(first, attached, agreed, order)
    assert first == attached == {path: version for path, version in agreed.items() if version}
    assert new <= {version[4:] or version for version in first.values()}
    assert not one_sided or (first == sides[0] and not conflicts)


def test_a_deleted_folder_keeps_only_what_is_new_in_it():
    agreed = {b"d": FOLDER, b"d/old": file("old")}
    first, attached = {}, agreed | {b"d/new": file("new")}
    assert settle(first, attached, agreed) == {b"d": b""}
    assert first == attached == {b"d": FOLDER, b"d/new": file("new")}


def test_what_is_under_an_unreadable_folder_is_not_taken_for_deleted():
    agreed = {b"d": FOLDER, b"d/kept": file("kept")}
    made = plan.make(agreed, agreed, {b"d": b"!"}, agreed, "there")
    assert made == plan.Plan(stuck_there=[b"d"])
