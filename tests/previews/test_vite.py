"""A Vite app with no configuration, in a Computer, seen in Chromium."""

import json
import shutil
import subprocess

import pytest
from console.conftest import CHROMIUM, QUIET
from console.pages import PATIENCE_MS, button, confirm, visit
from hosts import eventually, run
from needs import lacking, needs
from playwright.sync_api import expect, sync_playwright

_PROJECT = {
    "package.json": json.dumps({"type": "module", "scripts": {"dev": "vite"}, "devDependencies": {"vite": "8.4.6"}}),
    "index.html": '<!doctype html><h1></h1><script type="module" src="/src/main.js"></script>',
    "src/main.js": """
        import "./style.css";
        document.querySelector("h1").textContent = "Before";
        import.meta.hot.accept();
    """,
    "src/style.css": "h1 { color: rgb(255, 0, 0) }",
}


@pytest.fixture
def project(folder):
    """Installed outside, since a Computer has no network."""
    needs("npm", CHROMIUM)
    for name, text in _PROJECT.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    install = ["npm", "install", "--prefer-offline", "--no-audit", "--no-fund", "--no-package-lock", "--ignore-scripts"]
    if (done := subprocess.run(install, cwd=folder, capture_output=True, text=True)).returncode:
        lacking(f"npm cannot install Vite: {done.stderr[-500:]}")
    return folder


def test_vite_loads_through_its_preview_and_hot_reloads_also_after_a_restore(project, host, computer):
    if computer.bash("command -v npm").status != "succeeded":
        lacking("npm is not under /usr, so the host image lacks it")
    computer.files.upload(project, "/workspace")
    computer.ports.expose(5173)
    url = computer.ports.preview(5173).preview_url
    computer.wake()
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which(CHROMIUM), args=QUIET)
        page = browser.new_page()
        page.set_default_timeout(90_000)
        page.goto(url)
        expect(page.locator("h1")).to_have_text("Nothing is listening on port 5173 yet")

        with page.expect_console_message(lambda message: message.text == "[vite] connected."):
            computer.processes.start("npm run dev", port=5173, restart="wake")  # The waiting page finds it by itself.
        expect(page.locator("h1")).to_have_text("Before", timeout=60_000)
        page.evaluate("window.sameLoad = true")
        computer.snapshots.create()

        computer.files.edit("src/main.js", "Before", "After")
        expect(page.locator("h1")).to_have_text("After", timeout=60_000)
        computer.files.edit("src/style.css", "255, 0, 0", "0, 0, 255")
        expect(page.locator("h1")).to_have_css("color", "rgb(0, 0, 255)", timeout=60_000)
        assert page.evaluate("window.sameLoad") is True

        visit(console := browser.new_page(), host, f"{computer.name}/snapshots")
        with page.expect_console_message(lambda message: message.text == "[vite] connected."):
            button(console, "Restore").click()
            confirm(console, "Restore")
            computer.wake()
        expect(page.locator("h1")).to_have_text("Before")  # Nobody reloaded it.
        computer.files.write("node_modules/added/index.js", 'module.exports = "Added"')
        computer.files.edit("src/main.js", '"Before"', '(await import("added")).default')
        expect(page.locator("h1")).to_have_text("Added", timeout=60_000)
        browser.close()


def test_vite_meets_a_new_dependency_in_a_fork(project, client):
    """It swaps the folder of its bundled dependencies, which here is the snapshot's, for a new one."""

    def bundle(computer, package):
        computer.files.write(f"node_modules/{package}/index.js", "module.exports = 1")
        run(computer, f"echo 'import \"{package}\"' >> main.js")
        server = computer.processes.start("/opt/tools/node_modules/.bin/vite --host 127.0.0.1", port=5173)
        ask = "node -e 'fetch(`http://127.0.0.1:5173/main.js`)'; sleep 0.3"
        eventually(lambda: computer.bash(f"{ask}; ls node_modules/.vite/deps/{package}.js").status == "succeeded", 90)
        assert "EXDEV" not in str(computer.processes.logs(server.id))

    with client.computer(mounts=[{"source": project, "target": "/opt/tools", "readOnly": True}]) as parent:
        if parent.bash("command -v node").status != "succeeded":
            lacking("node is not under /usr, so the host image lacks it")
        parent.files.write("package.json", "{}")
        bundle(parent, "first")
        with parent.snapshots.fork() as fork:
            bundle(fork, "second")
