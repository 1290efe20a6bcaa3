"""The code interpreter, on the `host` image's own interpreters."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b_protocol.pointing import cached
from hosts import eventually, run
from needs import needs

from hutch.contract import MAX_OUTPUT_BYTES, RequestConflictError, mint_request_id

HIDE_IPYTHON = "import sys; sys.modules['IPython'] = None"


def cells(computer, language="python"):
    return lambda code, **options: computer.code.run(code, language, **{"timeout_ms": 120_000, **options})


def texts(result):
    assert result.error is None, result
    return [shown["text/plain"] for shown in result.results]


@pytest.fixture(params=["plain", "ipython"])
def python(request, client):
    needs("/usr/bin/ipython3")
    with client.computer(env={"PYTHONPATH": "/tmp/site"}) as computer:
        if request.param == "plain":
            computer.files.write("/tmp/site/sitecustomize.py", HIDE_IPYTHON)
        cell = cells(computer)
        cell.computer, cell.has_ipython = computer, request.param == "ipython"
        yield cell


def test_python_keeps_state_and_gives_output_results_and_errors(python):
    first = python("import os, sys\nx = 20\nprint('é'); print('e', file=sys.stderr); os.system('echo child');")
    assert (first.status, first.stdout, first.stderr, first.results) == ("succeeded", "é\nchild\n", "e\n", [])
    assert texts(python("display('a'); x + 1")) == ["'a'", "21"]
    assert python("{'k': [1, None]}").results == [
        {"text/plain": "{'k': [1, None]}", "application/json": {"k": [1, None]}}
    ]
    assert texts(python("import asyncio\nawait asyncio.sleep(0, x)")) == ["20"]
    html = python("class H:\n  def _repr_html_(self): return '<b>'\n  def _repr_svg_(self): return '<svg/>'\nH()")
    assert (html.results[0]["text/html"], html.results[0]["image/svg+xml"]) == ("<b>", "<svg/>")
    failed = python("def f():\n    1 / 0\nf()")
    assert (failed.status, failed.error.name, failed.error.value) == ("failed", "ZeroDivisionError", "division by zero")
    assert "1 / 0" in failed.error.traceback and "\x1b" not in failed.error.traceback
    assert "python_kernel" not in failed.error.traceback
    assert [python(code).error.name for code in ("1 +", "input()", "sys.exit(3)")] == [
        "SyntaxError", "EOFError", "SystemExit",
    ]  # fmt: skip
    assert texts(python("os.getenv('S'), os.getcwd()", env={"S": "s"}, cwd="/tmp")) == ["('s', '/tmp')"]
    assert texts(python("os.getenv('S'), x")) == ["(None, 20)"]
    assert python("x", context="other").error.name == "NameError"
    assert python("!echo magic").stdout.strip() == ("magic" if python.has_ipython else "")


def test_charts_and_tables(python):
    drawn = python("import matplotlib.pyplot as plt\nplt.plot([1, 2]); plt.show()\nplt.bar([1], [2]);")
    assert [base64.b64decode(shown["image/png"])[:4] for shown in drawn.results] == [b"\x89PNG"] * 2, drawn
    (table,) = python("import pandas\npandas.DataFrame({'a': [1.5, None]})").results
    assert table["application/vnd.dataresource+json"]["data"] == [{"index": 0, "a": 1.5}, {"index": 1, "a": None}]
    assert "<table" in table["text/html"]
    assert python(r"plt.title('$\\nonsense$');").error.name == "ValueError"
    assert texts(python("1")) == ["1"]


def test_python_is_not_upset_by_the_project_s_modules_a_fork_or_a_handler(python):
    run(python.computer, "for name in code random pdb; do echo 'raise OSError' > $name.py; done; echo 'a = 1' > m.py")
    assert texts(python("import m, os, signal, sys; m.a")) == ["1"]
    run(python.computer, "rm *.py")
    assert texts(python("if not os.fork(): sys.exit(3)\nos.WEXITSTATUS(os.wait()[1])")) == ["3"]
    assert python("exit()").error.name == "SystemExit"
    python("signal.signal(signal.SIGINT, signal.SIG_DFL)")
    assert python("while True: pass", timeout_ms=300).error.name == "Timeout"
    assert texts(python("m.a")) == ["1"]


def test_a_cell_is_bounded(computer):
    python = cells(computer)
    big = "class B:\n  def _repr_png_(self): return bytes(2_000_000)\nprint('x' * 200_000)\ndisplay(*[B()] * 4); 1 / 0"
    result = python(big)
    assert len(result.stdout) <= MAX_OUTPUT_BYTES and result.truncated[0].total_bytes == 200_001
    assert len(result.results) == 3 and "left out" in result.stderr and result.error.name == "ZeroDivisionError"
    assert len(texts(python("'y' * 10**6"))[0]) < 66_000
    assert texts(python(r"import os; os.write(5, b'not json\n'); 'ok'")) == ["'ok'"]


LANGUAGES = {
    "python": (
        "import subprocess; n = 1",
        "n += 1; print(n)",
        ["while True: pass", "subprocess.run(['sleep', '998'])"],
    ),
    "javascript": ("let n = 1", "console.log(++n)", ["while (true) {}", "await new Promise(() => {})"]),
    "bash": ("n=1", "echo $((++n))", ["while :; do :; done", "sleep 998"]),
}


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_cell_runs_once_is_interrupted_with_its_state_kept_and_outlasts_the_host(own_host, language):
    needs("node")
    computer, request_id = own_host.client.computer("dev"), mint_request_id()
    cell, (start, count, endless) = cells(computer, language), LANGUAGES[language]
    assert not cell(start).restarted
    assert cell(count, request_id=request_id) == cell(count, request_id=request_id)
    with pytest.raises(RequestConflictError):
        cell(start, request_id=request_id)
    assert cell(endless[0], timeout_ms=500).error.name == "Timeout"
    with ThreadPoolExecutor() as pool:
        printed = []
        running = pool.submit(cell, f"{count}\n{endless[1]}".replace(")\nawait", ");await"), on_output=printed.append)
        eventually(lambda: printed)
        own_host.restart()
        computer.code.interrupt(language)
    assert (running.result().stdout, running.result().error.name) == ("3\n", "Interrupted")
    assert cell(count).stdout == "4\n" and computer.bash("pgrep -f 'sleep 99[8]'").output.exit_code == 1
    computer.code.reset(language)
    assert cell(start).restarted
    computer.sleep()
    assert cell(start).restarted and not cell(count).restarted


def test_javascript(computer):
    needs("node")
    js = cells(computer, "javascript")
    computer.files.write("m.cjs", "exports.a = 1")
    assert js("const x = await Promise.resolve([require('./m.cjs').a]); x").results[0]["application/json"] == [1]
    assert texts(js("const x = 2n; x")) == ["2n"]
    assert texts(js("(await import('node:path')).sep")) == ["'/'"]
    imports = "import m from './m.cjs'\nimport * as os from 'os';\nimport { sep as s } from 'path';\n"
    assert texts(js(imports + "m.a + os.type() + s + ' import(x)'")) == ["'1Linux/ import(x)'"]
    assert js("display(Buffer.from('png'), 'image/png')").results == [{"image/png": "cG5n"}]
    assert [js(code).error.name for code in ("null.a", "1 +", "await Promise.reject(new RangeError('r'))")] == [
        "TypeError", "SyntaxError", "RangeError",
    ]  # fmt: skip
    died = js("process.exit(3)")
    assert died.error.value == "exit code 3" and "state is lost" in died.stderr and js("1").restarted


def test_typescript(computer):
    needs("node")
    compiler = cached("e2b-js-2.52") / "node_modules/typescript/lib/typescript.js"
    computer.files.upload(compiler, "node_modules/typescript/index.js")
    cell = cells(computer, "typescript")
    assert texts(cell("  import { sep } from 'path'\n  enum E { A = 6 }\n  const n: number = await E.A")) == []
    assert texts(cell("sep + (n as number) * 7")) == ["'/42'"]
    assert cell("let a: = 1").error.name == "SyntaxError"


def test_r(computer):
    needs("Rscript")
    cell = cells(computer, "r")
    first = cell('x <- "é\\\\"\nprint(1); message("said"); x')
    assert (first.stdout, first.stderr, texts(first)) == ("[1] 1\n", "said\n", ['[1] "é\\\\"'])
    assert texts(cell('Sys.getenv("A"); getwd()', env={"A": "b c"}, cwd="/tmp")) == ['[1] "b c"', '[1] "/tmp"']
    assert [cell(code).error.value for code in ('stop("a\\n\\"b")', "y")] == ['a\n"b', "object 'y' not found"]
    assert base64.b64decode(cell("plot(1:3)").results[0]["image/png"]).startswith(b"\x89PNG")
    stopped = cell('message("begun"); repeat {}', on_output=lambda _: computer.code.interrupt("r"))
    assert stopped.error.name == "Interrupted"
    assert texts(cell('nchar(x); Sys.getenv("A")')) == ["[1] 2", '[1] ""']


def test_java(computer):
    needs("java")
    cell = cells(computer, "java")
    first = cell('int twice(int n) { return 2 * n; }\nvar xs = List.of(21);\nSystem.out.println("é"); twice(xs.get(0))')
    assert (first.stdout, first.stderr, texts(first)) == ("é\n", "", ["42"])
    assert texts(cell('System.getProperty("A")', env={"A": "b c"})) == ['"b c"']
    assert [cell(code).error.name for code in ("xs.get(1)", "nothing", "int f() {")] == [
        "java.lang.IndexOutOfBoundsException", "CompilationError", "CompilationError",
    ]  # fmt: skip
    endless = "while (true) { System.out.println(); Thread.sleep(1000000); }"
    assert cell(endless, on_output=lambda _: computer.code.interrupt("java")).error.name == "Interrupted"
    assert texts(cell('System.getProperty("A", "gone") + twice(1)')) == ['"gone2"']


def test_results_stream_before_the_cell_ends(computer):
    waits = "import os, time\ndisplay(1)\nwhile not os.path.exists('/tmp/go'): time.sleep(0.01)\nprint('p'); 2"
    events = computer.code.stream(waits, timeout_ms=120_000)
    assert next(events).shown == {"text/plain": "1"}
    run(computer, "touch /tmp/go")
    *rest, last = events
    assert [event.shown for event in rest if event.shown] == last.result.results[1:] == [{"text/plain": "2"}]


def test_a_missing_interpreter_is_named(client):
    with client.computer(env={"PATH": "/nowhere"}) as computer:
        assert "no python3" in computer.code.run("1").stderr


def test_the_command_line(host):
    assert host.cli("create", "cli-code").returncode == 0
    assert host.cli("run", "-c", "cli-code", "--shell", "main", "cd /tmp").returncode == 0
    assert host.cli("run", "-c", "cli-code", "--shell", "main", "pwd").stdout == "/tmp\n"
    assert (
        host.cli("code", "cli-code", "--timeout", 120, input="\ufeffx = 'é'\r\nprint(x)\r\nx\r\n").stdout == "é\n'é'\n"
    )
    failed = host.cli("code", "cli-code", "--json", "x + 1")
    assert failed.returncode == 1 and json.loads(failed.stdout)["error"]["name"] == "TypeError"
    host.client.get("cli-code").delete()
