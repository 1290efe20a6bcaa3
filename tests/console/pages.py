"""Finding one's way in the console, by what a person sees."""

from playwright.sync_api import expect

PATIENCE_MS = 45_000


def visit(page, host, where="", token=None):
    """Sign in as the link of `hutch ui` does, and go to `where`, such as `dev/files`."""
    page.goto(f"{host.url}/#token={token or host.token}")
    expect(page.get_by_role("navigation", name="Computers")).to_be_visible()
    page.goto(f"{host.url}/#/{where}")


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
