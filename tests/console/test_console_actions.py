"""An action does what it showed, once, to what was pointed at. The page is current or says that it is not."""

import re
import signal

from console.pages import (
    button,
    confirm,
    entry,
    held_back,
    intercept,
    link,
    lose_the_reply,
    polled,
    submit,
    tab,
    toasted,
    until_exists,
    visit,
)
from hosts import eventually, run
from playwright.sync_api import expect


def test_pasted_lines_stay_lines_and_a_retry_runs_once_even_after_a_reload(page, host, computer):
    run(computer, "mkdir build src; touch src/kept")
    visit(page, host, computer.name)
    box = page.get_by_label("Command", exact=True)
    box.focus()
    page.keyboard.insert_text(typed := "rm -rf build\r\nls src >> seen")
    lose_the_reply(page, "commands.stream")
    page.keyboard.press("Enter")
    expect(page.locator("#toasts")).to_contain_text("The host does not answer")
    tab(page, "Processes")
    page.go_back()
    page.reload()
    expect(box).to_have_value(typed.replace("\r", ""))
    box.press("Enter")
    expect(box).to_have_value("")
    assert run(computer, "ls; cat seen") == "seen\nsrc\nkept\n"
    expect(entry(page, "rm -rf build ↵ ls src")).to_be_visible()
    submit(page, "Command", typed)  # Once it has been answered, the same text is a new command.
    eventually(lambda: computer.files.read("seen").content == "kept\nkept\n")


def test_a_dialog_cannot_be_cancelled_once_it_acts_and_its_retry_acts_once(page, host, computer):
    computer.snapshots.create()
    visit(page, host, f"{computer.name}/snapshots")
    button(page, "Restore").click()
    dialog = page.get_by_role("dialog")
    with held_back(page, "**/snapshots.restore") as held:
        button(dialog, "Restore").click()
    expect(button(dialog, "Cancel")).to_be_disabled()
    page.keyboard.press("Escape")
    page.keyboard.press("Escape")
    held[0].fetch()
    held[0].abort()
    expect(dialog).to_contain_text("The host does not answer")
    computer.files.write("since", "")
    confirm(page, "Restore")
    assert run(computer, "ls") == "since\n"

    tab(page, "Previews")
    button(page, f"Delete {computer.name}").click()
    page.go_back()
    expect(dialog).to_have_count(0)


def test_a_namesake_that_no_poll_has_seen_is_left_alone(page, host):
    (shown := host.client.computer("namesake")).snapshots.create()
    asked = []
    page.on("request", asked.append)
    visit(page, host, "namesake/snapshots")
    expect(button(page, "Restore")).to_be_visible()
    with held_back(page, "**/network.get") as held:  # The page's poll waits for it.
        pass
    for request in asked[: asked.index(held[0].request)]:  # The poll's other half must not meet the deletion.
        request.response()
    shown.delete()
    (other := host.client.computer("namesake")).files.write("kept", "")
    for name, verb in (("Delete namesake", "Delete"), ("Restore", "Restore")):
        button(page, name).click()
        button(page.get_by_role("dialog"), verb).click()
        expect(page.get_by_role("dialog")).to_contain_text("another Computer now, so nothing was done")
        confirm(page, "Cancel")
    assert run(other, "ls") == "kept\n"
    other.delete()


def test_rows_hold_still_under_the_pointer_and_running_ones_stay_in_sight(page, host, computer):
    visit(page, host, computer.name)
    for name, command in {"mine": "sleep 99", "chatty": f"{until_exists('go')}; seq 100; sleep 99"}.items():
        submit(page, "Command", f"{command} # {name}")
        expect(page.get_by_label("Command", exact=True)).to_be_empty()
        expect(button(entry(page, name), "Cancel")).to_be_visible()
    expect(entry(page, "chatty")).to_contain_text("Nothing printed yet")
    cancel = button(entry(page, "mine"), "Cancel")
    cancel.hover()
    place = cancel.bounding_box()
    next(agent := computer.commands.stream("touch go; echo; sleep 99 # theirs", timeout_ms=99_000))
    expect(entry(page, "chatty").get_by_label("Output")).to_contain_text("100")
    expect(page.get_by_text("It holds still while you point at it")).to_be_visible()
    assert cancel.bounding_box() == place
    page.mouse.down()
    page.mouse.up()
    expect(entry(page, "mine").locator("summary")).to_contain_text("cancelled")
    expect(entry(page, "theirs").locator("summary")).to_contain_text("running")

    page.mouse.move(0, 0)
    computer.bash("echo needle; false")
    for _ in range(55):
        computer.exec("true")
    page.reload()
    expect(page.locator("summary").nth(1)).to_contain_text("chatty")
    expect(entry(page, "needle")).to_have_count(0)
    computer.sleep(grace_seconds=0)
    agent.close()
    page.get_by_label("Show").select_option("Failed")
    expect(entry(page, "chatty").locator("summary")).to_contain_text("ended by a sleep")
    page.get_by_label("Search the timeline").fill("NEEDLE")
    expect(page.locator("summary")).to_have_count(1)
    page.reload()
    expect(page.locator("summary")).to_contain_text(["echo needle"])
    expect(page.get_by_label("Show")).to_have_value("failed")


