import shutil

import pytest
from console.pages import PATIENCE_MS
from needs import needs
from playwright.sync_api import expect, sync_playwright

CHROMIUM = "chromium-headless-shell" if shutil.which("chromium-headless-shell") else "chromium"
"""The same engine without the browser around it, which is most of what a new tab costs."""
QUIET = [
    "--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-gpu",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost, EXCLUDE *.localhost",
]  # fmt: skip


@pytest.fixture(scope="module")
def browser():
    """For one module only: while Playwright runs, its thread can start no other event loop."""
    needs(CHROMIUM)
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which(CHROMIUM), args=QUIET)


@pytest.fixture
def page(browser):
    """A tab. The test fails if the console throws, or breaks its own Content-Security-Policy."""
    faults = []

    def heard(message):
        if "//127.0.0.1" in tab.url and ("Content Security Policy" in message.text or "Trusted" in message.text):
            faults.append(message.text)

    with browser.new_context(viewport={"width": 1200, "height": 800}, reduced_motion="reduce") as context:
        context.set_default_timeout(PATIENCE_MS)
        tab = context.new_page()
        tab.on("pageerror", lambda error: faults.append(error.stack))
        tab.on("console", heard)
        yield tab
    assert not faults
