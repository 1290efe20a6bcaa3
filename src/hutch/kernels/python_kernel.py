"""Runs a code context's cells, in the image's own Python, which may be as old as 3.7. It imports nothing of Hutch's.

`guest/sessions/kernel.py` has the protocol. With IPython installed, a cell is run by that.
"""

from __future__ import annotations

import ast
import base64
import builtins
import contextlib
import importlib.util
import inspect
import json
import linecache
import os
import signal
import sys
import traceback
import types
from typing import Any, Callable

RESULTS_BYTES = 8 * 1024 * 1024
TEXT_CHARACTERS = 65_536
TABLE_ROWS = 1000
TABLE = "application/vnd.dataresource+json"
REPRS = {
    "_repr_html_": "text/html", "_repr_markdown_": "text/markdown", "_repr_latex_": "text/latex",
    "_repr_svg_": "image/svg+xml", "_repr_png_": "image/png", "_repr_jpeg_": "image/jpeg",
    "_repr_json_": "application/json",
}  # fmt: skip
E2B: Any = importlib.import_module("e2b_forms") if os.environ.get("E2B_SANDBOX") == "true" else None
"""In a sandbox of E2B's protocol, results have more forms, and say which of them is the cell's value."""


class Output:
    def __init__(self) -> None:
        self.room = RESULTS_BYTES
        self.exit_code = 0
        """What a script would exit with, if it ended as the latest cell did."""
        self._file, self._pid = os.fdopen(5, "wb"), os.getpid()

    @property
    def forked(self) -> bool:
        """This process is a child that a cell has forked."""
        return os.getpid() != self._pid

    def _send(self, line: bytes) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # Half of a line would spoil the next one.
        try:
            self._file.write(line + b"\n")
            self._file.flush()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})

    def result(self, data: dict[str, Any], is_value: bool = False) -> None:
        if E2B and is_value and data:
            data = {**data, "e2b/main": True}
        data = {kind: base64.b64encode(it).decode() if isinstance(it, bytes) else it for kind, it in data.items()}
        if "text/plain" in data:
            data["text/plain"] = shortened(str(data["text/plain"]))
        line = encoded({"result": data})
        if len(line) > self.room:
            print(
                f"[hutch: a result of {len(line)} bytes was left out: a cell's are limited to 8 MiB]", file=sys.stderr
            )
        elif data:
            self.room -= len(line) + 1
            self._send(line)

    def error(self, error: BaseException, trace: str) -> None:
        code = (error.code or 0) if isinstance(error, SystemExit) else 1
        self.exit_code = code if isinstance(code, int) else 1
        if self.forked:  # Its error is not the cell's.
            sys.stderr.write("" if isinstance(error, SystemExit) else trace)
            return
        fields = {"name": type(error).__name__, "value": shortened(str(error)), "traceback": shortened(trace)}
        self._send(encoded({"error": fields}))


def encoded(value: object) -> bytes:
    """Strict JSON: a lone surrogate is replaced, and NaN becomes null."""
    lenient = json.dumps(value, default=str, skipkeys=True)
    return json.dumps(json.loads(lenient, parse_constant=lambda _: None), ensure_ascii=False).encode(errors="replace")


def shortened(text: str) -> str:
    half = TEXT_CHARACTERS // 2
    if len(text) <= TEXT_CHARACTERS:
        return text
    return f"{text[:half]}\n[hutch: {len(text) - 2 * half} characters left out]\n{text[-half:]}"


