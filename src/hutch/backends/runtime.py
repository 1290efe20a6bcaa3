"""The guest's runtime: one folder with all that the guest needs, so that an image needs neither Python nor ripgrep.

It holds this interpreter, ripgrep, their loader and libraries, the code of the guest and its fork server, and just
those modules of the standard library that they import, all compiled. A guest sees it read-only at MOUNT. It is named by
what went into it and never changed, so upgrading Hutch does not disturb a live guest.
"""

import hashlib
import marshal
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

MOUNT = "/.hutch"
_PACKAGE = Path(__file__).parent.parent
_KERNELS = sorted((_PACKAGE / "kernels").glob("*.*"))
_SCRIPTS = {"sftp-server": "ssh.sftp", "connect": "ssh.connect"}
"""Modules of the guest that a command can run, by their names in bin/."""
_PRELOADED = "main"
_INTERPRETER = os.path.realpath(sys.executable)

_LIST_MODULES = """
import sys
sys.modules["hutch"] = type(sys)("hutch")
sys.modules["hutch"].__path__ = [sys.argv[1]]
for name in sys.argv[2:]:
    __import__(name)
for name, module in list(sys.modules.items()):
    if getattr(module, "__file__", None) and module.__spec__.name == name:
        sys.stdout.buffer.write(f"{name}\\0{module.__file__}\\0".encode(errors="surrogateescape"))
"""
# The compiler's garbage would stay in the host's heap, a few MiB of it, so this too runs in a process of its own.
_COMPILE = """
import marshal, py_compile, sys
try:
    for name, source, target in marshal.load(sys.stdin.buffer):
        py_compile.compile(source, target, dfile=name, doraise=True, optimize=2)
    print(0)
except OSError as error:
    print(error.errno)
"""
_PYC_HEADER_BYTES = 16
# Imported by the interpreter or inside a function, where the listing above cannot see it.
_UNSEEN = ("hashlib", "encodings.utf_8", "encodings.ascii", "encodings.latin_1", "warnings")


def command(program: str) -> list[str]:
    """The arguments that start one of the runtime's programs inside a guest. None of them says "python"."""
    return [f"{MOUNT}/hutch-guest", "--library-path", f"{MOUNT}/lib", f"{MOUNT}/bin/{program}"]


def guest_command(module: str) -> list[str]:
    """The arguments that call `main` of a module of `hutch.guest`."""
    # What is imported lives as long as the guest, so looking for garbage in it would only slow the start.
    preload = "from hutch.guest.preload import load;load();" if module == _PRELOADED else ""
    code = f"import gc;gc.disable();{preload}from hutch.guest.{module} import main;gc.freeze();gc.enable();main()"
    return [*command("agent"), "-ISB", "-Xutf8", "-c", code]


def fork_server_command() -> list[str]:
    code = (
        "import gc;gc.disable();from hutch.guest.preload import load;load();from hutch.guest.main import main_of_forks;"
        "from hutch.backends.isolation.fork_server import serve;main_of_forks(serve)"
    )
    return [*command("agent"), "-ISB", "-Xutf8", "-c", code]


def ensure(runtimes: Path) -> Path:
    """The runtime of this installation, under `runtimes`. Its name is 64 hex digits."""
    found = {path for part in ("channel", "guest") for path in (_PACKAGE / part).rglob("*.py")}
    found |= {_PACKAGE / "backends/isolation" / name for name in ("fork_server.py", "fork_tree.py", "set_up.py")}
    sources = sorted(found - {_PACKAGE / "channel/headers.py"})  # That one is for mypy, and would bring `typing`.
    programs = {"agent": _INTERPRETER} | ({"rg": rg} if (rg := shutil.which("rg")) else {})
    stamps = [(path, os.stat(path).st_size, os.stat(path).st_mtime_ns) for path in programs.values()]
    recipe = [msgspec.json.encode([sys.version, stamps]), *(path.read_bytes() for path in [Path(__file__), *sources])]
    recipe += [path.read_bytes() for path in _KERNELS]
    runtime = runtimes / hashlib.sha256(b"\0".join(recipe)).hexdigest()
    if not runtime.exists():
        runtimes.mkdir(parents=True, exist_ok=True)
        runtimes.chmod(0o755)
        with tempfile.TemporaryDirectory(dir=runtimes, prefix="building-") as scratch:
            _build(Path(scratch, "runtime"), programs, sources)
            try:
                os.rename(Path(scratch, "runtime"), runtime)
            except OSError:
                if not runtime.exists():  # Otherwise someone else built it meanwhile.
                    raise
    return runtime


