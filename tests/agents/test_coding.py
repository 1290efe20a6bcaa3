"""The `coding` toolset, as a model meets it."""

import io
import itertools
import json
import re
import urllib.parse
import urllib.request

import pytest
from hosts import eventually
from needs import needs
from PIL import Image

import hutch
from hutch.tools import Tools

_ids = itertools.count()


class Model:
    """Calls a tool by its name, with a call id as an API would give, and returns the text."""

    def __init__(self, computer, **options):
        self.tools, self.last = Tools(computer, toolset="coding", **options), None

    def __getattr__(self, name):
        def call(fails=False, **arguments):
            self.last = self.tools.call(name, arguments, call_id=str(next(_ids)))
            assert self.last.is_error == fails, self.last.text
            return self.last.text

        return call


@pytest.fixture
def model(computer):
    return Model(computer)


def opened(picture):
    return Image.open(io.BytesIO(picture.data))


def test_a_bug_is_fixed_in_a_repository_with_a_venv(model):
    filler = "".join(f"def unused_{n}(values):\n    return [value + {n} for value in values]\n\n" for n in range(1000))
    median = "def median(values):\n    ordered = sorted(values)\n    return ordered[len(ordered) // 2]\n"
    model.write(path="repo/src/stats.py", content=f"import os\n{filler}{median}")
    model.write(path="repo/check.py", content="import stats\nassert stats.median([4, 1, 3, 2]) == 2.5\nprint('ok')\n")
    made = model.bash(command="""cd repo; git init -q; echo build/ > .gitignore; python3 -m venv --without-pip .venv
        site=$(echo .venv/lib/*/site-packages) && echo $PWD/src > $site/stats.pth && mkdir build
        for n in {1..300}; do echo 'import os' > $site/m$n.py; done; echo 'import os' > build/made.py
        source .venv/bin/activate""")  # fmt: skip
    assert made == "[exit code 0]\n[The shell is now in /workspace/repo]"
    assert "AssertionError" in model.bash(command="python check.py")
    assert model.glob(pattern="**/*.py") == model.glob(pattern="*.py") == "check.py\nsrc/stats.py"
    assert model.grep(pattern="import os") == "src/stats.py:1:import os"
    assert model.grep(pattern=r"def med\w+") == "src/stats.py:3002:def median(values):"
    body = model.read(path="src/stats.py", offset=3002, limit=3).splitlines()
    assert body[0] == "  3002\tdef median(values):" and len(body) == 3
    right = "    middle = len(ordered) // 2\n    return (ordered[middle] + ordered[~middle]) / 2"
    assert "+    middle" in model.edit(path="src/stats.py", oldText=body[2].partition("\t")[2], newText=right)
    assert model.bash(command="python check.py") == "ok\n[exit code 0]"


def test_a_table_is_analysed_over_several_calls_and_its_chart_is_seen(model):
    needs("ipython3")
    model.write(path="data/sales.csv", content="town,sold\nOslo,3\nBergen,4\nOslo,5\n")
    model.bash(command="cd data")
    assert model.run_code(code="import pandas as pd\nsales = pd.read_csv('sales.csv')") == "[No output.]"
    assert "KeyError" in model.run_code(code="sales['price']")
    assert re.search(r"Oslo +8", model.run_code(code="totals = sales.groupby('town').sold.sum()\ntotals"))
    drawn = "totals.plot.bar(color='red').figure.savefig('big.png', dpi=400)"
    assert "[Picture 1: " in model.run_code(code=drawn)
    (chart,) = model.last.pictures
    assert (255, 0, 0) in [colour for _, colour in opened(chart).getcolors(2**20)]
    assert model.read(path="big.png") == "[/workspace/data/big.png: 2560x1920, scaled to 1568x1176]"
    assert opened(model.last.pictures[0]).size == (1568, 1176)


def test_a_programs_prompts_are_answered(computer, model):
    program = (
        "import getpass\nname = input('Name? ')\nprint('Hello', name, len(getpass.getpass('Secret? ')))\ninput('Bye')"
    )
    model.write(path="ask.py", content=program)
    assert model.start_process(command="python3 ask.py", waitFor="Name?").startswith("Name? \n[")
    id = model.last.data["id"]
    assert model.write_process(id=id, text="Åse", waitFor="Secret?").startswith("Åse\nSecret? ")
    answer = model.write_process(id=id, text="hunter2\n", waitFor="Bye")
    assert "Hello Åse 7" in answer and "hunter2" not in answer
    assert model.process_logs(id=id) == f"[No new output.]\n[{id} is running]"
    assert "Name?" in model.process_logs(id=id, offset=0)
    # Python misses a Ctrl+C that comes between its prompt and its read.
    eventually(lambda: computer.bash("pgrep --runstates S -fx 'python3 ask.py'").status == "succeeded")
    seen = model.write_process(id=id, text="\x03") + model.wait_process(id=id)
    assert "KeyboardInterrupt" in seen and "has exited with code 130" in seen

    model.start_process(command="python3 -i")
    for _ in range(2):
        typed = {"id": model.last.data["id"], "text": "n = globals().get('n', 41) + 1; print(n, 'done' * 2)"}
        assert "42 donedone" in model.tools.call("write_process", typed | {"waitFor": "donedone"}, call_id="once").text
    assert "has exited" in model.kill_process(id=typed["id"])
    assert model.list_processes().endswith(": python3 -i")


