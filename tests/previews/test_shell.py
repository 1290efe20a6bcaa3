"""`hutch shell`, as a person uses it: under tmux, by keys and by what the screen shows."""

import json
import re
import shlex
import subprocess

import pytest
from hosts import eventually
from needs import needs


class Window:
    """A tmux server of the test's own, with one pane that runs sh."""

    def __init__(self, host, folder):
        self._host, self._socket = host, folder / "tmux"
        self.tmux("-f", "/dev/null", "new-session", "-d", "-x", "100", "-y", "30", "env PS1='outside> ' sh")

    def tmux(self, *arguments):
        env = self._host.env | {"LANG": "C.UTF-8", "LC_ALL": "C.UTF-8", "SHELL": "/bin/sh"}
        command = ["tmux", "-S", self._socket, *arguments]
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout

    def keys(self, *keys):
        self.tmux("send-keys", *keys)

    def line(self, text):
        self.keys("-l", text)
        self.keys("Enter")

    def hutch(self, *arguments):
        self.line(f"clear; {shlex.join(self._host.command(*arguments))}; echo left with $?")

    def shows(self, pattern):
        try:
            return eventually(lambda: re.search(pattern, self.tmux("capture-pane", "-pJ"), re.MULTILINE), 60)
        except AssertionError:
            pytest.fail(f"no {pattern!r} on the screen:\n{self.tmux('capture-pane', '-pJ')}")


@pytest.fixture
def window(host, folder):
    needs("tmux")
    made = Window(host, folder)
    yield made
    made.tmux("kill-server")


def test_vim_and_python_work_and_the_exit_code_comes_out(window, computer, folder):
    needs("vim")
    window.line(f"stty -g > {folder}/modes")
    window.hutch("shell", computer.name)
    window.shows(rf"^{computer.name}:/workspace\$")

    window.line("vim notes.txt")
    window.shows(r"^~ *\n~")
    window.keys("-l", "ihéllo\rwörld")
    window.keys("Up", "End", "!", "Escape")
    window.shows(r"^héllo! *\nwörld")
    window.tmux("resize-window", "-x", "70", "-y", "20")
    eventually(lambda: computer.terminals.list().terminals[0].rows == 20)
    window.line(':echo &columns . "x" . &lines')
    window.shows("^70x20")
    window.line(":wq")
    window.shows(r"vim notes.txt *\n.*workspace\$")
    assert computer.files.read("notes.txt").content == "héllo!\nwörld\n"

    window.line("clear; python3 -q")
    window.shows("^>>>")
    window.line("6 * 7")
    window.shows(r"^42 *\n>>>")
    window.keys("Up", "BSpace", "8", "Enter")
    window.shows(r"^48 *\n>>>")
    window.line("import time; print(7 * 8); time.sleep(600)")
    window.shows("^56")
    window.keys("C-c")
    window.shows(r"^KeyboardInterrupt *\n>>>")
    window.keys("C-d")
    window.shows(r"workspace\$\s*\Z")

    window.line("exit 5")
    window.shows("^left with 5")
    window.line(f'[ "$(stty -g)" = "$(cat {folder}/modes)" ] && echo modes $((6*7))')
    window.shows("^modes 42")


def test_detaching_from_vim_restores_the_screen_and_attaching_brings_it_back(host, window, computer):
    needs("vim")
    window.hutch("shell", computer.name, "--cwd", "/tmp", "vim", "-n", "a file")
    window.shows(r"^~ *\n~")
    window.keys("-l", "ikept\r~~\r~x\r")
    window.shows(r"^kept *\n~ *\n~x")
    window.keys("-l", "~.")
    ending = window.shows(rf"^Detached\. Go back with: hutch shell {computer.name} --attach (\w+)\s+left with 0")[1]
    assert window.tmux("display", "-p", "#{alternate_on}#{keypad_cursor_flag}#{mouse_any_flag}") == "000\n"
    (listed,) = json.loads(host.cli("shell", computer.name, "--list", "--json").stdout)
    assert (listed["command"], listed["state"]) == ("vim -n 'a file'", "running")
    assert ending in host.cli("shell", computer.name, "--list").stdout

    window.hutch("shell", computer.name, "--attach", ending)
    window.shows("^kept")
    window.keys("-l", "end")
    window.shows("^end")
    window.keys("Escape")
    window.line(":wq")
    window.shows("^left with 0")
    assert computer.files.read("/tmp/a file").content == "kept\n~\n~x\nend\n"  # No answer to a query was typed.


def test_a_closed_window_only_detaches_and_a_sleep_is_told(host, window, computer):
    window.hutch("shell", computer.name)
    window.shows(r"workspace\$")
    window.tmux("respawn-pane", "-k", "sh")
    eventually(lambda: computer.terminals.list().terminals[0].viewers == 0)
    (terminal,) = computer.terminals.list().terminals
    assert terminal.state == "running"
    assert host.cli("shell", computer.name, "--close", terminal.id).returncode == 0
    assert computer.terminals.list().terminals[0].state == "exited"

    window.hutch("shell", computer.name)
    window.shows(r"workspace\$")
    computer.sleep()
    window.shows(r"^hutch: The terminal ended when .* was put to sleep.*\s+left with 1")


def test_what_cannot_work_says_what_would(host, computer):
    piped = host.cli("shell", computer.name, input="ls\n")
    assert piped.returncode == 2 and f"hutch run -c {computer.name}" in piped.stderr
    unknown = host.cli("shell", computer.name, "--close", "absent")
    assert unknown.returncode == 1 and "--list" in unknown.stderr
