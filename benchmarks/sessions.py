"""A command in a named shell beside a fresh one, and a warm cell beside Jupyter's."""

import importlib.util
import os

from measure import medians, ratio, report, running_host, scratch, seconds

CELL = "print('x'); sum(range(100))"


def shells(computer):
    for command in ("true", "/bin/true; /bin/true"):
        named, fresh = medians(
            500, lambda c=command: computer.bash(c, shell="main"), lambda c=command: computer.bash(c)
        )
        ratio(f"`{command}` in a named shell", named, "a fresh one", fresh, within=1)


def cells(computer):
    report("a context's first cell", f"{seconds(lambda: computer.code.run(CELL)) * 1000:.0f} ms")
    if not importlib.util.find_spec("ipykernel"):
        report("a warm cell", "ipykernel is not installed")
        return
    from jupyter_client import KernelManager

    with scratch() as folder:
        manager = KernelManager(transport="ipc", ip=f"{folder}/kernel")
        manager.start_kernel(env=os.environ | {"IPYTHONDIR": folder})
        try:
            jupyter = manager.blocking_client()
            jupyter.start_channels()
            jupyter.wait_for_ready()
            ours, theirs = medians(
                500,
                lambda: computer.code.run(CELL),
                lambda: jupyter.execute_interactive(CELL, output_hook=lambda _: None),
            )
            jupyter.stop_channels()
        finally:
            manager.shutdown_kernel(now=True)
    ratio("a warm, durable cell", ours, "jupyter_client and ipykernel", theirs, within=1)


if __name__ == "__main__":
    with running_host() as client:
        shells(client.computer("bench"))
        cells(client.computer("bench"))