def test_output_reads_as_a_terminal_showed_it_and_has_its_end_after_a_sleep(page, host, computer):
    computer.bash("seq 20000; echo FAILED; exit 1")
    computer.bash(r"printf 'a 1%%\nb 1%%\n\033[2A\033[2Ka done\n\033[2Kb done\n|\b/\b-\n'")
    turns = f"echo one >&2; {until_exists('one')}; echo two; {until_exists('two')}; echo three >&2"
    computer.bash(turns, timeout_ms=60_000, on_output=lambda it: computer.files.write(it.data.decode().strip(), ""))
    computer.sleep()
    visit(page, host, f"{computer.name}/timeline?show=commands")
    expect(entry(page, "seq").get_by_label("Output")).to_contain_text("19999\n20000\nFAILED")
    expect(entry(page, "printf").get_by_label("Output")).to_have_js_property("textContent", "a done\nb done\n-")
    mixed = entry(page, "three >&2").get_by_label("Output")
    expect(mixed).to_have_js_property("textContent", "one\ntwo\nthree")
    expect(mixed.locator(".stderr")).to_have_text(["one", "three"])


def test_a_frozen_or_stopped_host_leaves_the_page_marked_as_stale(page, own_host):
    own_host.client.computer("watched").processes.start("sleep 99")
    visit(page, own_host, "watched/processes")
    expect(page.locator(".badge.live")).to_have_text(["Awake", "running"])
    marks = "[...document.querySelectorAll('.badge.live')].map((it) => getComputedStyle(it, '::before').content)"
    own_host.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.get_by_role("alert")).to_contain_text("The host does not answer. What you see is from")
        assert page.evaluate(marks) == ['"was "'] * 2
    finally:
        own_host.process.send_signal(signal.SIGCONT)
    expect(page.get_by_role("alert")).to_be_hidden()
    assert page.evaluate(marks) == ["none"] * 2
    own_host.stop()
    expect(page.get_by_role("alert")).to_contain_text("What you see is from")


def test_a_limited_token_is_offered_only_what_it_may_do(page, host):
    with host.client.computer(network={"allow": ["example.com"]}) as computer:
        computer.snapshots.create()
        token = host.client.tokens.create("console-offers", computers=[computer.name]).token
        visit(page, host, token=token)
        link(page.get_by_role("main"), computer.name).click()
        tab(page, "Snapshots")
        expect(button(page, "Restore")).to_be_visible()
        for name in ("New Computer", f"Delete {computer.name}", "Change the labels", "Fork"):
            expect(button(page, name)).to_have_count(0)
        expect(page.get_by_label("Snapshot name")).to_have_count(0)
        host.client.tokens.revoke("console-offers")


def test_the_form_has_the_plan_s_keys_and_labels_can_be_changed(page, host):
    visit(page, host)
    page.keyboard.press("n")
    dialog = page.get_by_role("dialog")
    dialog.get_by_text("More").click()
    for name, text in {
        "name": "planned", "memoryMiB": "99999999", "labels": "task=a=b\nalone", "env": "A=b c", "keep": "50",
        "extendEnv": "PATH=/opt:$PATH", "idleSeconds": "77", "user": "no body", "mounts": "nonsense",
    }.items():  # fmt: skip
        dialog.locator(f"[name={name}]").fill(text)
    for name, said, mended in (("memoryMiB", "16777216", ""), ("mounts", "volume:/target", ""), ("user", "name", "")):
        button(dialog, "Create").click()
        objection = dialog.locator(f".field:has([name={name}])").get_by_role("alert")
        expect(objection).to_contain_text(said)
        expect(objection).not_to_contain_text("$.")
        dialog.locator(f"[name={name}]").fill(mended)
    confirm(page, "Create")
    computer = host.client.get("planned")
    plan = computer.info().plan
    assert (plan.labels, plan.env, plan.idle_seconds) == ({"task": "a=b", "alone": ""}, {"A": "b c"}, 77)
    assert (plan.extend_env, plan.steps.keep) == ({"PATH": "/opt:$PATH"}, 50)

    computer.set_labels(plan.labels | (odd := {"note": "two\nlines", "a=b": "c"}))
    expect(page.get_by_text("a=b=c")).to_be_visible()
    button(page, "Change the labels").click()
    expect(dialog.get_by_role("textbox")).to_have_value("task=a=b\nalone=")
    computer.set_labels(computer.info().labels | {"meanwhile": "set"})
    dialog.get_by_role("textbox").fill("task=done")
    confirm(page, "Save")
    expect(page.get_by_text("task=done")).to_be_visible()
    assert computer.info().labels == {"task": "done", "meanwhile": "set", **odd}
    assert [it["name"] for it in host.http("GET", "/v1/computers?label=task=done")[1]["computers"]] == ["planned"]
    assert computer.info().plan == plan
    computer.delete()


