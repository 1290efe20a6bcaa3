"""Tasks written for Docker, on an image that needs no registry, and the Python that has Harbor and mini-swe-agent."""

import os
import subprocess
from pathlib import Path

from hosts import scratch
from images import samples
from needs import lacking

IMAGE = "docker.io/swebench/sweb.eval.x86_64.an_1776_instance-1:latest"
"""Named as mini-swe-agent's runner names the image of the instance `an__instance-1`."""
EVALS = Path(f"/var/tmp/hutch-test-evals-{os.geteuid()}")
_OFFLINE = {
    "HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1", "MSWEA_SILENT_STARTUP": "1", "HUTCH_EVAL_ALLOW": "",
}  # fmt: skip


def import_image(host):
    """Busybox, with the accounts root and nobody, and a `bash` that is its sh."""
    entries = [
        *samples.busybox(), samples.entry("bin/bash", b'#!/bin/sh\nexec sh "$@"\n', mode=0o755), samples.folder("etc"),
        samples.entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n", mode=0o644),
    ]  # fmt: skip
    with scratch() as folder:
        samples.layout(folder / "image", samples.tar(*entries))
        host.client.images.import_(folder / "image", name=IMAGE)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace("$IMAGE", IMAGE))


def environment(host, folder):
    """For a framework that must call no model, report nothing home, and give Computers no network."""
    kept = {name: value for name, value in host.env.items() if not name.endswith("_API_KEY")}
    return kept | _OFFLINE | {"HOME": str(folder), "PYTHONPATH": str(Path(__file__).parents[1] / "src")}


def run_apart(host, folder, *arguments):
    """Run the Python that scripts/test installs requirements-evals.txt into."""
    if not (EVALS / "pins").exists():
        lacking("scripts/test installs Harbor and mini-swe-agent, with micromamba")
    command = [EVALS / "bin/python", *arguments]
    done = subprocess.run(command, env=environment(host, folder), cwd=folder, input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
