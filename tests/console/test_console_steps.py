"""The timeline of a Computer that records steps."""

import pytest
from console.pages import PIXEL, button, confirm, entry, intercept, link, lose_the_reply, visit
from hosts import run
from playwright.sync_api import expect


@pytest.fixture
def computer(host):
    with host.client.computer(steps=True) as made:
        yield made


def is_put(route):
    return route.request.method == "PUT"


def test_a_step_has_its_diff_and_is_reverted_rewound_and_forked(page, host, computer):
    computer.files.write("cart.py", "def total():\n    return price - discount\n")
    computer.files.edit("cart.py", "price", "cost")
    run(computer, "echo note > 'a é.txt'; head -c 9 /dev/zero > blob; mkdir .git; touch .git/HEAD")
    visit(page, host, computer.name)
    edit, dialog = entry(page, "#2"), page.get_by_role("dialog")
    expect(edit.locator("[data-kind=removed]")).to_have_text("return price - discount")
    expect(edit.locator(".word")).to_have_text(["price", "cost"])
    expect(entry(page, "#3").get_by_label("Changed files")).to_contain_text("It is not text")

    button(edit, "Revert").click()
    confirm(page, "Revert")
    expect(entry(page, "Reverted step 2")).to_be_visible()
    assert run(computer, "grep -c price cart.py; ls") == "1\na é.txt\nblob\ncart.py\n"

    button(edit, "Rewind to here").click()
    expect(dialog.get_by_role("listitem")).to_contain_text(
        ["a é.txtdeleted", "blobdeleted", "cart.pymodified", "Also 1 file in .git"]
    )
    computer.files.write("meanwhile", "")
    button(dialog, "Rewind").click()
    expect(dialog).to_contain_text("More has changed since you were asked")
    lose_the_reply(page, "steps.rewind")
    button(dialog, "Rewind").click()
    expect(dialog).to_contain_text("The host does not answer")
    confirm(page, "Rewind")
    expect(entry(page, "Rewound to step 2")).to_have_count(1)
    assert run(computer, "grep -c cost cart.py; ls") == "1\ncart.py\n"

    button(entry(page, "#3"), "Fork from here").click()
    dialog.get_by_role("textbox").fill("from-a-step")
    refusal = {"error": {"code": "conflict", "message": "Not now."}}
    intercept(page, "**/from-a-step", lambda it: it.fulfill(status=409, json=refusal) if is_put(it) else it.fallback())
    button(dialog, "Fork").click()
    expect(dialog).to_contain_text("Not now.")
    page.unroute("**/from-a-step")
    confirm(page, "Fork")
    expect(page.get_by_role("heading", name="from-a-step")).to_be_visible()
    fork = host.client.get("from-a-step")
    assert run(fork, "ls") == "a é.txt\nblob\ncart.py\n"
    assert computer.snapshots.list() == []
    visit(page, host, f"{computer.name}/files?file=/workspace/cart.py&view=history")
    expect(page.get_by_label("History").locator("code").first).to_have_text("Rewound to step 2")
    fork.delete()


def test_steps_are_found_and_compared_and_a_file_has_its_history(page, host, computer):
    for number in (1, 2, 3):
        run(computer, f"echo 'x = {number}' > $(echo a).py; touch made-{number}")
    visit(page, host, computer.name)
    for number in (3, 1):
        button(entry(page, f"#{number}"), "Compare").click()
    page.reload()
    changed = page.get_by_label("Changed files")
    expect(changed.locator("summary code")).to_have_text(["a.py", "made-2", "made-3"])
    expect(changed.locator(".line")).to_have_text(["x = 1", "x = 3"])
    with page.expect_download() as download:
        button(page, "Patch").click()
    assert download.value.path().read_bytes() == computer.steps.patch(3, since=1)

    page.go_back()
    page.get_by_label("Search the timeline").fill("a.py")  # No command holds that name.
    expect(page.locator(".entry")).to_have_count(3)
    link(page, "All changes").click()
    expect(changed.locator("summary .badge")).to_have_text(["added"] * 4)
    link(changed, "Open").first.click()
    link(page, "History").click()
    link(page.get_by_label("History"), "#2").click()
    expect(changed.locator(".line")).to_have_text(["x = 1", "x = 2"])
    link(page, "The whole file then").click()
    expect(page.get_by_label("Content")).to_have_text("x = 2")


def test_a_cell_has_its_chart_and_its_error_beside_a_process_start(page, host, computer):
    computer.processes.start("sleep 99")
    chart = f"type('Chart', (), {{'_repr_png_': lambda _: __import__('base64').b64decode('{PIXEL}')}})()"
    computer.code.run(f"print('drawn'); {chart}")
    computer.code.run("1 / 0")
    computer.code.run("type('Bad', (), {'_repr_png_': lambda _: 'a=b_', '__repr__': lambda _: 'no' + 'chart'})()")
    visit(page, host, computer.name)
    expect(page.locator(".entry > summary")).to_contain_text(["1 / 0", "Chart", "sleep 99"])
    expect(entry(page, "Chart").get_by_label("Output")).to_have_text("drawn")
    expect(page.get_by_role("img", name="What the cell drew")).to_have_js_property("naturalWidth", 1)
    expect(entry(page, "Bad").get_by_label("Result")).to_have_text("nochart")
    expect(page.get_by_label("Error")).to_contain_text("ZeroDivisionError")


def test_only_what_is_in_sight_of_ten_thousand_steps_and_lines_is_drawn(page, host, computer):
    run(computer, "seq -f 'line = %g' 10000 > big.py")
    real = host.http("POST", f"/v1/computers/{computer.name}/steps.list", {})[1]["steps"][-1]
    older = {"kind": "write", "requestId": None, "added": []}
    steps = [real | older | {"number": n, "asked": f"/old-{n}.", "endedAt": n + 1} for n in range(9999)]
    steps.append(real | {"number": 9999})

    def page_of(route):
        asked = route.request.post_data_json
        route.fulfill(json={"steps": steps[asked["after"] + 1 :][: asked["limit"]], "nextAfter": None})

    visit(page, host, f"{computer.name}/timeline?step=1")
    diff = page.get_by_label("Diff")
    expect(diff).to_contain_text("line = 10000")
    diff.locator(".block").last.scroll_into_view_if_needed()
    expect(diff.locator("[data-number='10000'] .hljs-number")).to_have_text("10000")
    assert diff.locator(".line").count() < 1000

    intercept(page, "**/steps.list", page_of)
    intercept(page, "**/steps.get", lambda route: route.fulfill(json=steps[-1]))
    link(page.get_by_role("main"), "Timeline").last.click()
    expect(page.locator(".entry")).to_have_count(50)
    page.get_by_label("Search the timeline").fill("old-7.")
    expect(page.locator(".entry > summary")).to_contain_text(["/old-7."])