def is_a(value: object, module: str, name: str) -> bool:
    """Without importing that module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def further_forms(value: Any) -> dict[str, Any]:
    return {**own_forms(value), **(E2B.forms(value) if E2B else {})}


def own_forms(value: Any) -> dict[str, Any]:
    """What neither IPython nor a `_repr_` method gives: a figure as PNG, a table, and JSON."""
    if is_a(value, "matplotlib.figure", "Figure"):
        import io

        if "matplotlib.pyplot" in sys.modules:  # First, or one that cannot be drawn would fail every later cell.
            sys.modules["matplotlib.pyplot"].close(value)
        picture = io.BytesIO()
        value.savefig(picture, format="png", bbox_inches="tight")
        return {"image/png": picture.getvalue()}
    with contextlib.suppress(Exception):
        if is_a(value, "pandas", "DataFrame") or is_a(value, "pandas", "Series"):
            return {TABLE: json.loads(value.head(TABLE_ROWS).to_json(orient="table", default_handler=str))}
        if isinstance(value, (dict, list)) and len(json.dumps(value, allow_nan=False)) <= 1024 * 1024:
            return {"application/json": value}
    return {}


def show_figures(display: Callable[[Any], object]) -> None:
    pyplot = sys.modules.get("matplotlib.pyplot")
    for number in pyplot.get_fignums() if pyplot else ():
        display(sys.modules["matplotlib.pyplot"].figure(number))


def patch_pyplot(module: Any, display: Callable[[Any], object]) -> None:
    """Makes `pyplot.show()` give results. MPLBACKEND could too, but child processes would inherit that, and fail."""
    module.show = lambda *_, **__: show_figures(display)


class ImportHook:
    """Patches a module when a cell first imports it."""

    def __init__(self, name: str, patch: Callable[[Any], object]) -> None:
        self._name, self._patch = name, patch

    def find_spec(self, name: str, *_: object) -> Any:
        if name != self._name:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        load = spec.loader.exec_module

        def load_and_patch(module: Any) -> None:
            load(module)
            self._patch(module)

        spec.loader.exec_module = load_and_patch
        return spec


class PlainPython:
    def __init__(self, output: Output) -> None:
        self._output, self._count = output, 0
        self._main = sys.modules["__main__"] = types.ModuleType("__main__")  # So that a cell's classes can be pickled.
        self._loop: Any = None
        vars(builtins)["display"] = self.display

    def display(self, *values: Any, is_value: bool = False) -> None:
        for value in values:
            data: dict[str, Any] = {"text/plain": repr(value)}
            with contextlib.suppress(Exception):
                bundle = value._repr_mimebundle_(include=None, exclude=None)
                data.update(bundle[0] if isinstance(bundle, tuple) else bundle)
            for method, kind in () if isinstance(value, type) else REPRS.items():
                with contextlib.suppress(Exception):
                    form = getattr(value, method)()
                    if isinstance(form, (str, bytes, dict, list, tuple)):
                        data[kind] = form[0] if isinstance(form, tuple) else form
            self._output.result({**further_forms(value), **data}, is_value)

    def run(self, code: str) -> bool:
        self._count += 1
        name = f"<cell {self._count}>"
        linecache.cache[name] = len(code), None, code.splitlines(True), name
        try:
            statements = ast.parse(code, name).body
            last = statements[-1] if statements else None
            shown = last.value if isinstance(last, ast.Expr) and not code.rstrip().endswith(";") else None
            self._evaluate(ast.Module(statements[:-1] if shown else statements, []), name, "exec")
            value = self._evaluate(ast.Expression(shown), name, "eval") if shown else None
            if value is not None:
                vars(self._main)["_"] = value
                self.display(value, is_value=True)
        except BaseException as error:
            report = traceback.TracebackException.from_exception(error)
            first = next((n for n, frame in enumerate(report.stack) if frame.filename == name), len(report.stack))
            report.stack[:] = [frame for frame in report.stack[first:] if frame.filename != __file__]
            self._output.error(error, "".join(report.format()))
            return False
        return True

    def _evaluate(self, tree: Any, name: str, mode: str) -> Any:
        code = compile(tree, name, mode, getattr(ast, "PyCF_ALLOW_TOP_LEVEL_AWAIT", 0), dont_inherit=True)
        value = eval(code, vars(self._main))
        if not code.co_flags & inspect.CO_COROUTINE:
            return value
        import asyncio

        self._loop = self._loop or asyncio.new_event_loop()
        task = self._loop.create_task(value)
        try:
            return self._loop.run_until_complete(task)
        finally:
            task.cancel()


class IPython:
    def __init__(self, output: Output) -> None:
        config = importlib.import_module("traitlets.config").Config()
        config.HistoryManager.enabled = False
        config.InteractiveShell.colors = "nocolor"
        shell = importlib.import_module("IPython.core.interactiveshell").InteractiveShell.instance(config=config)
        self._output, self._shell, self._trace = output, shell, ""
        self.display = importlib.import_module("IPython.display").display
        forms = shell.display_formatter.format

        def all_forms(value: Any, *more: Any, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
            data, metadata = forms(value, *more, **options)
            return ({**further_forms(value), **data} if data else data), metadata

        def keep_trace(kind: object, error: object, parts: list[str]) -> None:
            self._trace = shell.InteractiveTB.stb2text(parts)

        shell.display_formatter.format = all_forms
        shell.display_formatter.active_types = shell.display_formatter.format_types
        shell.displayhook.write_output_prompt = shell.displayhook.finish_displayhook = lambda: None
        shell.displayhook.write_format_data = lambda data, *_: output.result(data, is_value=True)
        shell.display_pub.publish = lambda data, *_, **__: output.result(data)
        shell.display_pub.clear_output = shell.enable_gui = lambda *_, **__: None
        shell._showtraceback, shell.ask_exit = keep_trace, sys.exit

    def run(self, code: str) -> bool:
        self._trace = ""
        outcome = self._shell.run_cell(code, store_history=True)
        error = outcome.error_before_exec or outcome.error_in_exec
        if error is not None:
            self._output.error(error, self._trace)
        return error is None


def main() -> None:
    del sys.path[0]
    sys.argv = [""]
    for fd in (3, 4, 5):
        os.set_inheritable(fd, False)
    streams: Any = sys.stdout, sys.stderr
    for stream in streams:
        stream.reconfigure(line_buffering=True, encoding="utf-8", errors="backslashreplace")
    running, output = [False], Output()

    def interrupt(*_: object) -> None:
        if running[0]:
            raise KeyboardInterrupt

    shell = IPython(output) if importlib.util.find_spec("IPython") else PlainPython(output)
    sys.path.insert(0, "")  # Only now, or a project's own `random.py` or `code.py` would break IPython.
    sys.meta_path.insert(0, ImportHook("matplotlib.pyplot", lambda module: patch_pyplot(module, shell.display)))
    if E2B:
        sys.meta_path.insert(0, ImportHook("PIL.Image", lambda module: E2B.patch_pillow(module, shell.display)))
    for line in os.fdopen(3, "rb"):
        cell, output.room, output.exit_code, succeeded = json.loads(line), RESULTS_BYTES, 0, False
        signal.signal(signal.SIGINT, interrupt)  # An earlier cell may have set its own.
        os.environ.update(cell["env"])
        before = {name: os.environ.get(name) for name in cell["ownEnv"]}
        os.environ.update(cell["ownEnv"])
        try:
            running[0] = True
            os.write(4, b"begun\n")
            os.chdir(cell["cwd"] or ".")
            succeeded = shell.run(cell["code"])
            show_figures(shell.display)
            running[0] = False
        except BaseException as error:
            running[0] = succeeded = False
            output.error(error, "".join(traceback.format_exception_only(type(error), error)))
        for name, value in before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})
        for stream in streams:
            with contextlib.suppress(Exception):
                stream.flush()
        if output.forked:
            os._exit(output.exit_code)
        os.write(4, b"0\n" if succeeded else b"1\n")


if __name__ == "__main__":
    kernel = sys.modules["__main__"]  # Keeps this module alive once the cells' own has taken its name.
    main()
