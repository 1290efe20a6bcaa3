"""What a person does in the console, in Chromium, on a real host."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor

from console.pages import button, confirm, entry, intercept, open_terminal, polled, submit, tab, until_exists, visit
from hosts import eventually, run
from playwright.sync_api import expect


def test_create_type_watch_and_preview(page, ordinary_host):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    visit(page, ordinary_host)
    button(page.get_by_role("main"), "New Computer").click()
    page.get_by_role("textbox", name="Name").fill("journey")
    confirm(page, "Create")
    expect(page.get_by_text("No commands yet")).to_be_visible()
    computer = ordinary_host.client.get("journey")

    tab(page, "Terminal")
    screen = open_terminal(page)
    page.keyboard.type("echo é$((6 * 7)) | tee index.txt\n")
    expect(screen).to_contain_text("é42")

    tab(page, "Timeline")
    with ThreadPoolExecutor() as pool:
        result = pool.submit(
            computer.bash, f"cat index.txt; {until_exists('go')}; echo late; exit 3", timeout_ms=99_000
        )
        arrived = entry(page, "cat index.txt")
        expect(arrived.get_by_label("Output")).to_have_text("é42")
        expect(arrived.get_by_text("running", exact=True)).to_be_visible()
        computer.files.write("go", "")
        assert result.result().output.exit_code == 3
    expect(arrived.get_by_text("exit 3", exact=True)).to_be_visible()
    expect(arrived.get_by_label("Output")).to_have_text("é42\nlate")

    tab(page, "Processes")
    page.get_by_label("Port").fill("3000")
    submit(page, "Command", "python3 -u -m http.server 3000")
    expect(page.get_by_label("Log")).to_contain_text("Serving HTTP")
    tab(page, "Previews")
    with page.context.expect_page() as opened:
        button(page, "Open preview").click()
    expect(opened.value.get_by_role("link", name="index.txt")).to_be_visible()
    assert re.fullmatch(rf"http://\w+\.localhost:{ordinary_host.port}/", opened.value.url)
    assert opened.value.evaluate("[window.opener, document.referrer]") == [None, ""]
    opened.value.close()

    button(page, "Delete journey").click()
    confirm(page, "Delete")
    expect(page.get_by_role("heading", name="All Computers")).to_be_visible()
    assert ordinary_host.http("GET", "/v1/computers/journey")[0] == 404
    assert all(url.startswith(f"{ordinary_host.url}/") and ordinary_host.token not in url for url in asked)


def test_timeline_says_how_each_command_ended_and_pages(page, host, computer):
    computer.bash("echo oldest")
    for _ in range(49):
        computer.exec("true")
    computer.bash("sleep 60", timeout_ms=50)
    computer.bash(r"printf '1%%\r50%%\rdone\r\n\033]0;title\007\033[1;31mred\033[0m\n'; echo aside >&2")
    visit(page, host, computer.name)
    expect(entry(page, "sleep 60").locator("summary")).to_contain_text("timed out")
    printed = entry(page, "printf").get_by_label("Output")
    expect(printed).to_have_js_property("textContent", "done\nred\naside")
    expect(printed.locator(".colour-1")).to_have_text("red")
    button(page, "Older").click()
    entry(page, "echo oldest").click()
    expect(entry(page, "echo oldest").get_by_label("Output")).to_have_text("oldest")


def test_timeline_shows_edits_beside_commands(page, host, computer):
    computer.bash("echo one > notes.txt")
    computer.files.edit("notes.txt", "one", "two")
    visit(page, host, computer.name)
    expect(entry(page, "/workspace/notes.txt").locator("summary")).to_contain_text("edit")
    expect(entry(page, "echo one").locator("summary")).to_contain_text("exit 0")


def test_many_running_commands_and_a_flood_leave_the_page_usable(page, host, computer):
    visit(page, host, computer.name)
    for number in range(7):  # More than a browser has connections.
        submit(page, "Command", f"echo first; {until_exists('go')}; echo second; sleep 99 # job {number}")
        expect(page.get_by_label("Command", exact=True)).to_be_empty()
        expect(entry(page, f"job {number}")).to_be_visible()
    computer.files.write("go", "")
    for number in range(7):
        expect(entry(page, f"job {number}").get_by_label("Output")).to_have_text("first\nsecond")
    submit(page, "Command", "yes")
    flood = entry(page, "yes")
    expect(flood.locator(".output.trimmed")).to_be_visible()
    button(flood, "Cancel").click()
    expect(flood.locator("summary")).to_contain_text("cancelled")
    assert len(flood.get_by_label("Output").text_content()) <= 20_000


def test_a_process_is_stopped_and_a_port_is_shared_and_removed(page, host, computer):
    computer.processes.start(f"echo one; {until_exists('go')}; echo two; sleep 99", request_scope="an agent's")
    visit(page, host, f"{computer.name}/processes")
    expect(page.get_by_label("Log")).to_have_text("one")
    computer.files.write("go", "")
    expect(page.get_by_label("Log")).to_have_text("one\ntwo")
    button(page, "Stop").click()
    expect(page.locator("summary")).to_contain_text("stopped")

    tab(page, "Previews")
    expect(page.get_by_text("No ports to preview")).to_be_visible()
    submit(page, "Port", "8080")
    expect(page.get_by_text("Port 8080 is reserved")).to_be_visible()
    submit(page, "Port", "4000")
    button(page, "Get a link").click()
    expect(page.get_by_label("Link", exact=True)).to_have_value(re.compile(r"^http://\w+\.localhost:"))
    confirm(page, "Close")
    button(page, "Remove port 4000").click()
    confirm(page, "Remove")
    assert computer.ports.list().ports == []


def test_a_snapshot_is_taken_restored_forked_and_deleted(page, host, computer):
    computer.network.allow("example.com")
    computer.files.write("state", "before")
    visit(page, host, f"{computer.name}/snapshots")
    submit(page, "Snapshot name", "in-the-console")
    expect(page.get_by_role("rowheader", name="in-the-console")).to_be_visible()
    computer.files.write("state", "after")
    button(page, "Restore").click()
    confirm(page, "Restore")
    assert computer.files.read("state").content == "before"

    button(page, "Fork").click()
    page.get_by_role("dialog").get_by_role("textbox").fill(computer.name)
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("exists already")
    page.get_by_role("dialog").get_by_role("textbox").fill("console-fork")
    confirm(page, "Fork")
    expect(page.get_by_role("heading", name="console-fork")).to_be_visible()
    expect(page.get_by_text("reaches example.com")).to_be_visible()  # The list as it is now, and not the plan's.
    fork = host.client.get("console-fork")
    assert fork.files.read("state").content == "before"
    fork.delete()
    expect(page.get_by_text("There is no Computer named console-fork")).to_be_visible()

    page.goto(f"{host.url}/#/{computer.name}/snapshots")
    button(page, "Delete in-the-console").click()
    confirm(page, "Delete")
    expect(page.get_by_text("No snapshots")).to_be_visible()


def test_the_keyboard_alone_is_enough(page, host):
    visit(page, host)
    page.keyboard.press("n")
    page.keyboard.type("by-keys\n")
    expect(page.get_by_text("No commands yet")).to_be_visible()
    page.keyboard.press("2")
    expect(button(page, "Open a terminal")).to_be_visible()
    for _ in page.get_by_role("navigation", name="Tabs").get_by_role("link").all()[1:]:
        page.keyboard.press("Tab")
    expect(button(page, "Open a terminal")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator(".xterm.focus")).to_contain_text("/workspace$")
    page.keyboard.type("echo n1h/$((1 + 1))\n")  # In a terminal, these are no shortcuts.
    expect(page.locator(".xterm-rows")).to_contain_text("n1h/2")
    page.keyboard.press("Control+,")
    page.keyboard.press("h")
    expect(page.get_by_role("heading", name="All Computers")).to_be_visible()
    page.keyboard.type("/by-k")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="by-keys")).to_be_visible()
    host.client.get("by-keys").delete()


def test_the_theme_follows_the_system_until_one_is_chosen(page, host):
    page.emulate_media(color_scheme="dark")
    visit(page, host)
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    button(page, "Switch between light and dark").click()
    page.reload()
    expect(page.locator("html")).to_have_css("color-scheme", "light")


def test_a_terminal_is_resized_and_outlasts_the_host(page, own_host):
    computer = own_host.client.computer("lasting")
    visit(page, own_host, "lasting/terminal")
    screen = open_terminal(page)
    page.keyboard.type("kept=$((40 + 2)); echo once-$kept\n")
    expect(screen).to_contain_text("once-42")
    wide = computer.terminals.list().terminals[0].columns
    page.set_viewport_size({"width": 900, "height": 800})
    eventually(lambda: computer.terminals.list().terminals[0].columns < wide)

    own_host.kill()
    expect(page.get_by_role("alert")).to_contain_text("The host does not answer")
    expect(page.get_by_text("Reconnecting")).to_be_visible()
    own_host.start()
    expect(page.get_by_text("Reconnecting")).to_be_hidden()
    expect(page.get_by_role("alert")).to_be_hidden()
    page.keyboard.type("echo again-$kept; exit 7\n")
    expect(page.get_by_text("Exited with 7.")).to_be_visible()
    expect(screen).to_contain_text("again-42")
    assert screen.text_content().count("once-42") == 1


def test_watching_neither_keeps_a_computer_awake_nor_wakes_it(page, host):
    with host.client.computer(idle_seconds=3) as computer:
        computer.processes.wait(computer.processes.start("echo logged").id)
        visit(page, host, computer.name)
        for name in ("Previews", "Terminal"):  # Each is polled more often than the Computer may be idle.
            tab(page, name)
            run(computer, "echo printed")
            eventually(lambda: computer.info().state == "asleep")
        for name, seen in {
            "Timeline": "printed",
            "Terminal": "No terminal is open",
            "Files": "Its files are kept. Wake it to browse them.",
            "Processes": "logged",
            "Previews": "No ports to preview",
            "Snapshots": "No snapshots",
        }.items():
            tab(page, name)
            expect(page.get_by_text(seen, exact=True).first).to_be_visible()
        assert computer.info().state == "asleep"


def test_a_long_list_is_not_laid_out_once_for_each_row(page, host, computer):
    listed = host.http("GET", f"/v1/computers/{computer.name}")[1]
    polls = itertools.count()

    def relabelled(route):
        """A row that does not change is not laid out again, however often it is measured."""
        labels = {"poll": str(next(polls))}
        many = [listed | {"name": f"one-of-{number}", "labels": labels} for number in range(200)]
        route.fulfill(json={"computers": many, "nextAfter": None})

    intercept(page, "**/v1/computers", relabelled)
    # Chromium passes over a write of the same text, unless something observes the page, as an extension may.
    page.add_init_script("new MutationObserver(() => {}).observe(document, {childList: true, subtree: true})")
    browser = page.context.new_cdp_session(page)
    browser.send("Performance.enable")
    # No `expect` until the count is read. Playwright's own look at the page lays out each row that is out of sight.
    page.goto(f"{host.url}/#token={host.token}")
    eventually(lambda: "200 Computers" in page.evaluate("document.body.textContent"), 60)
    polled(page, "/v1/computers")
    metrics = {metric["name"]: metric["value"] for metric in browser.send("Performance.getMetrics")["metrics"]}
    assert metrics["LayoutCount"] < 100
    expect(page.get_by_role("heading", name="All Computers")).to_be_visible()
    expect(page.get_by_text("200 Computers")).to_be_visible()
