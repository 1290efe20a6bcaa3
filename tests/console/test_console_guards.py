"""Who may load and drive the console, and what a guest's text can do in it."""

import pytest
from console.pages import button, entry, open_terminal, tab, visit
from hosts import run
from playwright.sync_api import expect

MARKUP = "<img src=x onerror=window.ran=1><b id=planted>"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "LOCALHOST:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "example.com"}, 403),
        ({"Host": "127.0.0.1.example.com"}, 403),
        ({"Host": "localhost:1@example.com"}, 403),
        ({"Host": "unknown.localhost"}, 404),
        ({"Origin": "http://preview.localhost"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin_are_checked(host, headers, status):
    for path in ("/", "/console/main.js"):
        assert host.http("GET", path, headers=headers, token="")[0] == status


def test_only_assets_are_served_without_a_token(host):
    for path in ("/console/../console.py", "/console/%2e%2e/console.py", "/console/", "/console/vendor/README.md"):
        assert host.http("GET", path, token="")[0] in (401, 404)
    assert host.http("POST", "/", token="")[0] == host.http("GET", "/v1/computers", token="")[0] == 401


def test_the_page_needs_a_token_and_does_not_leave_it_about(page, host, computer):
    page.goto(host.url)
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("That token is wrong")

    token = host.client.tokens.create("console-test", computers=[computer.name]).token
    page.goto(f"{host.url}/#token={token}")
    expect(page.get_by_text("1 Computer,")).to_be_visible()
    entries = page.context.new_cdp_session(page).send("Page.getNavigationHistory")["entries"]
    assert not any(token in visited["url"] for visited in entries)
    assert token not in str(page.context.storage_state()) + host.log.read_text()
    page.reload()
    expect(page.get_by_text("1 Computer,")).to_be_visible()

    host.client.tokens.revoke("console-test")
    expect(page.get_by_role("heading", name="Sign in to Hutch")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


def test_a_preview_can_neither_frame_nor_drive_the_console(page, host, computer):
    server = computer.processes.start("python3 -m http.server 3000", port=3000)
    computer.processes.wait(server.id, port=3000, timeout_ms=60_000)
    visit(page, host, f"{computer.name}/previews")
    with page.context.expect_page() as opened:
        button(page, "Open preview").click()
    preview = opened.value
    expect(preview.get_by_role("heading")).to_contain_text("Directory listing")

    # Even a preview that has come by the token gets nothing.
    given = {"url": host.url, "token": host.token, "id": computer.terminals.open().id, "name": computer.name}
    outcomes = preview.evaluate(
        """async ({url, token, id, name}) => [
          await fetch(`${url}/v1/host`, {headers: {Authorization: `Bearer ${token}`}}).then(() => "in", () => "out"),
          await import(`${url}/console/api.js`).then(() => "in", () => "out"),
          await new Promise((done) => {
            const address = `${url.replace("http", "ws")}/v1/computers/${name}/terminals.attach?id=${id}`;
            const socket = new WebSocket(address, ["hutch", `hutch.bearer.${token}`]);
            [socket.onopen, socket.onerror] = [() => done("in"), () => done("out")];
          }),
        ]""",
        given,
    )
    assert outcomes == ["out"] * 3

    with preview.expect_console_message(lambda message: "frame-ancestors" in message.text):
        preview.evaluate(
            "(src) => document.body.append(Object.assign(document.createElement('iframe'), {src}))", host.url
        )
    with page.context.expect_page() as opened:
        preview.evaluate("(url) => void (window.handle = open(url))", host.url)
    expect(opened.value.get_by_role("heading", name="Sign in to Hutch")).to_be_visible()
    preview.wait_for_function("handle.closed")  # It has been cut off from the window, which is still open.


def test_guest_text_is_shown_as_text(page, host):
    with host.client.computer(labels={"note": MARKUP}) as computer:
        computer.files.write(f"{MARKUP}.svg", f"<svg xmlns='http://www.w3.org/2000/svg'/>{MARKUP}")
        computer.processes.start(f"echo '{MARKUP}'")
        run(computer, f"echo '{MARKUP}' # \u202eturned")

        def shows(locator):
            expect(locator).to_contain_text(MARKUP)
            assert page.evaluate("[window.ran, document.getElementById('planted')]") == [None, None]

        visit(page, host, computer.name)
        shows(page.get_by_text("note="))
        shows(entry(page, r"# \u{202e}turned").get_by_label("Output"))
        tab(page, "Processes")
        shows(page.get_by_label("Log"))
        tab(page, "Files")
        page.get_by_role("link", name=MARKUP).click()
        shows(page.get_by_label("Content"))
        tab(page, "Terminal")
        screen = open_terminal(page)
        page.keyboard.type("cat *.svg\n")
        shows(screen)


def test_no_escape_sequence_freezes_the_page_and_a_reset_hides_nothing(page, host, computer):
    computer.files.write("counts", "".join(f"x\x1b[2147483647{final}" for final in "SLMTIZb") + "the end\n")
    run(computer, r"echo first; printf '\033c'; cat counts")
    visit(page, host, computer.name)
    expect(entry(page, "cat counts").get_by_label("Output")).to_have_text("first xxxxxxxthe end")
    tab(page, "Terminal")
    screen = open_terminal(page)
    page.keyboard.type("cat counts\n")
    expect(screen).to_contain_text("xxxxxxxthe end")


def test_the_browser_refuses_to_turn_text_into_markup(browser, host):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(host.url)
        with pytest.raises(Exception, match="TrustedHTML"):
            page.evaluate("(text) => void (document.body.innerHTML = text)", MARKUP)


def test_a_ticket_gets_one_download_once_and_ends_with_its_token(host, computer):
    computer.files.write("kept", "content")
    token = host.client.tokens.create("console-tickets", computers=[computer.name]).token

    def ticket(name=computer.name):
        asked = f"/v1/computers/{name}/files.download", {"path": "/workspace/kept"}
        return host.http("POST", *asked, headers={"Prefer": "ticket"}, token=token)[1]["path"]

    first, late = ticket(), ticket()
    assert host.http("GET", first, token="") == (200, b"content")
    assert host.http("GET", first, token="")[0] == 404
    with host.client.computer() as other:
        other.files.write("kept", "not for this token")
        assert host.http("GET", ticket(other.name), token="")[0] == 404
    host.client.tokens.revoke("console-tickets")
    assert host.http("GET", late, token="")[0] == 401
