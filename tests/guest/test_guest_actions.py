"""The table of actions, its handlers, and what a guest loads."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import grimp
import pytest

import hutch
from hutch.channel import actions, envelope
from hutch.guest.calls import Refused
from hutch.guest.handlers import HANDLERS, find_handler

ACTIONS = {constant: row for constant, row in vars(actions).items() if isinstance(row, actions.Action)}
RELEASED = {
    "jobs": "start wait follow read write end survey listening shutdown",
    "terminals": "start survey write resize signal hang_up",
    "files": "read export stat list",
    "files_glob": "find",
    "files_grep": "find",
    "files_tree": "mkdir remove move",
    "files_archive": "pack unpack",
    "files_commit": "write look stage apply discard",
    "workspace": "scan send apply sweep",
    "snapshots": "pause manifest read",
    "relay": "connect",
    "egress": "listen accept",
    "usage": "read curb",
}


def test_the_released_wire_names_stay():
    released = [f"{group}.{name}" for group, names in RELEASED.items() for name in names.split()]
    assert {action.name for action in ACTIONS.values()} >= set(released)
    for constant, action in ACTIONS.items():
        assert constant == action.name.upper().replace(".", "_")
        assert action.kind in envelope.OPERATION_KINDS


def test_each_action_has_one_handler_which_takes_its_header():
    assert HANDLERS.keys() == {action.name for action in ACTIONS.values()}
    assert len({find_handler(name) for name in HANDLERS}) == len(HANDLERS)
    for constant, action in ACTIONS.items():
        module, function = HANDLERS[action.name]
        source = inspect.getsource(sys.modules[f"hutch.guest.{module}"])
        (header,) = re.findall(rf"^def {function}\(call: Call\[(.*?)\]", source, re.MULTILINE)
        assert inspect.get_annotations(actions)[constant] == f"Action[{header}]"


def test_an_unknown_action_is_refused():
    with pytest.raises(Refused, match=r"lacks `jobs\.dance`"):
        find_handler("jobs.dance")


def loaded_by(code):
    """The modules that `code` loads in a bare interpreter, where `hutch` is an empty package, as in a guest."""
    script = f"""
import os, sys
sys.modules["hutch"] = type(sys)("hutch")
sys.modules["hutch"].__path__ = [sys.argv[1]]
before = set(sys.modules)
{code}
print(*[name for name in sys.modules.keys() - before if getattr(sys.modules[name], "__file__", "").endswith(".py")])
"""
    argv = [sys.executable, "-ISB", "-c", script, Path(hutch.__file__).parent]
    return set(subprocess.run(argv, capture_output=True, text=True, check=True).stdout.split())


def test_a_boot_loads_no_standard_module_that_is_written_in_python():
    loaded = loaded_by("import hutch.guest.main")
    assert {name for name in loaded if not name.startswith("hutch.")} <= {"__future__"}


def test_no_handler_loads_the_headers():
    loaded = loaded_by("from hutch.guest.handlers import *\nfor action in HANDLERS: find_handler(action)")
    assert "hutch.guest.files.archive" in loaded
    assert "hutch.channel.headers" not in loaded


def test_no_import_cycle_even_for_types():
    graph = grimp.build_graph("hutch", exclude_type_checking_imports=False, cache_dir=None)
    for module in graph.find_descendants("hutch.guest") | graph.find_descendants("hutch.channel"):
        for imported in graph.find_modules_directly_imported_by(module):
            assert not graph.chain_exists(imported, module), f"{module} and {imported} import each other"