def _build(runtime: Path, programs: dict[str, str], sources: list[Path]) -> None:
    for folder in ("bin", "lib", "kernels", "modules/hutch"):
        (runtime / folder).mkdir(parents=True)
    ours = [".".join(("hutch", *path.relative_to(_PACKAGE).with_suffix("").parts)) for path in sources]
    ours = [name.removesuffix(".__init__") for name in ours]
    modules, binaries = _imported([f"hutch.guest.{_PRELOADED}", *ours, *_UNSEEN]), list(programs.values())
    compiled = {"hutch": (_PACKAGE / "py.typed", runtime / "modules/hutch/__init__.pyc")}  # An empty package.
    for name, source in modules.items():
        target = runtime / "modules" / name.replace(".", "/")
        if source.suffix == ".py":
            compiled[name] = source, (target / "__init__" if source.stem == "__init__" else target).with_suffix(".pyc")
        else:
            shutil.copyfile(source, target.with_name(source.name))
            binaries.append(str(source))
    _compile(compiled)
    _write_preloaded(runtime / "modules/preloaded", compiled)
    for name, program in programs.items():
        shutil.copyfile(program, runtime / "bin" / name)
    for name, module in _SCRIPTS.items():
        (runtime / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.join(guest_command(module))} "$@"\n')
    for kernel in _KERNELS:
        shutil.copyfile(kernel, runtime / "kernels" / kernel.name)
    (runtime / "bin/agent._pth").write_text("../modules\n")  # All of sys.path: nothing is loaded from the image.
    libraries = _output(["ldd", *binaries])
    for name, library in set(re.findall(r"^\t(\S+) => (/.*) \(0x", libraries, re.MULTILINE)):
        shutil.copyfile(library, runtime / "lib" / os.path.basename(name))
    loader = re.findall(r"^\t(/\S*/ld[-.\w]*)[ ]", libraries, re.MULTILINE)[0]
    shutil.copyfile(loader, runtime / "hutch-guest")
    for path in (runtime, *runtime.rglob("*")):
        path.chmod(0o755)
        fd = os.open(path, os.O_RDONLY)
        os.fsync(fd)
        os.close(fd)


def _imported(names: list[str]) -> dict[str, Path]:
    """These modules and all that they import, in the order in which their imports end."""
    listing = _output([_INTERPRETER, "-ISB", "-c", _LIST_MODULES, str(_PACKAGE), *names]).split("\0")
    return dict(zip(listing[:-1:2], map(Path, listing[1::2]), strict=True))


def _write_preloaded(target: Path, compiled: dict[str, tuple[Path, Path]]) -> None:
    """For `guest/preload.py`."""
    with open(target, "wb") as file:
        for name, (source, pyc) in compiled.items():
            if name.startswith("hutch."):
                marshal.dump((name, source.stem == "__init__", pyc.read_bytes()[_PYC_HEADER_BYTES:]), file)
            if name == f"hutch.guest.{_PRELOADED}":
                break
        marshal.dump(None, file)


def _compile(modules: dict[str, tuple[Path, Path]]) -> None:
    """Each module from its source to its target."""
    rows = [(name, str(source), str(target)) for name, (source, target) in modules.items()]
    if number := int(_output([_INTERPRETER, "-ISB", "-c", _COMPILE], marshal.dumps(rows))):
        raise OSError(number, os.strerror(number))


def _output(argv: list[str], stdin: bytes = b"") -> str:
    done = subprocess.run(argv, input=stdin, capture_output=True)
    if not done.stdout:
        raise OSError(f"{argv[0]} failed while the guest's runtime was built: {os.fsdecode(done.stderr)}")
    return os.fsdecode(done.stdout)
