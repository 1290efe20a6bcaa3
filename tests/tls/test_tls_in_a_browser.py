"""Chromium, with the host's root imported as a person would import it."""

import os
import shutil
import subprocess

import pytest
from console.conftest import CHROMIUM, QUIET
from console.pages import PATIENCE_MS, open_terminal, visit
from needs import needs
from playwright.sync_api import expect, sync_playwright
from previews.visitors import APP

ECHO = """() => new Promise((resolve, reject) => {
    const socket = new WebSocket(`wss://${location.host}/socket`, "echo");
    Object.assign(socket, { onmessage: (message) => resolve(message.data), onerror: reject });
})"""


@pytest.fixture
def page(tls_host, tmp_path):
    needs(CHROMIUM, "certutil")
    (store := tmp_path / ".pki/nssdb").mkdir(parents=True)
    for arguments in (["-N", "--empty-password"], ["-A", "-n", "hutch", "-t", "C,,", "-i", tls_host.ca_cert]):
        subprocess.run(["certutil", "-d", f"sql:{store}", *arguments], check=True)
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        env = os.environ | {"HOME": str(tmp_path)}
        tab = playwright.chromium.launch(executable_path=shutil.which(CHROMIUM), args=QUIET, env=env).new_page()
        tab.set_default_timeout(PATIENCE_MS)
        yield tab


def test_the_console_and_a_preview(page, tls_host):
    with tls_host.client.computer() as computer:
        computer.files.write("app.py", APP)
        computer.processes.start("python3 app.py 127.0.0.1 3000", port=3000)
        visit(page, tls_host, f"{computer.name}/terminal")
        screen = open_terminal(page)
        page.keyboard.type("until curl -s localhost:3000/home; do sleep 0.05; done; echo $((6 * 7))\n")
        expect(screen).to_contain_text("home42")

        url = computer.ports.preview(3000).preview_url
        answer = "302 Found|Set-Cookie: a=b; Secure; Domain=localhost|Location: http://localhost:3000/home||"
        page.goto(f"{url}raw?HTTP/1.1 {answer}".replace("|", "%0D%0A"))
        assert (page.url, page.evaluate("document.cookie")) == (f"{url}home", "a=b")
        assert page.evaluate(ECHO) == "hello"