def test_a_dev_server_is_started_and_previewed(model):
    def fetch(url):
        parts = urllib.parse.urlsplit(url)
        request = urllib.request.Request(parts._replace(netloc=f"127.0.0.1:{parts.port}").geturl())
        request.add_header("Host", parts.netloc)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
            return reply.read()

    model.write(path="site/index.html", content="<h1>hi</h1>")
    model.write(path="~/bin/serve", content='exec python3 -m http.server "${1:-$PORT}"')
    model.bash(command="cd site; chmod +x ~/bin/serve; export PORT=3000 PATH=~/bin:$PATH")
    assert "[It listens on port 3000.]" in model.start_process(command="serve", port=3000)
    assert fetch(model.preview_port(port=3000)) == b"<h1>hi</h1>"
    model.start_process(command="serve 3001", waitFor="Serving")
    assert "It listens" in model.wait_process(id=model.last.data["id"], port=3001)
    assert fetch(model.preview_port(port=3001)) == b"<h1>hi</h1>"
    assert "hutch-variables" not in model.bash(command="ls -a /dev/shm")
    assert "Left out" in (long := model.start_process(command=f"seq 50000 #{'x' * 20_000}", waitFor="50000"))
    assert long.startswith("1\n2\n") and "\n50000\n" in long and len(long) < 31_000


@pytest.mark.parametrize("count", [10_000, 13_000, 200_000, 2_000_000])
def test_long_output_keeps_its_start_and_its_end(model, count):
    text = model.bash(command=f"seq {count}; echo FAILED; echo why >&2; false")
    assert text.startswith("1\n2\n") and text.endswith(f"\n{count}\nFAILED\n[stderr]\nwhy\n[exit code 1]")
    assert 29_000 < len(text) < 30_500 and text.count("left out") == 1


def test_output_of_many_bytes_and_few_characters_is_whole(model):
    assert model.bash(command="printf '語%.0s' {1..25000}") == "語" * 25_000 + "\n[exit code 0]"


def test_commands_of_any_length_and_time(computer, model):
    heredoc = {"command": f"cat >> long <<'END'\n{'é' * 19_000}\nEND\nkept=yes; wc -m < long"}
    assert {model.tools.call("bash", heredoc, call_id="long").text for _ in range(2)} == {"19001\n[exit code 0]"}
    assert model.bash(command="echo $kept; ls -a /tmp | grep hutch-command") == "yes\n[exit code 1]"
    assert model.exec(command="echo $kept.") == ".\n[exit code 0]"
    assert model.bash(command="sleep 10.5", timeoutMs=None) == "[exit code 0]"
    assert "Raise timeoutMs, up to 600000, or use start_process" in model.bash(command="sleep 60", timeoutMs=100)
    short = Model(computer, budget=hutch.Budget(100), only=["bash"]).bash(command="sleep 60", timeoutMs="9000")
    assert "lowered to 100 ms" in short and "start_process" not in short


def test_a_result_tells_of_children_replaced_bytes_and_sleep(computer, model):
    assert re.search(r"Still running in the background: pid \d+", model.bash(command="sleep 1000 &"))
    assert model.bash(command="true") == "[exit code 0]"
    assert "not UTF-8" in model.bash(command=r"printf 'caf\351\n' | tee latin")
    assert model.read(path="latin").startswith("     1\tcaf\ufffd\n[Bytes that are not UTF-8")
    computer.sleep()
    assert "slept" in model.list() and "slept" not in model.list()
    assert "started afresh" in model.bash(command="true")


def test_paths_are_taken_as_the_shell_takes_them(computer, model):
    assert model.write(path="~/notes", content="a a\r\n") == "Wrote 5 bytes to /root/notes"
    assert "set replaceAll" in model.edit(path="~/notes", oldText="a", newText="b", fails=True)
    assert model.edit(path="~/notes", oldText="a", newText="b", replaceAll=True).startswith("Replaced 2 in")
    assert model.glob(pattern="~/not*") == "/root/notes"
    model.mkdir(path="a b")
    model.bash(command="cd 'a b'")
    model.write(path="é.txt", content="one\n")
    model.patch(patch="--- a/é.txt\n+++ b/é.txt\n@@ -1 +1 @@\n-one\n+two\n")
    assert model.read(path="é.txt") == model.read(path="a b/é.txt") == "     1\ttwo"
    assert model.list() == "/workspace:\na b/" and model.read(path=".") == "/workspace/a b:\né.txt  4"
    edit = {"path": "é.txt", "oldText": "two", "newText": "two two"}
    first = model.tools.call("edit", edit, call_id="edit")
    model.bash(command="cd /tmp")
    assert Model(computer).tools.call("edit", edit, call_id="edit") == first
    model.patch(patch="*** Begin Patch\n*** Update File: é.txt\n-two two\n+three\n*** End Patch", cwd="a b")
    assert model.grep(pattern="three") == "/workspace/a b/é.txt:1:three"
    assert Model(computer, scope="another").bash(command="pwd").startswith("/workspace\n")


