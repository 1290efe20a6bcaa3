"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from hosts import Host

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "(?:python|sh)")], ids=lambda page: page.name)
def test_examples_run(page):
    """A page's Python blocks are one program. Its shell blocks are run from that, each in its place."""
    program = "import subprocess as _subprocess\n"
    for language, code in re.findall(r"^```(python|sh)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL):
        program += code if language == "python" else f"_subprocess.run(['bash', '-ec', {code!r}], check=True)\n"
    with Host() as host:
        (host.folder / "page.py").write_text(program)
        env = host.env | {"PATH": f"{Path(sys.executable).parent}:{host.env['PATH']}"}
        done = subprocess.run(
            [sys.executable, "page.py"], cwd=host.folder, env=env, input="", capture_output=True, text=True
        )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_first_example_can_be_run_again_and_spares_other_work(own_host):
    def run_it():
        argv = [sys.executable, "-c", blocks(PAGES[0], "python")[0]]
        assert subprocess.check_output(argv, env=own_host.env, text=True).endswith("<h1>hello</h1>\n")

    run_it()
    (site := own_host.client.get("site")).files.write("mine", "kept")
    run_it()
    site.sleep()
    run_it()
    assert site.files.read("mine").content == "kept"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_tests_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    for path in re.findall(r"`((?:tests|benchmarks|scripts|examples)/[\w./]*)`", text):
        assert (ROOT / path).exists(), path
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))
    for name in re.findall(r"`(test_\w+)`", text):
        assert name in sources, name
