"""Make docs/console.png: the console, on a fresh home in which a bug is being fixed. Needs Chromium on PATH."""

import contextlib
import shutil
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

import hutch

TARGET = Path(__file__).parents[1] / "docs" / "console.png"
QUIET = [
    "--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-gpu",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]  # fmt: skip

CART = '''"""Prices are in cents."""


def total(items, discount=0):
    subtotal = sum(price * count for price, count in items)
    return subtotal - discount
'''
TESTS = """import unittest

from cart import total


class Total(unittest.TestCase):
    def test_adds_up(self):
        self.assertEqual(total([(250, 2), (100, 1)]), 600)

    def test_is_never_negative(self):
        self.assertEqual(total([(100, 1)], discount=500), 0)
"""
FIX = """    # A voucher may be worth more than the cart.
    return max(subtotal - discount, 0)"""
FUZZ = """import random
import time

from cart import total

for batch in range(1, 1000):
    for _ in range(40_000):
        items = [(random.randrange(9999), random.randrange(9)) for _ in range(3)]
        assert total(items, random.randrange(99_999)) >= 0
    print(f"batch {batch}: 40,000 carts \\033[32mok\\033[0m", flush=True)
    time.sleep(4)
"""


def set_scene(client):
    for name in ("docs-site", "eval-runner", "scratch"):
        client.computer(name)
    client.get("docs-site").processes.start("python3 -m http.server 3000", port=3000)
    computer = client.computer("checkout", labels={"task": "fix-discounts"}, steps=True)
    for name, text in {"cart.py": CART, "test_cart.py": TESTS, "fuzz.py": FUZZ}.items():
        computer.files.write(name, text)
    computer.bash("echo __pycache__ > .gitignore && git init -q && git add .")
    computer.bash("python3 -m unittest")
    computer.bash("rg -n discount cart.py")
    computer.files.edit("cart.py", "    return subtotal - discount", FIX)
    computer.bash("python3 -m unittest")
    return computer


def photograph(page, link):
    page.goto(link)
    page.get_by_role("navigation", name="Computers").get_by_text("checkout").click()
    page.get_by_role("textbox", name="Command").fill("python3 fuzz.py")
    page.keyboard.press("Enter")
    page.get_by_text("batch 3:").wait_for(timeout=120_000)
    for folded in (3, 1, 0):
        page.locator(".entry > summary").nth(folded).click()
    page.get_by_role("heading", name="checkout").click()
    page.get_by_role("main").evaluate("(main) => main.scrollTo(0, 0)")
    time.sleep(0.5)  # Until the arrows have turned.
    page.screenshot(path=TARGET)


def main():
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(hutch.connect(home=stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback(client.stop)
        set_scene(client)
        link = f"{client.info().url}/#token={client.tokens.create('screenshot', computers=None).token}"
        chromium = stack.enter_context(sync_playwright()).chromium
        program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
        browser = stack.enter_context(chromium.launch(executable_path=program, args=QUIET))
        photograph(browser.new_page(viewport={"width": 1200, "height": 860}, device_scale_factor=1.25), link)


if __name__ == "__main__":
    main()