def test_searches_take_what_a_model_writes(model):
    model.bash(command="""mkdir -p .venv tests out; echo out > .gitignore; seq 9 > n
        for f in a.py .venv/b.py tests/c.py out/d.py; do echo 'call(x[0])' > $f; done""")  # fmt: skip

    def files(**arguments):
        return model.grep(pattern="call", output="files", **arguments).split()

    assert files() == files(include="!.venv/**") == ["a.py", "tests/c.py"]
    assert files(include="!tests/**") == ["a.py"] and len(files(ignored=True)) == 4
    assert files(path=".venv") == files(include=".venv/**") == [".venv/b.py"] and files(path="out") == ["out/d.py"]
    assert model.glob(pattern=".venv/*.py") == ".venv/b.py" and model.glob(pattern="out/**") == "out/d.py"
    assert "Set ignored" in model.glob(pattern="d.py")
    for literal in ("call(", "call(x[0])"):
        assert model.grep(pattern=literal, path="a.py").startswith("a.py:1:call(x[0])\n[As a regular expression")
    assert "regex" in model.grep(pattern="other(", fails=True).lower()
    assert model.grep(pattern="^[128]$", context=1) == "n:1:1\nn:2:2\nn-3-3\n--\nn-7-7\nn:8:8\nn-9-9"
    assert model.grep(pattern=r"^\d", output="counts") == "n:9"


@pytest.mark.parametrize("folder", ["app", "[id] {a,b}*"])
def test_a_glob_starts_at_the_shells_folder_as_well_as_at_the_project(model, folder):
    model.bash(command=f"mkdir '{folder}'; cd '{folder}'; mkdir src tests; echo call | tee src/a.py tests/b.py")

    def files(**arguments):
        return model.grep(pattern="call", output="files", **arguments)

    for glob in ("tests/*.py", "./tests/**", "{tests,docs}/*.py", "t*/*.py", "*/tests/*.py"):
        assert files(include=glob) == model.glob(pattern=glob) == "tests/b.py"
        assert files(include=f"!{glob}") == "src/a.py"
    assert f"include starts at /workspace/{folder}/src." in files(path="src", include="src/*.py")


def test_a_long_file_is_read_in_parts_that_join_up(model):
    model.bash(command="seq -f '%0100g' 400 > long; : > empty")
    first = model.read(path="long")
    assert len(first) < 30_100 and first.endswith("[Lines 1-277 of 400. Go on with offset 278.]")
    assert model.read(path="long", offset=278).splitlines()[0].endswith("0278")
    assert model.read(path="long", offset=-1).startswith("   400\t")
    assert "400 lines" in model.read(path="long", offset=401) and "empty" in model.read(path="empty")


def test_pictures_as_people_save_them(computer, model):
    def save(name, image, kind, **options):
        image.save(data := io.BytesIO(), kind, **options)
        computer.files.write_bytes(name, data.getvalue())
        model.read(path=name)
        return opened(model.last.pictures[0])

    turned = Image.Exif()
    turned[0x0112] = 6
    assert save("turned.JPG", Image.new("CMYK", (40, 20)), "JPEG", exif=turned).size == (20, 40)
    assert save("no-suffix", Image.new("RGBA", (9, 9)), "PNG").getpixel((0, 0)) == (255, 255, 255)
    assert save("deep.png", Image.new("I;16", (9, 9), 0x8000), "PNG").getpixel((0, 0)) == (128, 128, 128)
    assert save("misnamed.png", Image.new("P", (5000, 2)), "GIF").size == (1568, 1)
    assert save("photo.bmp", Image.effect_noise((900, 900), 80), "BMP").format == "JPEG"
    model.bash(command="head -c 50 deep.png > cut.png; echo text > text.png; truncate -s 1G huge.png")
    for name in ("cut.png", "text.png", "huge.png"):
        assert model.read(path=name, fails=True) and not model.last.pictures


def test_errors_name_only_what_the_toolset_has(model):
    model.bash(command="head -c 99 /dev/zero > binary; yes | head -c 9000000 > big")
    said = [
        model.read(path="binary", fails=True),
        model.read(path="missing", fails=True),
        model.read(path="/dev/null", fails=True),
        model.read(file_path="big", fails=True),
        model.write(path="new", content="x" * 200_000, fails=True),
        model.write(path="/workspace", content="", fails=True),
        model.edit(path="big", oldText="y", newText="n", fails=True),
        model.bash(command="\ud800", fails=True),
        model.bash(command="", fails=True),
        model.run_code(code="1", language="ruby", fails=True),
        model.write_process(id="none", text="", fails=True),
        model.preview_port(port=8080, fails=True),
    ]
    assert not re.findall(r"(?i)files\.\w|processes\.\w|download|upload|expose|request ?id", json.dumps(said))
