"""Loading the modules that every boot needs from one file. Finding each of them would take a sixth of the boot."""

import marshal
import sys


def load() -> None:
    """`backends/runtime.py` writes the file. It has each module after those that it imports, and ends with None."""
    folder = __file__.rsplit("/", 3)[0]
    with open(f"{folder}/preloaded", "rb") as file:
        while record := marshal.load(file):
            name, is_package, code = record
            if name not in sys.modules:
                module = sys.modules[name] = type(sys)(name)
                if is_package:
                    module.__path__ = [f"{folder}/{name.replace('.', '/')}"]
                exec(marshal.loads(code), vars(module))
                parent, _, child = name.rpartition(".")
                setattr(sys.modules[parent], child, module)