def test_links_are_listed_with_their_true_lifetime_and_are_revoked(page, host, computer):
    server = computer.processes.start("sleep 99 &")
    claimer = computer.processes.start("sleep 98", port=3000)
    visit(page, host, f"{computer.name}/previews", host.client.tokens.create("console-links", computers=None).token)
    button(page, "Get a link").click()
    expect(page.get_by_role("dialog")).to_contain_text("or until `hutch ui` ends")
    confirm(page, "Close")
    button(page, "Remove port 3000").click()
    with toasted(page, r"Revoked the links to port 3000\. It stays listed"):
        confirm(page, "Remove")

    urls = [computer.ports.preview(3000, ttl_ms=ttl).preview_url for ttl in (600_000, 900_000)]
    computer.processes.kill(claimer.id)
    page.mouse.move(0, 0)
    expect(page.get_by_text("Its links will serve whatever takes this port next")).to_be_visible()
    button(page, "Revoke").first.click()
    expect(button(page, "Revoke")).to_have_count(1)
    assert [host.http("GET", "/", headers={"Host": url.split("/")[2]})[0] == 404 for url in urls] == [True, False]

    tab(page, "Processes")
    expect(entry(page, "sleep 98").locator("summary")).to_contain_text("stopped")
    expect(entry(page, "sleep 99").locator("summary")).to_contain_text("in the background")
    entry(page, "sleep 99").locator("summary").click()
    button(entry(page, "sleep 99"), "Stop").click()
    eventually(lambda: computer.processes.get(server.id).sync == "synced")
    host.client.tokens.revoke("console-links")


def test_a_snapshot_is_listed_only_with_its_true_owner_and_in_sight(page, host):
    long = "n" * 63
    host.client.computer("reborn").snapshots.create("of-the-first")
    host.client.get("reborn").delete()
    host.client.computer("reborn").snapshots.create(long)
    visit(page, host, "reborn/snapshots")
    expect(page.get_by_role("rowheader")).to_contain_text([long])
    submit(page, "Snapshot name", "of-the-first")
    expect(page.locator("#toasts")).to_contain_text("taken of a deleted Computer, reborn")
    button(page, "Dismiss").click()
    for width in (1024, 400):
        page.set_viewport_size({"width": width, "height": 1000})
        expect(button(page, f"Delete {long}")).to_be_in_viewport(ratio=1)
    host.client.get("reborn").delete()
    for name in (long, "of-the-first"):
        host.client.snapshots.delete(name)


def test_a_thousand_computers_are_narrowed_at_each_width_and_an_exact_name_wins(page, host, computer):
    listed = host.http("GET", f"/v1/computers/{computer.name}")[1] | {"labels": {"task": "x" * 80, "by": "y" * 80}}
    names = ["agent-dev", "dev", *(f"rollout-of-a-long-name-{number}" for number in range(998))]
    many = {"computers": [listed | {"name": name} for name in names], "nextAfter": None}
    intercept(page, "**/v1/computers", lambda route: route.fulfill(json=many))
    visit(page, host)
    main = page.get_by_role("main")
    page.get_by_label("Narrow the table").fill("name-997")
    polled(page, "/v1/computers")
    page.reload()
    for width in (1024, 720):
        page.set_viewport_size({"width": width, "height": 800})
        expect(main.locator("tbody tr")).to_have_count(1)
        assert link(main, names[-1]).evaluate("(it) => it.scrollWidth <= it.clientWidth && it.offsetHeight < 30")
        expect(page.get_by_label("Filter the Computers")).to_be_in_viewport()
    page.keyboard.type("/dev\n")
    expect(page).to_have_url(re.compile("#/dev/"))
