"""Finding one's way in the console, by what a person sees."""

import contextlib
import re

from hosts import eventually
from playwright.sync_api import expect

PATIENCE_MS = 45_000
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


def _catch_up(page):
    """A key or a click could otherwise overtake what the page was last told."""
    page.evaluate("new Promise((done) => setTimeout(done))")


def visit(page, host, where="", token=None):
    """Sign in as the link of `hutch ui` does, and go to `where`, such as `dev/files`."""
    page.goto(f"{host.url}/#token={token or host.token}")
    expect(page.get_by_role("heading", name="All Computers")).to_be_visible()
    page.goto(f"{host.url}/#/{where}")
    _catch_up(page)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def tab(page, name):
    page.get_by_role("navigation", name="Tabs").get_by_role("link", name=name).click()


def confirm(page, verb):
    button(page.get_by_role("dialog"), verb).click()
    expect(page.get_by_role("dialog")).to_have_count(0)


def entry(page, text):
    """The command or process whose line holds `text`."""
    return page.get_by_role("listitem").filter(has=page.locator("summary", has_text=text))


def submit(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")


def open_terminal(page):
    """Returns its screen, once the shell has prompted."""
    button(page, "Open a terminal").click()
    expect(page.locator(".xterm.focus .xterm-rows")).to_contain_text("/workspace$")
    return page.locator(".xterm-rows")


def until_exists(name):
    return f"until [ -e {name} ]; do sleep 0.05; done"


def link(within, name):
    return within.get_by_role("link", name=name)


def intercept(page, pattern, handle, **options):
    page.route(pattern, handle, **options)
    _catch_up(page)


def lose_the_reply(page, operation):
    """The host gets the next such request, and the page no answer."""
    intercept(page, f"**/{operation}", lambda route: (route.fetch(), route.abort()), times=1)


def polled(page, operation):
    """Wait until the page has asked for it afresh, and has acted on the answer."""
    for _ in range(2):
        page.wait_for_event("response", lambda response: response.url.endswith(operation))


@contextlib.contextmanager
def toasted(page, pattern):
    """The block brings a toast, which may be gone again before it is looked for."""
    said = page.evaluate_handle("""() => {
      const [toasts, said] = [document.getElementById("toasts"), []];
      new MutationObserver(() => said.push(toasts.textContent)).observe(toasts, {childList: true});
      return said;
    }""")
    yield
    eventually(lambda: re.search(pattern, "".join(said.json_value())))


@contextlib.contextmanager
def held_back(page, pattern):
    """The block makes a request, which waits in the list that this gives."""
    held = []
    intercept(page, pattern, lambda route, _: held.append(route), times=1)
    yield held
    eventually(lambda: page.evaluate("null") or held)  # Playwright hears of it only during a call.
